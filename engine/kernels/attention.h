// Batch-invariant attention for ggml's CPU backend. A patch compiles it into ggml-cpu/ops.cpp.
//
// A query's output depends only on the keys and values that it sees, taken in the order of their positions:
//
// - a score is one dot product, summed in the same order for any number of queries;
// - the softmax is over the whole row at once, with its lanes counted from the row's first visible key;
// - values are added one after another, and a masked one adds exactly zero.
//
// So tiles, threads, the other sequences of a pass and the addresses of the cells change only the speed.

#include <vector>

#if defined(__AVX512F__) || (defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)) || defined(__aarch64__)

namespace trimtab {

// pair_sums(a, b) is {a0 + a1, a2 + a3, ..., b0 + b1, b2 + b3, ...}.
#if defined(__AVX512F__)
using Vector = __m512;
constexpr int LANES = 16, VALUE_VECTORS = 4;
static inline Vector splat(float x) { return _mm512_set1_ps(x); }
static inline Vector load(const float * x) { return _mm512_loadu_ps(x); }
static inline Vector load(const ggml_fp16_t * x) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *) x)); }
static inline void store(float * x, Vector v) { _mm512_storeu_ps(x, v); }
static inline Vector fmadd(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
static inline Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
static inline Vector pair_sums(Vector a, Vector b) {
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    return _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
}
static inline void prefetch(const void * x) { _mm_prefetch((const char *) x, _MM_HINT_T1); }
#elif defined(__AVX2__)
using Vector = __m256;
constexpr int LANES = 8, VALUE_VECTORS = 2;
static inline Vector splat(float x) { return _mm256_set1_ps(x); }
static inline Vector load(const float * x) { return _mm256_loadu_ps(x); }
static inline Vector load(const ggml_fp16_t * x) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) x)); }
static inline void store(float * x, Vector v) { _mm256_storeu_ps(x, v); }
static inline Vector fmadd(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
static inline Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
static inline Vector pair_sums(Vector a, Vector b) {
    const Vector by_half = _mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(by_half), 0xD8));
}
static inline void prefetch(const void * x) { _mm_prefetch((const char *) x, _MM_HINT_T1); }
#else
using Vector = float32x4_t;
constexpr int LANES = 4, VALUE_VECTORS = 4;
static inline Vector splat(float x) { return vdupq_n_f32(x); }
static inline Vector load(const float * x) { return vld1q_f32(x); }
static inline Vector load(const ggml_fp16_t * x) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x))); }
static inline void store(float * x, Vector v) { vst1q_f32(x, v); }
static inline Vector fmadd(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
static inline Vector larger(Vector a, Vector b) { return vmaxq_f32(a, b); }
static inline Vector pair_sums(Vector a, Vector b) { return vpaddq_f32(a, b); }
static inline void prefetch(const void * x) { __builtin_prefetch(x, 0, 2); }
#endif

constexpr int BLOCK = 32;      // Keys or values that are widened to float32 at a time.
constexpr int TILE_ROWS = 64;  // Queries (tokens times heads) that share that work.
constexpr int CACHE_LINE = 64;
constexpr ggml_fp16_t MASKED = 0xFC00;  // Minus infinity.

// Consecutive tokens of one sequence. A slice is a part of the pass that has its own mask and list of cells.
struct Tile {
    int slice, first_token, tokens;
};

// One thread's memory, kept between calls.
struct Scratch {
    std::vector<Tile> tiles;
    std::vector<uint8_t> seen;
    std::vector<int> columns, cells;  // Of the mask and of the cache, for each key that some token of the tile sees.
    std::vector<float> mask, scores, block, output;
};

// Lane i is the dot product of the query with key i.
static inline Vector dot_products(const float * query, const float * keys, int width) {
    Vector sums[LANES];
    for (Vector & sum : sums) sum = splat(0);
    for (int at = 0; at < width; at += LANES) {
        const Vector part = load(query + at);
        for (int key = 0; key < LANES; key++) sums[key] = fmadd(part, load(keys + at * LANES + key * LANES), sums[key]);
    }
    for (int key = 0; key < LANES / 2; key++) sums[key] = pair_sums(sums[2 * key], sums[2 * key + 1]);
    for (int key = 0; key < LANES / 4; key++) sums[key] = pair_sums(sums[2 * key], sums[2 * key + 1]);
    for (int key = 0; key < LANES / 8; key++) sums[key] = pair_sums(sums[2 * key], sums[2 * key + 1]);
    return LANES == 16 ? pair_sums(sums[0], sums[1]) : sums[0];
}

// output += weights * values, for ROWS queries and VECTORS vectors of each value in a block.
template <int ROWS, int VECTORS>
static inline void add_values(float * output, const float * weights, int stride, const float * values, int width) {
    Vector sums[ROWS][VECTORS];
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < VECTORS; i++) sums[row][i] = load(output + row * width + i * LANES);
    for (int key = 0; key < BLOCK; key++)
        for (int row = 0; row < ROWS; row++)
            for (int i = 0; i < VECTORS; i++)
                sums[row][i] = fmadd(splat(weights[row * stride + key]), load(values + key * width + i * LANES), sums[row][i]);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < VECTORS; i++) store(output + row * width + i * LANES, sums[row][i]);
}

