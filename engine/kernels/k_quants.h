// Batch-invariant products of Q4_K, Q5_K and Q6_K weights on x86. A patch compiles it into ggml-cpu/repack.cpp.
//
// Sixteen rows of weights are interleaved word by word, so that each lane of a vector works on a row of its own. A block
// of 256 weights is summed in integers, which is exact, and then rounded once:
//
//     output += token.d * (d * sum(scale * weight * quant) - dmin * sum(min * quant))
//
// Up to eight tokens share the unpacking of a block. That makes a draft, or a few more slots, cheap.

#if defined(__GNUC__) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define TRIMTAB_K_QUANTS

namespace trimtab {

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
using Register = __m512i;
constexpr int LANES = 16, MOST_TOKENS = 8;
#else
#define X86(name) _mm256_##name
using Register = __m256i;
constexpr int LANES = 8, MOST_TOKENS = 4;
#endif

constexpr int ROWS = 16;
constexpr int CACHE_LINE = 64;
constexpr int BLOCKS_AHEAD = 2;  // Of the one in hand, that memory is asked for.

using Words = uint32_t __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
using Floats = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
static inline Words pair(Words low, Words high) { return (low & 0xFFFF) | high << 16; }
static inline Floats widen(Halves x) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps((__m256i) x);
#else
    return _mm256_cvtph_ps((__m128i) x);
#endif
}
static inline Register repeated_word(const void * address) {
    int32_t word;
    memcpy(&word, address, sizeof word);
    return X86(set1_epi32)(word);
}

// add_bytes adds each lane's four products of a weight and a quant, and scaled multiplies such sums.
// Without VNNI the sums are two of 16 bits, which may take only Format::SHORT_WORDS words before they overflow.
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
constexpr bool SHORT_SUMS = false;
static inline Register add_bytes(Register sums, Words weights, Register quants) {
    return _mm512_dpbusd_epi32(sums, (Register) weights, quants);
}
static inline Ints scaled(Register sums, Words scale) { return (Ints) sums * (Ints) scale; }
#else
constexpr bool SHORT_SUMS = true;
static inline Register add_bytes(Register sums, Words weights, Register quants) {
    return X86(add_epi16)(sums, X86(maddubs_epi16)((Register) weights, quants));
}
static inline Ints scaled(Register sums, Words scale) {
    return (Ints) X86(madd_epi16)(sums, (Register) pair(scale, scale));
}
#endif

// One block of each of LANES rows, from `lane` on.
struct Interleaved {
    const char * data;
    int lane;
    Words word(int index) const { return *(const Words *) (data + 4 * (index * ROWS + lane)); }
    Words byte(int index) const { return word(index / 4) >> 8 * (index % 4) & 0xFF; }
};

// A format reads ggml's block of that name. A part is 32 weights, in eight words of four. Each half of it has a scale
// and a min.
template <typename Block> struct Format;

template <> struct Format<block_q4_K> : Interleaved {
    static constexpr int SCALE_WORDS = 8, SHORT_WORDS = 8;
    Floats d() const { return widen(__builtin_convertvector(word(0), Halves)); }
    Floats dmin() const { return widen(__builtin_convertvector(word(0) >> 16, Halves)); }
    Words scale(int part, int) const { return six_bits(4, part); }
    Words min(int part, int) const { return six_bits(8, part); }
    Words weights(int part, int index) const { return nibbles(4, part, index); }

    Words nibbles(int first, int part, int index) const {
        return word(first + part / 2 * 8 + index) >> 4 * (part % 2) & 0x0F0F0F0F;
    }
    Words six_bits(int first, int part) const {
        if (part < 4) return byte(first + part) & 63;
        return (byte(8 + part) >> (first - 4) & 15) | (byte(first + part - 4) >> 2 & 48);
    }
};

template <> struct Format<block_q5_K> : Format<block_q4_K> {
    static constexpr int SHORT_WORDS = 4;
    Words weights(int part, int index) const {
        return nibbles(12, part, index) | (word(4 + index) >> part & 0x01010101) << 4;
    }
};

