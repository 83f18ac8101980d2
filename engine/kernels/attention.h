// Attention. A query's output depends only on the keys and values that it sees, taken in the order of their positions:
//
// - a score adds its columns one after another, with a key in each lane;
// - the softmax is over the whole row, and its sum is a RowSum;
// - values are added one after another, and a masked one adds exactly zero.
//
// So tiles, threads, the other sequences of a pass and the addresses of the cells change only the speed.

#pragma once

#include <cfloat>
#include <vector>

#include "floats.h"
#include "functions.h"
#include "tasks.h"

namespace trimtab {

class Attention {
    static constexpr int BLOCK = 64;  // Keys whose scores, and then values, are in hand at a time.
    static constexpr int BLOCK_VECTORS = BLOCK / LANES;
    static constexpr int STEP = BLOCK;  // Of a key's columns.
    // Queries (tokens times heads) that share the unpacking of the cache: many, while their scores take at most 8 MB.
    static constexpr int LEAST_ROWS = 24, MOST_ROWS = 132, MOST_SCORES = 1 << 21;
    static constexpr ggml_fp16_t MASKED = 0xFC00;  // Minus infinity.

    // Consecutive tokens of one sequence. A slice is a part of the pass that has its own mask and list of cells.
    struct Tile {
        int slice, first_token, tokens;
    };
    // A block of one head's keys or values, and the rows that attend to that head.
    struct Cached {
        int block, first_row, rows;
        const char * addresses[BLOCK];
    };
    // The block that comes next, for all of a task's heads. They lie side by side in each cell.
    struct Coming {
        const char * start;
        const int * cells, * end;
        size_t cell_stride, bytes, at = 0;

        template <int BYTES> INLINE void fetch() {
            for (int line = 0; line < BYTES && cells != end; line += CACHE_LINE) {
                // To the second cache: cells are often a power of two apart, and would crowd one set of the first.
                __builtin_prefetch(start + *cells * cell_stride + at, 0, 2);
                at += CACHE_LINE;
                if (at >= bytes) {
                    at = 0;
                    cells++;
                }
            }
        }

        void fetch_all() {
            while (cells != end) fetch<CACHE_LINE>();
        }
    };
    struct Row {
        Floats peaks;
        RowSum sum;
    };

  public:
    // One thread's memory, kept between calls.
    struct Scratch {
        std::vector<Tile> tiles;
        std::vector<uint8_t> seen;
        std::vector<int> cells;  // Of the cache, for each key that some token of the tile sees.
        std::vector<ggml_fp16_t> mask;
        std::vector<float> queries;
        std::vector<Floats> scores, output;
        std::vector<Row> rows;
    };

    Attention(ggml_tensor * dst, Scratch & scratch)
        : dst(dst), q(dst->src[0]), k(dst->src[1]), v(dst->src[2]), mask(dst->src[3]), sinks(dst->src[4]),
          cell_lists(dst->src[5]), scale(ggml_get_op_params_f32(dst, 0)), max_bias(ggml_get_op_params_f32(dst, 1)),
          softcap(ggml_get_op_params_f32(dst, 2)), group(q->ne[2] / k->ne[2]),
          all_columns(mask ? mask->ne[0] : k->ne[1]), value_vectors(rounded_up(v->ne[0], PANEL) * VECTORS),
          scratch(scratch) {}

    void run(const ggml_compute_params * params) {
        const int most_rows = std::clamp(MOST_SCORES / all_columns, LEAST_ROWS, MOST_ROWS);
        find_tiles(std::max(most_rows / group, 1));
        heads = heads_in_a_task(most_rows, params->nth);
        const int tiles = scratch.tiles.size(), tasks_per_tile = q->ne[2] / heads;

        Tasks tasks(params, tiles * tasks_per_tile);
        ggml_barrier(params->threadpool);
        int ready_tile = -1;
        for (int task; (task = tasks.take()) != Tasks::NONE;) {
            if (task / tasks_per_tile != ready_tile) {
                ready_tile = task / tasks_per_tile;
                tile = scratch.tiles[ready_tile];
                gather_mask();
            }
            first_head = task % tasks_per_tile * heads;
            rows = tile.tokens * heads;
            attend();
        }
    }