template <int ROWS>
static void add_whole_values(float * output, const float * weights, int stride, const float * values, int width) {
    int at = 0;
    for (; at + VALUE_VECTORS * LANES <= width; at += VALUE_VECTORS * LANES)
        add_values<ROWS, VALUE_VECTORS>(output + at, weights, stride, values + at, width);
    for (; at < width; at += LANES) add_values<ROWS, 1>(output + at, weights, stride, values + at, width);
}

class Attention {
  public:
    Attention(ggml_tensor * dst, Scratch & scratch)
        : dst(dst), q(dst->src[0]), k(dst->src[1]), v(dst->src[2]), mask(dst->src[3]), sinks(dst->src[4]),
          cell_lists(dst->src[5]), scale(ggml_get_op_params_f32(dst, 0)), max_bias(ggml_get_op_params_f32(dst, 1)),
          softcap(ggml_get_op_params_f32(dst, 2)), scratch(scratch) {}

    bool is_supported() const {
        const bool types = q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16;
        const bool widths = k->ne[0] % LANES == 0 && v->ne[0] % LANES == 0;
        return types && widths && k->ne[2] == v->ne[2] && mask && mask->ne[2] == 1;
    }

    void run(const ggml_compute_params * params) {
        const int all_heads = q->ne[2], group = all_heads / k->ne[2];
        find_tiles(std::max(TILE_ROWS / group, 1));
        // Heads that share their keys go together, unless that would leave threads without work.
        const int tiles = scratch.tiles.size();
        heads = group;
        while (heads > 1 && (group % heads || tiles * (all_heads / heads) < 2 * params->nth)) heads--;
        const int tasks_per_tile = all_heads / heads;

        if (params->ith == 0) ggml_threadpool_chunk_set(params->threadpool, params->nth);
        ggml_barrier(params->threadpool);
        int ready_tile = -1;
        for (int task = params->ith; task < tiles * tasks_per_tile; task = ggml_threadpool_chunk_add(params->threadpool, 1)) {
            if (task / tasks_per_tile != ready_tile) {
                ready_tile = task / tasks_per_tile;
                tile = scratch.tiles[ready_tile];
                gather_mask();
            }
            first_head = task % tasks_per_tile * heads;
            weigh_values(score_keys());
        }
    }

  private:
    const ggml_fp16_t * mask_row(int slice, int token) const {
        return (const ggml_fp16_t *) ((const char *) mask->data + token * mask->nb[1] + slice % mask->ne[3] * mask->nb[3]);
    }

    // The last key that a token sees is its own, so a token that sees it too is of the same sequence.
    void find_tiles(int most_tokens) {
        scratch.tiles.clear();
        for (int slice = 0; slice < q->ne[3]; slice++) {
            int last_seen = 0;
            for (int token = 0; token < q->ne[1]; token++) {
                const ggml_fp16_t * row = mask_row(slice, token);
                if (token > 0 && row[last_seen] != MASKED && scratch.tiles.back().tokens < most_tokens) {
                    scratch.tiles.back().tokens++;
                } else {
                    scratch.tiles.push_back({slice, token, 1});
                }
                for (last_seen = mask->ne[0] - 1; last_seen > 0 && row[last_seen] == MASKED;) last_seen--;
            }
        }
    }