// Its weights are stored with 32 added, which the mins take off again.
template <> struct Format<block_q6_K> : Interleaved {
    static constexpr int SCALE_WORDS = 4, SHORT_WORDS = 2;
    Floats d() const { return widen(*(const Halves *) (data + offsetof(block_q6_K, d) * ROWS + 2 * lane)); }
    Floats dmin() const { return d(); }
    Words scale(int part, int half) const {
        const int index = 2 * part + half;
        return (Words) ((Ints) (word(48 + index / 4) << 8 * (3 - index % 4)) >> 24);
    }
    Words min(int part, int half) const { return scale(part, half) << 5; }
    Words weights(int part, int index) const {
        const Words low = word(part / 4 * 16 + part % 2 * 8 + index) >> 4 * (part % 4 / 2) & 0x0F0F0F0F;
        const Words high = word(32 + part / 4 * 8 + index) >> 2 * (part % 4) & 0x03030303;
        return low | high << 4;
    }
};

// One block of each token, as ggml has quantised them: in interleaved groups of four, or one by one if left over.
struct LooseTokens {
    const block_q8_K * block;
    int stride;
    const block_q8_K & of(int token) const { return block[token * stride]; }
    float d(int token) const { return of(token).d; }
    const void * quants(int token, int part, int index) const { return of(token).qs + 32 * part + 4 * index; }
    const void * half_sums(int token, int part) const { return of(token).bsums + 2 * part; }
};

struct TokensInFours {
    const block_q8_Kx4 * block;
    int stride;
    const block_q8_Kx4 & of(int token) const { return block[token / 4 * stride]; }
    float d(int token) const { return of(token).d[token % 4]; }
    const void * quants(int token, int part, int index) const {
        return of(token).qs + 128 * part + index / 2 * 32 + token % 4 * 8 + index % 2 * 4;
    }
    const void * half_sums(int token, int part) const {
        return of(token).bsums + part / 2 * 16 + token % 4 * 4 + part % 2 * 2;
    }
};

#define UNROLLED _Pragma("GCC unroll 8")

// The outputs of LANES rows for TOKENS tokens.
template <typename Block, int TOKENS, typename Tokens>
static void multiply(float * output, size_t stride, const char * rows, int lane, Tokens tokens, int blocks) {
    using Weights = Format<Block>;
    constexpr int SUM_WORDS = SHORT_SUMS ? Weights::SHORT_WORDS : Weights::SCALE_WORDS;
    constexpr int BYTES = sizeof(Block) * ROWS;
    Floats results[TOKENS] = {};
    for (int block = 0; block < blocks; block++, tokens.block++) {
        Weights weights;
        weights.data = rows + (size_t) block * BYTES;
        weights.lane = lane;
        Ints totals[TOKENS] = {}, offsets[TOKENS] = {};
        _Pragma("GCC unroll 1") for (int part = 0; part < 8; part++) {
            const char * ahead = weights.data + BLOCKS_AHEAD * BYTES + part * (BYTES / 8);
            UNROLLED for (int at = 0; at < BYTES / 8; at += CACHE_LINE) __builtin_prefetch(ahead + at, 0, 2);
            UNROLLED for (int first = 0; first < 8; first += SUM_WORDS) {
                Register sums[TOKENS] = {};
                UNROLLED for (int index = first; index < first + SUM_WORDS; index++) {
                    const Words four = weights.weights(part, index);
                    UNROLLED for (int token = 0; token < TOKENS; token++) {
                        sums[token] = add_bytes(sums[token], four, repeated_word(tokens.quants(token, part, index)));
                    }
                }
                const Words scale = weights.scale(part, first / 4);
                UNROLLED for (int token = 0; token < TOKENS; token++) totals[token] += scaled(sums[token], scale);
            }
            const Register mins = (Register) pair(weights.min(part, 0), weights.min(part, 1));
            UNROLLED for (int token = 0; token < TOKENS; token++) {
                offsets[token] += (Ints) X86(madd_epi16)(mins, repeated_word(tokens.half_sums(token, part)));
            }
        }
        const Floats d = weights.d(), dmin = weights.dmin();
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            const Floats sum = X86(fnmadd_ps)(dmin, to_floats(offsets[token]), d * to_floats(totals[token]));
            results[token] = X86(fmadd_ps)(sum, X86(set1_ps)(tokens.d(token)), results[token]);
        }
    }
    for (int token = 0; token < TOKENS; token++) *(Floats *) (output + token * stride + lane) = results[token];
}