  private:
    // Heads that share their keys share the unpacking. Those that do not still have theirs side by side in memory.
    int heads_in_a_task(int most_rows, int threads) const {
        const int all_heads = q->ne[2], tiles = scratch.tiles.size();
        int tokens = 1;
        for (const Tile & each : scratch.tiles) tokens = std::max(tokens, each.tokens);
        for (int count = all_heads; count > 1; count--) {
            const bool even = all_heads % count == 0 && (count % group == 0 || group % count == 0);
            if (even && count * tokens <= most_rows && tiles * (all_heads / count) >= threads) return count;
        }
        return 1;
    }

    const ggml_fp16_t * mask_row(int slice, int token) const {
        return (const ggml_fp16_t *) row_of(mask, token, 0, slice % mask->ne[3]);
    }

    // The last key that a token sees is its own, so a token that sees it too is of the same sequence.
    void find_tiles(int most_tokens) {
        scratch.tiles.clear();
        for (int slice = 0; slice < q->ne[3]; slice++) {
            int last_seen = 0;
            for (int token = 0; token < q->ne[1]; token++) {
                const ggml_fp16_t * row = mask ? mask_row(slice, token) : nullptr;
                if (token > 0 && (!row || row[last_seen] != MASKED) && scratch.tiles.back().tokens < most_tokens) {
                    scratch.tiles.back().tokens++;
                } else {
                    scratch.tiles.push_back({slice, token, 1});
                }
                for (last_seen = all_columns - 1; row && last_seen > 0 && row[last_seen] == MASKED;) last_seen--;
            }
        }
    }

    // Drops the columns that no token of the tile sees. Masked keys fill the last block.
    void gather_mask() {
        scratch.seen.assign(all_columns, !mask);
        uint8_t * const seen = scratch.seen.data(), * const last = seen + all_columns;
        for (int token = 0; mask && token < tile.tokens; token++) {
            const ggml_fp16_t * row = mask_row(tile.slice, tile.first_token + token);
            for (int column = 0, count = all_columns; column < count; column++) seen[column] |= row[column] != MASKED;
        }
        keys = std::count(seen, last, 1);
        blocks = rounded_up(keys, BLOCK);
        scratch.mask.assign((size_t) tile.tokens * blocks * BLOCK, MASKED);
        scratch.cells.clear();
        for (uint8_t * start = seen, * end; (start = std::find(start, last, 1)) != last; start = end) {
            end = std::find(start, last, 0);
            keep_columns(start - seen, end - start);
        }
        scratch.cells.resize(blocks * BLOCK, keys ? scratch.cells.back() : 0);
    }

    void keep_columns(int first, int count) {
        for (int token = 0; token < tile.tokens; token++) {
            ggml_fp16_t * kept = gathered_mask(token) + scratch.cells.size();
            if (mask) {
                std::copy_n(mask_row(tile.slice, tile.first_token + token) + first, count, kept);
            } else {
                std::fill_n(kept, count, 0);
            }
        }
        const int32_t * list = cell_lists ? (const int32_t *) row_of(cell_lists, tile.slice) : nullptr;
        for (int column = first; column < first + count; column++) {
            scratch.cells.push_back(list ? list[column] : column);
        }
    }

    ggml_fp16_t * gathered_mask(int token) const { return scratch.mask.data() + (size_t) token * blocks * BLOCK; }

    int token_of(int row) const { return tile.first_token + row % tile.tokens; }
    int head_of(int row) const { return first_head + row / tile.tokens; }
    Floats * scores_of(int block, int row) const { return &scratch.scores[size_t(block * rows + row) * BLOCK_VECTORS]; }
    float sink_of(int row) const { return ((const float *) sinks->data)[head_of(row)]; }