    // Drops the columns that no token of the tile sees. Each row ends in a block or more of minus infinity.
    void gather_mask() {
        const int all_columns = mask->ne[0];
        scratch.seen.assign(all_columns, 0);
        uint8_t * seen = scratch.seen.data();
        for (int token = 0; token < tile.tokens; token++) {
            const ggml_fp16_t * row = mask_row(tile.slice, tile.first_token + token);
            for (int column = 0; column < all_columns; column++) seen[column] |= row[column] != MASKED;
        }
        const int32_t * list = cell_lists ? (const int32_t *) ((const char *) cell_lists->data + tile.slice * cell_lists->nb[1]) : nullptr;
        scratch.columns.clear();
        scratch.cells.clear();
        for (int column = 0; column < all_columns; column++) {
            if (seen[column]) {
                scratch.columns.push_back(column);
                scratch.cells.push_back(list ? list[column] : column);
            }
        }
        keys = scratch.cells.size();
        stride = GGML_PAD(keys, BLOCK) + BLOCK;
        scratch.cells.resize(stride, keys ? scratch.cells.back() : 0);
        scratch.mask.assign((size_t) tile.tokens * stride, -INFINITY);
        for (int token = 0; token < tile.tokens; token++) {
            const ggml_fp16_t * row = mask_row(tile.slice, tile.first_token + token);
            float * gathered = &scratch.mask[(size_t) token * stride];
            for (int key = 0; key < keys; key++) gathered[key] = GGML_CPU_FP16_TO_FP32(row[scratch.columns[key]]);
        }
    }

    // The key or value at an index of the tile's list. The one a block later is asked of memory meanwhile.
    const ggml_fp16_t * cached(const char * head, size_t cell_bytes, int width, int index) const {
        const char * later = head + scratch.cells[index + BLOCK] * cell_bytes;
        for (size_t at = 0; at < width * sizeof(ggml_fp16_t); at += CACHE_LINE) prefetch(later + at);
        return (const ggml_fp16_t *) (head + scratch.cells[index] * cell_bytes);
    }

    const char * head_of(const ggml_tensor * cache) const {
        const int64_t head = first_head / (q->ne[2] / cache->ne[2]), stream = tile.slice / (q->ne[3] / cache->ne[3]);
        return (const char *) cache->data + head * cache->nb[2] + stream * cache->nb[3];
    }

    // Row r of the scores and of the output is for token r / heads and head r % heads.
    float * score_keys() {
        const int width = k->ne[0];
        const char * head = head_of(k);
        const char * queries = (const char *) q->data + tile.first_token * q->nb[1] + first_head * q->nb[2] + tile.slice * q->nb[3];
        float * scores = at_least(scratch.scores, (size_t) tile.tokens * heads * stride);
        float * block = at_least(scratch.block, LANES * width);
        for (int first = 0; first < keys; first += LANES) {
            for (int key = 0; key < LANES; key++) {
                const ggml_fp16_t * halves = cached(head, k->nb[1], width, first + key);
                for (int at = 0; at < width; at += LANES) store(block + at * LANES + key * LANES, load(halves + at));
            }
            for (int token = 0; token < tile.tokens; token++) {
                for (int h = 0; h < heads; h++) {
                    const float * query = (const float *) (queries + token * q->nb[1] + h * q->nb[2]);
                    store(scores + (size_t) (token * heads + h) * stride + first, dot_products(query, block, width));
                }
            }
        }
        return scores;
    }

