// Products of quantised weights. Inputs are rounded to bytes, and a block's products are summed in integers, which is
// exact. Each block is then added to the output in turn:
//
//     32 weights:   output = fused(d × input.d, Σ weight × quant, output), and then its min likewise
//     256 weights:  output = fused(d × Σ scale × weight × quant − dmin × Σ min × quant, input.d, output)
//
// A step is 256 columns. A panel's step is unpacked once, straight from the file's own layout, for all its tokens.

#pragma once

#include "lanes.h"

namespace trimtab {

constexpr int BYTE_STEP = 256;

// Rounds to the nearest multiple of d, ties to even, so that the largest becomes ±127. Returns d.
template <int COUNT> INLINE float round_to_bytes(const float * __restrict values, int8_t * __restrict quants) {
    int32_t largest = 0;  // Magnitudes order as their bits do, and a NaN is the largest, so that it is not lost.
    ROLLED for (int at = 0; at < COUNT; at++) largest = std::max(largest, as<int32_t>(values[at]) & INT32_MAX);
    const float magnitude = as<float>(largest), inverse = magnitude > 0x1p-100f ? 127 / magnitude : 0;
    constexpr float NO_FRACTION = 0x1.8p23f;  // Its last bit is worth 1, so adding it rounds.
    ROLLED for (int at = 0; at < COUNT; at++) quants[at] = as<int32_t>(values[at] * inverse + NO_FRACTION);
    return magnitude / 127;
}

// Weights of one group share a scale. A format stores them with STORED_BIAS added, unless they are WIDE: signed bytes.
template <int GROUP_SIZE, int STORED_BIAS, bool WIDE> struct Groups {
    using Sums = ByteSums<WIDE>;
    static constexpr int GROUP = GROUP_SIZE, GROUPS = BYTE_STEP / GROUP, WORDS = GROUP / 4;
    static constexpr int BIAS = STORED_BIAS + Sums::BIAS;
    static constexpr int STEP = BYTE_STEP;

    static INLINE Words from_signed(Words weights) { return weights ^ Sums::BIAS * 0x01010101u; }

    static INLINE int32_t sum_of(const int8_t * quants) {
        int32_t sum = 0;
        ROLLED for (int at = 0; at < GROUP; at++) sum += quants[at];
        return sum;
    }

    // Where a group's sum starts, to take the bias off. A half may overflow on the way, but not in the end.
    static INLINE int32_t start_of(const int8_t * quants) {
        if constexpr (!Sums::IN_HALVES) return -BIAS * sum_of(quants);
        int32_t low = 0;
        for (int at = 0; at < GROUP; at += 4) low += quants[at] + quants[at + 1];
        return (uint16_t) (-BIAS * low) | (uint32_t) (-BIAS * (sum_of(quants) - low)) << 16;
    }

    // For TILE tokens, and HEIGHT vectors of rows. The group is at `place` in the weights.
    template <int TILE, int HEIGHT, typename Weights, typename Input, typename Ahead>
    static INLINE void sum_group(
        const Weights * weights, int place, const Input * inputs, int group, Ints sums[][HEIGHT], Ahead && ahead
    ) {
        UNROLLED for (int token = 0; token < TILE; token++) {
            UNROLLED for (Ints & sum : sums[token]) sum = splat<Ints>(BIAS ? inputs[token].starts[group] : 0);
        }
        UNROLLED for (int index = 0; index < WORDS; index++) {
            ahead.fetch();
            UNROLLED for (int token = 0; token < TILE; token++) {
                const Words four = splat<Words>(load<uint32_t>(inputs[token].quants + group * GROUP + 4 * index));
                UNROLLED for (int v = 0; v < HEIGHT; v++) {
                    sums[token][v] = Sums::add(sums[token][v], weights[v].words[place * WORDS + index], four);
                }
            }
        }
    }
};

// Blocks of 32 weights, each d × weight + min.
template <typename Block, int STORED_BIAS, bool WIDE, bool HAS_MINS>
struct SmallBlocks : Groups<32, STORED_BIAS, WIDE> {
    using Base = Groups<32, STORED_BIAS, WIDE>;
    static constexpr int BLOCK = 32, BLOCK_BYTES = sizeof(Block);

    struct Weights {
        Words words[BYTE_STEP / 4];
        Floats d[8], min[HAS_MINS ? 8 : 1];
    };
    struct Input {
        int8_t quants[BYTE_STEP];
        int32_t starts[8];
        float d[8], sums[HAS_MINS ? 8 : 1];
    };

    static void pack(const float * values, int columns, Input & input) {
        for (int block = 0; block < columns / BLOCK; block++) {
            int8_t * quants = input.quants + block * BLOCK;
            input.d[block] = round_to_bytes<BLOCK>(values + block * BLOCK, quants);
            if constexpr (Base::BIAS != 0) input.starts[block] = Base::start_of(quants);
            if constexpr (HAS_MINS) input.sums[block] = input.d[block] * Base::sum_of(quants);
        }
    }

