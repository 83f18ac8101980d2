// Products of float weights. Inputs stay float32. In each step of 256 columns, column i goes to chain i mod 16:
//
//     chain = fused(weight, input, chain)
//
// The chains are then added to the output in turn. That order suits both ways of filling the lanes: with a row's own
// columns for a few tokens, and with a row each for many, which share the cost of transposing.

#pragma once

#include "lanes.h"

namespace trimtab {

// `read` takes LANES weights of one row. `split` takes a word from each of LANES rows, and gives its columns.
struct F32 {
    static constexpr int BYTES = 4;
    static INLINE Floats read(const void * weights) { return load<Floats>(weights); }
    static INLINE void split(Words words, Floats * columns) { columns[0] = as<Floats>(words); }
};

struct F16 {
    static constexpr int BYTES = 2;
    static INLINE Floats read(const void * weights) { return widen(weights); }
    static INLINE void split(Words words, Floats * columns) { widen_both(words, columns[0], columns[1]); }
};

struct BF16 {
    static constexpr int BYTES = 2;
    static INLINE Floats read(const void * weights) { return as<Floats>(extend(weights) << 16); }
    static INLINE void split(Words words, Floats * columns) {
        columns[0] = as<Floats>(words << 16);
        columns[1] = as<Floats>(words & 0xFFFF0000);
    }
};

// Zeros follow the first `count` weights, since a row may end with the file.
template <typename Type> INLINE Floats read_some(const char * weights, int count) {
    if (count >= LANES) return Type::read(weights);
    char padded[LANES * Type::BYTES] = {};
    memcpy(padded, weights, count * Type::BYTES);
    return Type::read(padded);
}

using Column = Floats[VECTORS];  // Of a panel.

template <typename Type, typename Ahead>
void read_columns(Rows rows, int first, int count, Column * columns, Ahead & ahead) {
    constexpr int IN_WORD = 4 / Type::BYTES, AT_ONCE = 8 * IN_WORD;
    Floats parts[IN_WORD];
    for (int v = 0; v < VECTORS; v++, rows += LANES) {
        int column = 0;
        for (; column + AT_ONCE <= count; column += AT_ONCE) {
            ahead.template fetch<32 * LANES>();
            Words words[8];
            transpose<8>(rows, (size_t) (first + column) * Type::BYTES, words);
            UNROLLED for (int word = 0; word < 8; word++) {
                Type::split(words[word], parts);
                UNROLLED for (int part = 0; part < IN_WORD; part++) {
                    columns[column + word * IN_WORD + part][v] = parts[part];
                }
            }
        }
        for (; column < count; column++) {
            char gathered[LANES][Type::BYTES];
            for (int row = 0; row < LANES; row++) {
                memcpy(gathered[row], rows[row] + (first + column) * Type::BYTES, Type::BYTES);
            }
            columns[column][v] = Type::read(gathered);
        }
    }
}

// Adds every APART-th column from `first` on. A token's inputs are STEP from the next one's.
template <int TILE, int STEP, int APART>
INLINE void add_columns(const Column * columns, int first, int count, const float * inputs, Column * sums) {
    _Pragma("GCC unroll 2") for (int column = first; column < count; column += APART) {
        UNROLLED for (int token = 0; token < TILE; token++) {
            const Floats input = splat<Floats>(inputs[token * STEP + column]);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[token][v] = fused(columns[column][v], input, sums[token][v]);
            }
        }
    }
}

