// Products of float weights. Inputs stay float32, and the columns are added one after another:
//
//     output = fused(weight, input, output)

#pragma once

#include "lanes.h"

namespace trimtab {

// Each type splits a word from each of LANES rows into that many columns.
struct F32 {
    static constexpr int BYTES = 4;
    static INLINE void split(Words words, Floats * columns) { columns[0] = as<Floats>(words); }
};

struct F16 {
    static constexpr int BYTES = 2;
    static INLINE void split(Words words, Floats * columns) { widen_both(words, columns[0], columns[1]); }
};

struct BF16 {
    static constexpr int BYTES = 2;
    static INLINE void split(Words words, Floats * columns) {
        columns[0] = as<Floats>(words << 16);
        columns[1] = as<Floats>(words & 0xFFFF0000);
    }
};

using Column = Floats[VECTORS];  // Of a panel.

// Calls use(column, v, weights) for `count` columns of a panel from `first` on, each vector's in their order.
template <typename Type, typename Use>
INLINE void for_each_column(Rows rows, int first, int count, Lookahead & ahead, Use use) {
    constexpr int IN_WORD = 4 / Type::BYTES, AT_ONCE = 8 * IN_WORD;
    Floats columns[IN_WORD];
    int column = 0;
    for (; column + AT_ONCE <= count; column += AT_ONCE) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            ahead.fetch<32 * LANES>();
            Words words[8];
            transpose<8>(rows + v * LANES, (size_t) (first + column) * Type::BYTES, words);
            UNROLLED for (int word = 0; word < 8; word++) {
                Type::split(words[word], columns);
                UNROLLED for (int part = 0; part < IN_WORD; part++) use(column + word * IN_WORD + part, v, columns[part]);
            }
        }
    }
    for (; column < count; column++) {
        uint32_t words[PANEL] = {};
        for (int row = 0; row < PANEL; row++) {
            memcpy(words + row, rows[row] + (size_t) (first + column) * Type::BYTES, Type::BYTES);
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Type::split(load<Words>(words + v * LANES), columns);
            use(column, v, columns[0]);
        }
    }
}

template <typename Type> void read_columns(Rows rows, int first, int count, Column * columns, Lookahead & ahead) {
    for_each_column<Type>(rows, first, count, ahead, [&](int column, int v, Floats some) { columns[column][v] = some; });
}

// A token's inputs are STEP apart from the next one's, and its outputs `stride` vectors.
template <int TILE, int STEP>
void add_tile(const Column * columns, int count, const float * inputs, Floats * outputs, int stride, bool from_zero) {
    Floats sums[TILE][VECTORS];
    UNROLLED for (int token = 0; token < TILE; token++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[token][v] = from_zero ? Floats{} : outputs[token * stride + v];
    }
    _Pragma("GCC unroll 2") for (int column = 0; column < count; column++) {
        UNROLLED for (int token = 0; token < TILE; token++) {
            const Floats input = splat<Floats>(inputs[token * STEP + column]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[token][v] = fused(columns[column][v], input, sums[token][v]);
        }
    }
    UNROLLED for (int token = 0; token < TILE; token++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) outputs[token * stride + v] = sums[token][v];
    }
}

template <int STEP>
void add_columns(
    const Column * columns, int count, const float * inputs, int tokens, Floats * outputs, int stride, bool from_zero
) {
    for_each_tile<FLOAT_TOKENS>(0, tokens, [&](auto tile, int token) {
        add_tile<tile, STEP>(columns, count, inputs + token * STEP, outputs + token * stride, stride, from_zero);
    });
}

// A type above, as products.h wants it.
template <typename Type> struct Unquantised {
    static constexpr int STEP = 128, BLOCK = 1, BLOCK_BYTES = Type::BYTES;
    struct Input {
        float values[STEP];
    };

    static void pack(const float * values, int columns, Input & input) { std::copy_n(values, columns, input.values); }

    static void multiply(
        Rows rows, int first, int columns, const Input * inputs, int tokens, Floats * outputs, Lookahead & ahead
    ) {
        if (tokens == 1) {  // Each of its additions waits for the last, and the unpacking fills that time.
            Floats sums[VECTORS];
            std::copy_n(outputs, VECTORS, sums);
            for_each_column<Type>(rows, first, columns, ahead, [&](int column, int v, Floats weights) {
                sums[v] = fused(weights, splat<Floats>(inputs->values[column]), sums[v]);
            });
            std::copy_n(sums, VECTORS, outputs);
            return;
        }
        Column unpacked[STEP];
        read_columns<Type>(rows, first, columns, unpacked, ahead);
        add_columns<STEP>(unpacked, columns, (const float *) inputs, tokens, outputs, VECTORS, false);
    }
};

}  // namespace trimtab