    template <typename Format>
    static INLINE void unpack(Rows rows, int first, int columns, Weights & weights, Lookahead & ahead) {
        ROLLED for (int block = 0; block < columns / BLOCK; block++) {
            ahead.fetch<BLOCK_BYTES * LANES / 2>();
            const size_t offset = (size_t) (first / BLOCK + block) * BLOCK_BYTES;
            Format::read(rows, offset, weights.words + 8 * block, weights.d[block], weights.min[HAS_MINS ? block : 0]);
        }
    }

    template <int TILE>
    static NOT_INLINE void add(
        const Weights * weights, const Input * inputs, int columns, Floats * outputs, Lookahead & ahead
    ) {
        Floats results[TILE][VECTORS];
        memcpy(results, outputs, sizeof results);
        ROLLED for (int block = 0; block < columns / BLOCK; block++) {
            ahead.fetch<BLOCK_BYTES * PANEL / 2>();
            add_block<TILE, VECTORS>(weights, block, inputs, block, results, NoShares());
        }
        memcpy(outputs, results, sizeof results);
    }

    template <typename Format, int TILE>
    static INLINE void unpack_and_add(
        Rows rows, int first, int columns, const Input * inputs, Floats results[][1], Lookahead & ahead
    ) {
        ROLLED for (int block = 0; block < columns / BLOCK; block++) {
            Shares<BLOCK_BYTES * LANES, BLOCK / 4> shares = {ahead};
            Weights weights;
            const size_t offset = (size_t) (first / BLOCK + block) * BLOCK_BYTES;
            Format::read(rows, offset, weights.words, weights.d[0], weights.min[0]);
            add_block<TILE, 1>(&weights, 0, inputs, block, results, shares);
        }
    }

  private:
    // The block is at `place` in the weights.
    template <int TILE, int HEIGHT, typename Ahead>
    static INLINE void add_block(
        const Weights * weights, int place, const Input * inputs, int block, Floats results[][HEIGHT], Ahead && ahead
    ) {
        Ints sums[TILE][HEIGHT];
        Base::template sum_group<TILE, HEIGHT>(weights, place, inputs, block, sums, ahead);
        UNROLLED for (int token = 0; token < TILE; token++) {
            UNROLLED for (int v = 0; v < HEIGHT; v++) {
                Floats & result = results[token][v];
                const Floats d = weights[v].d[place] * inputs[token].d[block];
                result = fused(d, to_floats(Base::Sums::whole(sums[token][v])), result);
                if constexpr (HAS_MINS) {
                    result = fused(weights[v].min[place], splat<Floats>(inputs[token].sums[block]), result);
                }
            }
        }
    }
};

// Blocks of 256 weights, each d × scale × weight − dmin × min. MINS is how many mins a block has.
template <typename Block, int GROUP_SIZE, int STORED_BIAS, bool WIDE, int MINS>
struct LargeBlocks : Groups<GROUP_SIZE, STORED_BIAS, WIDE> {
    using Base = Groups<GROUP_SIZE, STORED_BIAS, WIDE>;
    static constexpr int BLOCK = BYTE_STEP, BLOCK_BYTES = sizeof(Block);

    struct Weights {
        Words words[BYTE_STEP / 4];
        Ints scales[Base::GROUPS];
        Words min_pairs[std::max(MINS / 2, 1)];
        Floats d, dmin;

        INLINE void set_scale(int group, Ints scale) { scales[group] = Base::Sums::as_scale(scale); }
    };
    struct Input {
        int8_t quants[BYTE_STEP];
        int32_t starts[Base::BIAS ? Base::GROUPS : 1];
        int16_t sums[std::max(MINS, 2)];
        float d;
    };

    static void pack(const float * values, int, Input & input) {
        input.d = round_to_bytes<BLOCK>(values, input.quants);
        std::fill_n(input.sums, MINS, 0);
        for (int group = 0; group < Base::GROUPS; group++) {
            const int8_t * quants = input.quants + group * GROUP_SIZE;
            if constexpr (Base::BIAS != 0) input.starts[group] = Base::start_of(quants);
            if constexpr (MINS != 0) input.sums[group * MINS / Base::GROUPS] += Base::sum_of(quants);
        }
    }

    template <typename Format>
    static INLINE void unpack(Rows rows, int first, int, Weights & weights, Lookahead & ahead) {
        const size_t offset = (size_t) first / BLOCK * BLOCK_BYTES;
        Format::read_scales(rows, offset, weights);
        ROLLED for (int half = 0; half < 2; half++) {
            ahead.fetch<BLOCK_BYTES * LANES / 4>();
            Format::read_half(rows, offset, half, weights.words + 32 * half, [](int) {});
        }
    }

    template <int TILE>
    static NOT_INLINE void add(
        const Weights * weights, const Input * inputs, int, Floats * outputs, Lookahead & ahead
    ) {
        Ints totals[TILE][VECTORS] = {};
        ROLLED for (int group = 0; group < Base::GROUPS; group++) {
            ahead.fetch<BLOCK_BYTES * PANEL / 2 / Base::GROUPS>();
            add_group<TILE, VECTORS>(weights, inputs, group, totals, NoShares());
        }
        UNROLLED for (int token = 0; token < TILE; token++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                add_total(weights[v], inputs[token], totals[token][v], outputs[token * VECTORS + v]);
            }
        }
    }