    // Turns a row of scores into weights, and returns their sum.
    float softmax(float * scores, const float * bias, int head) const {
        const int scored = GGML_PAD(keys, LANES);
        if (softcap != 0) {
            for (int key = 0; key < scored; key++) scores[key] = tanhf(scores[key] * (scale / softcap));
        }
        const Vector factor = splat(softcap != 0 ? softcap : scale), slope = splat(alibi_slope(head));
        Vector peaks = splat(sinks ? ((const float *) sinks->data)[head] : -FLT_MAX);
        for (int key = 0; key < scored; key += LANES) {
            const Vector biased = fmadd(load(scores + key), factor, fmadd(load(bias + key), slope, splat(0)));
            peaks = larger(peaks, biased);
            store(scores + key, biased);
        }
        float lanes[LANES];
        store(lanes, peaks);
        const float peak = *std::max_element(lanes, lanes + LANES);

        int first = 0;
        while (first < keys && bias[first] == -INFINITY) scores[first++] = 0;
        const int length = GGML_PAD(keys - first, BLOCK);  // Whole vectors, since a scalar tail has another exp.
        std::fill(scores + keys, scores + first + length, -INFINITY);
        const double sum = ggml_vec_soft_max_f32(length, scores + first, scores + first, peak);
        std::fill(scores + keys, scores + stride, 0.0f);
        return sinks ? sum + expf(((const float *) sinks->data)[head] - peak) : sum;
    }

    float alibi_slope(int head) const {
        if (max_bias <= 0) return 1;
        const int power_of_two = 1 << (int) log2f(q->ne[2]);
        const float rank = head < power_of_two ? head + 1 : head - power_of_two + 0.5f;
        return exp2f(-max_bias * rank / power_of_two);
    }

    void weigh_values(float * weights) {
        const int width = v->ne[0], rows = tile.tokens * heads;
        float * output = at_least(scratch.output, (size_t) rows * (width + 1));
        float * sums = output + rows * width;
        for (int row = 0; row < rows; row++) {
            sums[row] = softmax(weights + (size_t) row * stride, &scratch.mask[(size_t) (row / heads) * stride], first_head + row % heads);
        }
        std::fill(output, sums, 0.0f);
        const char * head = head_of(v);
        float * block = at_least(scratch.block, BLOCK * width);
        for (int first = 0; first < keys; first += BLOCK) {
            for (int key = 0; key < BLOCK; key++) {
                const ggml_fp16_t * halves = cached(head, v->nb[1], width, first + key);
                for (int at = 0; at < width; at += LANES) store(block + key * width + at, load(halves + at));
            }
            int row = 0;
            for (; row + 4 <= rows; row += 4) add_whole_values<4>(output + row * width, weights + (size_t) row * stride + first, stride, block, width);
            for (; row < rows; row++) add_whole_values<1>(output + row * width, weights + (size_t) row * stride + first, stride, block, width);
        }
        for (int row = 0; row < rows; row++) {
            const int64_t token = tile.first_token + row / heads, h = first_head + row % heads;
            float * result = (float *) ((char *) dst->data + h * dst->nb[1] + token * dst->nb[2] + tile.slice * dst->nb[3]);
            const Vector share = splat(sums[row] > 0 ? 1 / sums[row] : 0);
            for (int at = 0; at < width; at += LANES) store(result + at, fmadd(load(output + row * width + at), share, splat(0)));
        }
    }

    // Aligned, so that no vector straddles two cache lines.
    static float * at_least(std::vector<float> & memory, size_t size) {
        memory.resize(std::max(memory.size(), size + CACHE_LINE));
        return (float *) GGML_PAD((uintptr_t) memory.data(), CACHE_LINE);
    }

    const ggml_tensor * dst, * q, * k, * v, * mask, * sinks, * cell_lists;
    const float scale, max_bias, softcap;
    Scratch & scratch;
    Tile tile = {};
    int heads = 1, first_head = 0;  // Of the task in hand.
    int keys = 0, stride = 0;       // How many the tile sees, and the length of a row of its scores.
};

// Returns false, having done nothing, for shapes and types that it leaves to ggml's own kernels.
static bool attend(const ggml_compute_params * params, ggml_tensor * dst) {
    static thread_local Scratch scratch;
    Attention attention(dst, scratch);
    if (!attention.is_supported()) return false;
    attention.run(params);
    return true;
}

}  // namespace trimtab

#else

namespace trimtab {
static bool attend(const ggml_compute_params *, ggml_tensor *) { return false; }
}

#endif
