// Attention. A query's output depends only on the keys and values that it sees, taken in the order of their positions:
//
// - a score is a product of floats.h, with a key in each lane;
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
    static constexpr int STEP = 64;  // Of a key's columns.
    // Queries (tokens times heads) that share the unpacking of the cache: many, while their scores take at most 8 MB.
    static constexpr int LEAST_ROWS = 24, MOST_ROWS = 132, MOST_SCORES = 1 << 21;
    static constexpr ggml_fp16_t MASKED = 0xFC00;  // Minus infinity.

    // Consecutive tokens of one sequence. A slice is a part of the pass that has its own mask and list of cells.
    struct Tile {
        int slice, first_token, tokens;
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
          softcap(ggml_get_op_params_f32(dst, 2)), all_columns(mask ? mask->ne[0] : k->ne[1]),
          value_vectors(rounded_up(v->ne[0], PANEL) * VECTORS), scratch(scratch) {}

    void run(const ggml_compute_params * params) {
        const int all_heads = q->ne[2], group = all_heads / k->ne[2];
        find_tiles(std::max(std::clamp(MOST_SCORES / all_columns, LEAST_ROWS, MOST_ROWS) / group, 1));
        // Heads that share their keys go together, unless that would leave threads without work.
        const int tiles = scratch.tiles.size();
        heads = group;
        while (heads > 1 && (group % heads || tiles * (all_heads / heads) < 2 * params->nth)) heads--;
        const int tasks_per_tile = all_heads / heads;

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
        scratch.cells.resize((blocks + 1) * BLOCK, keys ? scratch.cells.back() : 0);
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
        for (int column = first; column < first + count; column++) scratch.cells.push_back(list ? list[column] : column);
    }

    ggml_fp16_t * gathered_mask(int token) const { return scratch.mask.data() + (size_t) token * blocks * BLOCK; }

    // Row r is for token r / heads and head r % heads.
    int token_of(int row) const { return tile.first_token + row / heads; }
    int head_of(int row) const { return first_head + row % heads; }
    Floats * scores_of(int block) const { return scratch.scores.data() + (size_t) block * rows * BLOCK_VECTORS; }
    float sink_of(int row) const { return ((const float *) sinks->data)[head_of(row)]; }

    void attend() {
        grow(scratch.scores, (size_t) blocks * rows * BLOCK_VECTORS);
        scratch.output.assign(rows * value_vectors, Floats{});
        scratch.rows.assign(rows, Row{});
        pack_queries();
        for (int row = 0; row < rows; row++) scratch.rows[row].peaks = splat<Floats>(sinks ? sink_of(row) : -FLT_MAX);
        for (int block = 0; block < blocks; block++) {
            score_keys(block);
            add_biases(block);
        }
        for (Row & row : scratch.rows) {
            const float * lanes = (const float *) &row.peaks;
            row.peaks = splat<Floats>(*std::max_element(lanes, lanes + LANES));
        }
        for (int block = 0; block < blocks; block++) {
            exponentiate(block);
            weigh_values(block);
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

    // The addresses of a block's keys or values. The next block is asked of memory meanwhile.
    void find_cells(const ggml_tensor * cache, int block, const char ** addresses) const {
        const int head = first_head / (q->ne[2] / cache->ne[2]), stream = tile.slice / (q->ne[3] / cache->ne[3]);
        const char * const start = row_of(cache, 0, head, stream);
        const size_t stride = cache->nb[1], bytes = cache->ne[0] * sizeof(ggml_fp16_t);
        const int * cells = &scratch.cells[block * BLOCK];
        for (int key = 0; key < BLOCK; key++) {
            addresses[key] = start + cells[key] * stride;
            const char * later = start + cells[key + BLOCK] * stride;
            for (size_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(later + at, 0, 2);
        }
    }

    void score_keys(int block) {
        const char * addresses[BLOCK];
        find_cells(k, block, addresses);
        const int width = k->ne[0];
        Column columns[STEP];
        Lookahead nothing;
        for (int key = 0; key < BLOCK; key += PANEL) {
            Floats * scores = scores_of(block) + key / LANES;
            for (int first = 0; first < width; first += STEP) {
                const int count = std::min(STEP, width - first);
                read_columns<F16>(addresses + key, first, count, columns, nothing);
                add_columns<STEP>(columns, count, &scratch.queries[first * rows], rows, scores, BLOCK_VECTORS, first == 0);
            }
        }
    }

    void add_biases(int block) {
        const bool capped = softcap != 0;
        const Floats factor = splat<Floats>(capped ? softcap : scale);
        for (int row = 0; row < rows; row++) {
            Floats * scores = scores_of(block) + row * BLOCK_VECTORS, peaks = scratch.rows[row].peaks;
            const ggml_fp16_t * biases = gathered_mask(row / heads) + block * BLOCK;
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
        Floats * scores = scores_of(block);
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
    void weigh_values(int block) {
        const char * addresses[BLOCK];
        find_cells(v, block, addresses);
        const int width = v->ne[0], count = std::min(BLOCK, keys - block * BLOCK);
        Column columns[BLOCK];
        for (int first = 0; first < width; first += PANEL) {
            for (int key = 0; key < count; key++) {
                widen_panel((const ggml_fp16_t *) addresses[key] + first, width - first, columns[key]);
            }
            Floats * output = &scratch.output[first / LANES];
            add_columns<BLOCK>(columns, count, (const float *) scores_of(block), rows, output, value_vectors, false);
        }
    }

    static INLINE void widen_panel(const ggml_fp16_t * halves, int count, Column & column) {
        ggml_fp16_t padded[PANEL];
        if (count < PANEL) {
            std::fill(std::copy_n(halves, count, padded), padded + PANEL, 0);
            halves = padded;
        }
        UNROLLED for (int part = 0; part < VECTORS; part++) column[part] = widen(halves + part * LANES);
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
    const int all_columns, value_vectors;
    Scratch & scratch;
    Tile tile = {};
    int keys = 0, blocks = 0;                 // That the tile sees.
    int heads = 1, first_head = 0, rows = 0;  // Of the task in hand.
};

}  // namespace trimtab