    template <typename Format, int TILE>
    static INLINE void unpack_and_add(
        Rows rows, int first, int, const Input * inputs, Floats results[][1], Lookahead & ahead
    ) {
        const size_t offset = (size_t) first / BLOCK * BLOCK_BYTES;
        Weights weights;
        Ints totals[TILE][1] = {};
        constexpr int BETWEEN = 8;  // A share goes with each word, and so many with each piece of other work.
        Shares<BLOCK_BYTES * LANES, BLOCK / 4 + 3 * BETWEEN> shares = {ahead};
        shares.fetch(BETWEEN);
        Format::read_scales(rows, offset, weights);
        shares.fetch(BETWEEN);
        UNROLLED for (int half = 0; half < 2; half++) {
            Format::read_half(rows, offset, half, weights.words + 32 * half, [&](int part) INLINED {
                const int start = 128 * half + 32 * part;
                UNROLLED for (int column = start; column < start + 32; column += GROUP_SIZE) {
                    add_group<TILE, 1>(&weights, inputs, column / GROUP_SIZE, totals, shares);
                }
            });
        }
        shares.fetch(BETWEEN);
        UNROLLED for (int token = 0; token < TILE; token++) {
            add_total(weights, inputs[token], totals[token][0], results[token][0]);
        }
    }

    static INLINE void add_total(const Weights & weights, const Input & input, Ints total, Floats & output) {
        Floats block = weights.d * to_floats(total);
        if constexpr (MINS != 0) block = fused(-weights.dmin, sum_mins(weights, input), block);
        output = fused(block, splat<Floats>(input.d), output);
    }

  private:
    template <int TILE, int HEIGHT, typename Ahead>
    static INLINE void add_group(
        const Weights * weights, const Input * inputs, int group, Ints totals[][HEIGHT], Ahead && ahead
    ) {
        Ints sums[TILE][HEIGHT];
        Base::template sum_group<TILE, HEIGHT>(weights, group, inputs, group, sums, ahead);
        UNROLLED for (int token = 0; token < TILE; token++) {
            UNROLLED for (int v = 0; v < HEIGHT; v++) {
                totals[token][v] += Base::Sums::scaled(sums[token][v], weights[v].scales[group]);
            }
        }
    }

    static INLINE Floats sum_mins(const Weights & weights, const Input & input) {
        Ints sum = {};
        UNROLLED for (int pair = 0; pair < MINS / 2; pair++) {
            sum = add_pairs(sum, weights.min_pairs[pair], splat<Words>(load<uint32_t>(input.sums + 2 * pair)));
        }
        return to_floats(sum);
    }
};

// A format of formats.h, as products.h wants it.
template <typename Format> struct Quantised : Format {
    using Work = Panel<typename Format::Input, BYTE_STEP>;

    static void multiply(Work panel) {
        if (panel.tokens > FEW_BYTE_TOKENS) return multiply_many(panel);
        for_each_tile<FEW_BYTE_TOKENS>(0, panel.tokens, [&](auto tile, int) { multiply_few<tile>(panel); });
    }

  private:
    static NOT_INLINE void multiply_many(Work panel) {
        typename Format::Weights weights[VECTORS];
        for (int step = 0; step < panel.steps(); step++) {
            const int columns = panel.columns_in(step);
            ROLLED for (int v = 0; v < VECTORS; v++) {
                const Rows rows = panel.rows + v * LANES;
                Format::template unpack<Format>(rows, step * BYTE_STEP, columns, weights[v], panel.ahead);
            }
            for_each_tile<BYTE_TOKENS>(0, panel.tokens, [&](auto tile, int token) {
                Floats * outputs = panel.outputs + token * VECTORS;
                Format::template add<tile>(weights, panel.inputs_of(step, token), columns, outputs, panel.ahead);
            });
        }
    }

    // A few tokens wait for memory, and would not repay the storing of unpacked weights.
    template <int TILE> static NOT_INLINE void multiply_few(Work panel) {
        ROLLED for (int v = 0; v < VECTORS; v++) {
            const Rows rows = panel.rows + v * LANES;
            Lookahead ahead = panel.ahead_of(v, panel.width / Format::BLOCK * Format::BLOCK_BYTES);
            Floats results[TILE][1] = {};
            for (int step = 0; step < panel.steps(); step++) {
                const auto * inputs = panel.inputs_of(step, 0);
                Format::template unpack_and_add<Format, TILE>(
                    rows, step * BYTE_STEP, panel.columns_in(step), inputs, results, ahead
                );
            }
            UNROLLED for (int token = 0; token < TILE; token++) panel.outputs[token * VECTORS + v] = results[token][0];
        }
    }
};

}  // namespace trimtab