    void attend() {
        grow(scratch.scores, (size_t) blocks * rows * BLOCK_VECTORS);
        scratch.output.assign(rows * value_vectors, Floats{});
        scratch.rows.assign(rows, Row{});
        coming(k, 0).fetch_all();
        pack_queries();
        for (int row = 0; row < rows; row++) scratch.rows[row].peaks = splat<Floats>(sinks ? sink_of(row) : -FLT_MAX);
        for (int block = 0; block < blocks; block++) {
            const Coming next = block + 1 < blocks ? coming(k, block + 1) : coming(v, 0);
            for_each_cached_head(k, block, next, &Attention::score_keys);
            add_biases(block);
        }
        for (Row & row : scratch.rows) {
            const float * lanes = (const float *) &row.peaks;
            row.peaks = splat<Floats>(*std::max_element(lanes, lanes + LANES));
        }
        for (int block = 0; block < blocks; block++) {
            exponentiate(block);
            for_each_cached_head(v, block, coming(v, block + 1), &Attention::weigh_values);
        }
        for (int row = 0; row < rows; row++) write_output(row);
    }

    void pack_queries() {
        const int width = q->ne[0];
        grow(scratch.queries, rounded_up(width, STEP) * STEP * rows);
        for (int row = 0; row < rows; row++) {
            const float * query = (const float *) row_of(q, token_of(row), head_of(row), tile.slice);
            for (int first = 0; first < width; first += STEP) {
                std::copy_n(query + first, std::min(STEP, width - first), &scratch.queries[first * rows + row * STEP]);
            }
        }
    }

    const char * start_in(const ggml_tensor * cache) const {
        return row_of(cache, 0, first_head / group, tile.slice / (q->ne[3] / cache->ne[3]));
    }

    Coming coming(const ggml_tensor * cache, int block) const {
        const auto cell = [&](int key) { return scratch.cells.data() + std::min(key, keys); };
        const size_t bytes = rounded_up(heads, group) * cache->ne[0] * F16::BYTES;
        return {start_in(cache), cell(block * BLOCK), cell((block + 1) * BLOCK), cache->nb[1], bytes};
    }

    using Use = void (Attention::*)(const Cached &, Coming &);

    void for_each_cached_head(const ggml_tensor * cache, int block, Coming ahead, Use use) {
        const int count = rounded_up(heads, group);
        const char * const start = start_in(cache);
        const size_t cell_stride = cache->nb[1], head_stride = cache->nb[2];
        const int * cells = &scratch.cells[block * BLOCK];
        Cached cached;
        cached.block = block;
        cached.rows = rows / count;
        for (int head = 0; head < count; head++) {
            for (int key = 0; key < BLOCK; key++) {
                cached.addresses[key] = start + cells[key] * cell_stride + head * head_stride;
            }
            cached.first_row = head * cached.rows;
            (this->*use)(cached, ahead);
        }
        ahead.fetch_all();
    }

    void score_keys(const Cached & cached, Coming & ahead) {
        const int width = k->ne[0];
        Column columns[STEP];
        for (int key = 0; key < BLOCK; key += PANEL) {
            Floats * scores = scores_of(cached.block, cached.first_row) + key / LANES;
            for (int first = 0; first < width; first += STEP) {
                const int count = std::min(STEP, width - first);
                const float * queries = &scratch.queries[first * rows + cached.first_row * STEP];
                read_columns<F16>(cached.addresses + key, first, count, columns, ahead);
                multiply(columns, count, queries, cached.rows, scores, BLOCK_VECTORS, first == 0);
            }
        }
    }