// A type above, as products.h wants it.
template <typename Type> struct Unquantised {
    static constexpr int STEP = 256, CHAINS = 16, FEW_TOKENS = 16;
    static constexpr int BLOCK = 1, BLOCK_BYTES = Type::BYTES;
    struct alignas(CACHE_LINE) Input {
        float values[STEP];
    };

    static void pack(const float * values, int columns, Input & input) {
        std::fill(std::copy_n(values, columns, input.values), input.values + STEP, 0.0f);
    }

    static void multiply(Panel<Input, STEP> panel) {
        if (panel.tokens <= FEW_TOKENS) {
            for (int v = 0; v < VECTORS; v++) {
                for_each_tile<4>(0, panel.tokens, [&](auto tile, int token) { along_rows<tile>(panel, v, token); });
            }
            return;
        }
        Column unpacked[STEP];
        for (int step = 0; step < panel.steps(); step++) {
            const int columns = panel.columns_in(step);
            read_columns<Type>(panel.rows, step * STEP, columns, unpacked, panel.ahead);
            for_each_tile<FLOAT_TOKENS>(0, panel.tokens, [&](auto tile, int token) {
                across_rows<tile>(unpacked, columns, panel.inputs_of(step, token), panel.outputs + token * VECTORS);
            });
        }
    }

  private:
    using Chains = float[LANES][CHAINS];  // Of one step and token, for each of LANES rows.

    template <int TILE>
    static void across_rows(const Column * unpacked, int columns, const Input * inputs, Floats * outputs) {
        ROLLED for (int chain = 0; chain < CHAINS; chain++) {
            // The next tile's first chain will touch all its inputs.
            UNROLLED for (int token = 0; token < TILE; token++) {
                __builtin_prefetch(inputs[TILE + token].values + chain * CHAINS);
            }
            Column sums[TILE] = {};
            add_columns<TILE, STEP, CHAINS>(unpacked, chain, columns, (const float *) inputs, sums);
            UNROLLED for (int token = 0; token < TILE; token++) {
                UNROLLED for (int v = 0; v < VECTORS; v++) outputs[token * VECTORS + v] += sums[token][v];
            }
        }
    }

    // A lone token waits only for memory, which is quickest when it is read in order: a row at a time, for many steps.
    template <int TILE> static NOT_INLINE void along_rows(Panel<Input, STEP> panel, int v, int first_token) {
        constexpr int STEPS = TILE == 1 ? 32 : 1;
        constexpr int TOGETHER = std::min(LANES, TILE == 1 ? 1 : 2 * TILE <= FLOAT_TOKENS ? 4 : 2);  // Rows.
        Chains chains[STEPS][TILE];
        panel.ahead = panel.ahead_of(v, panel.width * Type::BYTES);
        for (int first = 0; first < panel.steps(); first += STEPS) {
            const int steps = std::min(STEPS, panel.steps() - first);
            for (int row = 0; row < LANES; row += TOGETHER) {
                for (int step = first; step < first + steps; step++) {
                    ROLLED for (int chain = 0; chain < CHAINS; chain += LANES) {
                        Floats sums[TILE][TOGETHER] = {};
                        sum_chains<TILE, TOGETHER>(panel, v * LANES + row, step, first_token, chain, sums);
                        keep<TILE, TOGETHER>(sums, row, chain, chains[step - first]);
                    }
                }
            }
            for (int step = 0; step < steps; step++) {
                for (int token = 0; token < TILE; token++) {
                    add_chains(chains[step][token], panel.outputs[(first_token + token) * VECTORS + v]);
                }
            }
        }
    }

    // LANES of a step's chains, from `chain` on.
    template <int TILE, int TOGETHER>
    static INLINE void sum_chains(
        Panel<Input, STEP> & panel, int row, int step, int first_token, int chain, Floats sums[][TOGETHER]
    ) {
        const char * rows[TOGETHER];
        UNROLLED for (int r = 0; r < TOGETHER; r++) rows[r] = panel.rows[row + r] + (step * STEP + chain) * Type::BYTES;
        const float * inputs = panel.inputs_of(step, first_token)->values + chain;
        const auto add = [&](size_t column, int count) INLINED {
            Floats weights[TOGETHER];
            UNROLLED for (int r = 0; r < TOGETHER; r++) {
                weights[r] = read_some<Type>(rows[r] + column * Type::BYTES, count);
            }
            UNROLLED for (int token = 0; token < TILE; token++) {
                const Floats input = in_register(load<Floats>(inputs + token * STEP + column));
                UNROLLED for (int r = 0; r < TOGETHER; r++) sums[token][r] = fused(weights[r], input, sums[token][r]);
            }
        };
        constexpr int BYTES_ADDED = TOGETHER * LANES * Type::BYTES;
        if (const int columns = panel.columns_in(step) - chain; columns < STEP - chain) {
            ROLLED for (int column = 0; column < columns; column += CHAINS) {
                panel.ahead.template fetch<BYTES_ADDED>();
                add(column, columns - column);
            }
            return;
        }
        Shares<STEP / CHAINS * BYTES_ADDED, STEP / CHAINS> shares = {panel.ahead};
        UNROLLED for (int column = 0; column < STEP; column += CHAINS) {
            shares.fetch();
            add(column, LANES);
        }
    }

    template <int TILE, int TOGETHER>
    static INLINE void keep(const Floats sums[][TOGETHER], int row, int chain, Chains * chains) {
        UNROLLED for (int token = 0; token < TILE; token++) {
            UNROLLED for (int r = 0; r < TOGETHER; r++) store(&chains[token][row + r][chain], sums[token][r]);
        }
    }

    static INLINE void add_chains(const Chains & chains, Floats & output) {
        const char * rows[LANES];
        UNROLLED for (int row = 0; row < LANES; row++) rows[row] = (const char *) chains[row];
        UNROLLED for (int first = 0; first < CHAINS; first += 8) {
            Words words[8];
            transpose<8>(rows, first * sizeof(float), words);
            UNROLLED for (const Words chain : words) output += as<Floats>(chain);
        }
    }
};

}  // namespace trimtab