// `count` is under four, or a multiple of four.
template <typename Block>
static void product(
    int width, float * output, size_t stride, const void * matrix, const void * input, int count, int rows
) {
    const int blocks = width / QK_K;
    for (int row = 0; row < rows; row += ROWS) {
        const char * group = (const char *) matrix + (size_t) row * blocks * sizeof(Block);
        for (int lane = 0; lane < ROWS; lane += LANES) {
            if (count < 4) {
                const LooseTokens tokens = {(const block_q8_K *) input, blocks};
                const auto kernel = count == 1   ? multiply<Block, 1, LooseTokens>
                                    : count == 2 ? multiply<Block, 2, LooseTokens>
                                                 : multiply<Block, 3, LooseTokens>;
                kernel(output + row, stride, group, lane, tokens, blocks);
                continue;
            }
            for (int token = 0; token < count; token += MOST_TOKENS) {
                const TokensInFours tokens = {(const block_q8_Kx4 *) input + token / 4 * blocks, blocks};
                const auto kernel = count - token >= MOST_TOKENS ? multiply<Block, MOST_TOKENS, TokensInFours>
                                                                 : multiply<Block, 4, TokensInFours>;
                kernel(output + token * stride + row, stride, group, lane, tokens, blocks);
            }
        }
    }
}

// A block that is not a whole number of words ends in half of one, which is interleaved likewise.
template <typename Block>
static int interleave(ggml_tensor * tensor, const void * data) {
    const int64_t blocks = tensor->ne[0] / QK_K;
    char * target = (char *) tensor->data;
    for (int64_t first = 0; first < tensor->ne[1]; first += ROWS) {
        for (int64_t block = 0; block < blocks; block++, target += sizeof(Block) * ROWS) {
            for (int row = 0; row < ROWS; row++) {
                const char * source = (const char *) ((const Block *) data + (first + row) * blocks + block);
                size_t at = 0;
                for (; at + 4 <= sizeof(Block); at += 4) memcpy(target + at * ROWS + 4 * row, source + at, 4);
                if (at < sizeof(Block)) memcpy(target + at * ROWS + 2 * row, source + at, 2);
            }
        }
    }
    return 0;
}

}  // namespace trimtab

// ggml's own driver calls these, for activations in groups of 8 bytes and weights in groups of 16 rows.
#define TRIMTAB_KERNELS(Block)                                                                                  \
    template <> int repack<Block, 8, 16>(ggml_tensor * tensor, const void * data, size_t) {                     \
        return trimtab::interleave<Block>(tensor, data);                                                        \
    }                                                                                                           \
    TRIMTAB_PRODUCT(gemv, Block) TRIMTAB_PRODUCT(gemm, Block)
#define TRIMTAB_PRODUCT(name, Block)                                                                            \
    template <> void name<Block, 8, 16, GGML_TYPE_Q8_K>(                                                        \
        int width, float * output, size_t stride, const void * matrix, const void * input, int count, int rows  \
    ) { trimtab::product<Block>(width, output, stride, matrix, input, count, rows); }
TRIMTAB_KERNELS(block_q4_K)
TRIMTAB_KERNELS(block_q5_K)
TRIMTAB_KERNELS(block_q6_K)

#endif

// Null for a tensor that is left to ggml's own kernels. Experts are, since its driver gives them a token at a time.
static const ggml::cpu::tensor_traits * trimtab_traits([[maybe_unused]] const ggml_tensor * tensor) {
#if defined(TRIMTAB_K_QUANTS)
    static const tensor_traits<block_q4_K, 8, 16, GGML_TYPE_Q8_K> q4_K;
    static const tensor_traits<block_q5_K, 8, 16, GGML_TYPE_Q8_K> q5_K;
    static const tensor_traits<block_q6_K, 8, 16, GGML_TYPE_Q8_K> q6_K;
    if (ggml_n_dims(tensor) == 2 && tensor->ne[1] % trimtab::ROWS == 0) {
        if (tensor->type == GGML_TYPE_Q4_K) return &q4_K;
        if (tensor->type == GGML_TYPE_Q5_K) return &q5_K;
        if (tensor->type == GGML_TYPE_Q6_K) return &q6_K;
    }
#endif
    return nullptr;
}