    void add_biases(int block) {
        const bool capped = softcap != 0;
        const Floats factor = splat<Floats>(capped ? softcap : scale);
        for (int row = 0; row < rows; row++) {
            Floats * scores = scores_of(block, row), peaks = scratch.rows[row].peaks;
            const ggml_fp16_t * biases = gathered_mask(row % tile.tokens) + block * BLOCK;
            const float slope = max_bias > 0 ? alibi_slope(head_of(row)) : 1;
            for (int at = 0; at < BLOCK_VECTORS; at++) {
                const Floats score = capped ? tangent(scores[at] * (scale / softcap)) : scores[at];
                scores[at] = fused(score, factor, widen(biases + at * LANES) * slope);
                peaks = larger(peaks, scores[at]);
            }
            scratch.rows[row].peaks = peaks;
        }
    }

    float alibi_slope(int head) const {
        const int power_of_two = 1 << std::ilogb(q->ne[2]);
        const float rank = head < power_of_two ? head + 1 : head - power_of_two + 0.5f;
        return powf(2, -max_bias * rank / power_of_two);
    }

    void exponentiate(int block) {
        Floats * scores = scores_of(block, 0);
        for (Row & kept : scratch.rows) {
            Row row = kept;
            UNROLLED for (int at = 0; at < BLOCK_VECTORS; at++, scores++) {
                *scores = exponential(*scores - row.peaks);
                row.sum.add(at * LANES, *scores);
            }
            kept.sum = row.sum;
        }
    }

    // A value's own columns take the lanes here, and the keys are what is summed over.
    void weigh_values(const Cached & cached, Coming & ahead) {
        const int width = v->ne[0], count = std::min(BLOCK, keys - cached.block * BLOCK);
        const float * weights = (const float *) scores_of(cached.block, cached.first_row);
        Column columns[BLOCK];
        for (int first = 0; first < width; first += PANEL) {
            for (int key = 0; key < count; key++) {
                if (first * F16::BYTES % CACHE_LINE == 0) ahead.fetch<CACHE_LINE>();
                UNROLLED for (int part = 0; part < VECTORS; part++) {
                    const int at = std::min(first + part * LANES, width);
                    columns[key][part] = read_some<F16>(cached.addresses[key] + at * F16::BYTES, width - at);
                }
            }
            Floats * output = &scratch.output[cached.first_row * value_vectors + first / LANES];
            multiply(columns, count, weights, cached.rows, output, value_vectors, false);
        }
    }

    // A row's inputs are STEP from the next one's, and its outputs `stride` vectors.
    static NOT_INLINE void multiply(
        const Column * columns, int count, const float * inputs, int rows, Floats * outputs, int stride, bool from_zero
    ) {
        for_each_tile<FLOAT_TOKENS>(0, rows, [&](auto tile, int first) {
            Column sums[tile];
            UNROLLED for (int row = 0; row < tile; row++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    sums[row][v] = from_zero ? Floats{} : outputs[(first + row) * stride + v];
                }
            }
            add_columns<tile, STEP, 1>(columns, 0, count, inputs + first * STEP, sums);
            UNROLLED for (int row = 0; row < tile; row++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) outputs[(first + row) * stride + v] = sums[row][v];
            }
        });
    }

    void write_output(int row) const {
        const Row & state = scratch.rows[row];
        const float sum = state.sum.total() + (sinks ? expf(sink_of(row) - load<float>(&state.peaks)) : 0);
        const float share = sum != 0 ? 1 / sum : 0;
        float * result = (float *) row_of(dst, head_of(row), token_of(row), tile.slice);
        const Floats * output = &scratch.output[row * value_vectors];
        along(v->ne[0], [&](Place place) { place.write(result, output[place.index / LANES] * share); });
    }

    template <typename Vector> static void grow(Vector & memory, size_t size) {
        if (memory.size() < size) memory.resize(size);
    }

    const ggml_tensor * dst, * q, * k, * v, * mask, * sinks, * cell_lists;
    const float scale, max_bias, softcap;
    const int group;  // Heads that share their keys.
    const int all_columns, value_vectors;
    Scratch & scratch;
    Tile tile = {};
    int keys = 0, blocks = 0;                 // That the tile sees.
    int heads = 1, first_head = 0, rows = 0;  // Of the task in hand.
};

}  // namespace trimtab
