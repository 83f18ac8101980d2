// How each of ggml's quantised types holds its weights. A format unpacks one block from each of LANES rows.
// A large block comes in halves of four parts, and `ready` is told of each part as soon as it is unpacked.
//
// Without VNNI, x86 sums a group in two halves of 16 bits. So |weight| × 127 × group / 2 must stay under 2^15, which
// decides each format's group and bias.

#pragma once

#include <cstddef>

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"
#include "quantised.h"

namespace trimtab {

// `bits` bits from each byte, starting at bit `first`.
INLINE Words fields(Words words, int first, int bits) { return words >> first & ((1u << bits) - 1) * 0x01010101u; }
// Those fields, moved to start at bit `place`.
INLINE Words fields_at(int place, Words words, int first, int bits) {
    const Words moved = first < place ? words << (place - first) : words >> (first - place);
    return moved & (((1u << bits) - 1) << place) * 0x01010101u;
}
INLINE Words byte_of(Words words, int index) { return words >> 8 * index & 0xFF; }
INLINE Ints signed_byte_of(Words words, int index) { return as<Ints>(words << 8 * (3 - index)) >> 24; }
INLINE Words pair_of(Words words, int index) { return byte_of(words, 2 * index) | byte_of(words, 2 * index + 1) << 16; }

INLINE Floats low_half(Words words) {
    Floats low, high;
    widen_both(words, low, high);
    return low;
}

INLINE Words word_at(Rows rows, size_t offset) {
    Words words[4];
    transpose<4>(rows, offset, words);
    return words[0];
}

// For a block's end, which may be that of the file.
INLINE Words word_before(Rows rows, size_t end) {
    Words words[4];
    transpose<4>(rows, end - 16, words);
    return words[3];
}

// 2 × COUNT words of weights: the low nibbles of COUNT words, and then their high ones.
template <int COUNT> INLINE void read_nibbles(Rows rows, size_t offset, Words * weights) {
    Words packed[COUNT];
    transpose<COUNT>(rows, offset, packed);
    UNROLLED for (int word = 0; word < COUNT; word++) {
        weights[word] = fields(packed[word], 0, 4);
        weights[word + COUNT] = fields(packed[word], 4, 4);
    }
}

// Bit i of `bits` belongs to weight i. The multiplication copies four bits to the start of four bytes.
INLINE void add_fifth_bits(Words bits, Words * weights) {
    UNROLLED for (int word = 0; word < 8; word++) {
        weights[word] |= fields((bits >> 4 * word & 15) * 0x00204081, 0, 1) << 4;
    }
}

struct Q8_0 : SmallBlocks<block_q8_0, 0, true, false> {
    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats &) {
        d = low_half(word_at(rows, block));
        Words stored[8];
        transpose<8>(rows, block + offsetof(block_q8_0, qs), stored);
        UNROLLED for (int word = 0; word < 8; word++) weights[word] = from_signed(stored[word]);
    }
};

struct Q4_0 : SmallBlocks<block_q4_0, 8, false, false> {
    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats &) {
        d = low_half(word_at(rows, block));
        read_nibbles<4>(rows, block + offsetof(block_q4_0, qs), weights);
    }
};

struct Q4_1 : SmallBlocks<block_q4_1, 0, false, true> {
    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats & min) {
        widen_both(word_at(rows, block), d, min);
        read_nibbles<4>(rows, block + offsetof(block_q4_1, qs), weights);
    }
};

struct Q5_0 : SmallBlocks<block_q5_0, 16, false, false> {
    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats &) {
        Words head[4];
        transpose<4>(rows, block, head);
        d = low_half(head[0]);
        read_nibbles<4>(rows, block + offsetof(block_q5_0, qs), weights);
        add_fifth_bits(head[0] >> 16 | head[1] << 16, weights);
    }
};

// The file has no bias, so the min makes up for ours.
struct Q5_1 : SmallBlocks<block_q5_1, 16, false, true> {
    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats & min) {
        Words head[4];
        transpose<4>(rows, block, head);
        widen_both(head[0], d, min);
        min += d * 16.0f;
        read_nibbles<4>(rows, block + offsetof(block_q5_1, qs), weights);
        add_fifth_bits(head[1], weights);
    }
};

// 32 weights that are nibbles' entries in a table of signed bytes.
INLINE void read_entries(Rows rows, size_t offset, const int8_t * table, Words * weights) {
    Words indices[8];
    read_nibbles<4>(rows, offset, indices);
    UNROLLED for (int word = 0; word < 8; word++) weights[word] = Q8_0::from_signed(look_up(table, indices[word]));
}

struct IQ4_NL : SmallBlocks<block_iq4_nl, 0, true, false> {
    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats &) {
        d = low_half(word_at(rows, block));
        read_entries(rows, block + offsetof(block_iq4_nl, qs), kvalues_iq4nl, weights);
    }
};

struct MXFP4 : SmallBlocks<block_mxfp4, 12, false, false> {
    static constexpr int8_t BIASED_VALUES[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

    static INLINE void read(Rows rows, size_t block, Words * weights, Floats & d, Floats &) {
        const Words exponent = byte_of(word_at(rows, block), 0);  // d is 2^(exponent − 128), which may be subnormal.
        d = as<Floats>(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
        Words indices[8];
        read_nibbles<4>(rows, block + offsetof(block_mxfp4, qs), indices);
        UNROLLED for (int word = 0; word < 8; word++) weights[word] = look_up(BIASED_VALUES, indices[word]);
    }
};

// The head of a Q4_K or Q5_K block: d, dmin, and eight scales and mins of six bits.
template <typename Format>
INLINE void read_six_bit_scales(Rows rows, size_t block, typename Format::Weights & weights) {
    Words head[4];
    transpose<4>(rows, block, head);
    widen_both(head[0], weights.d, weights.dmin);
    const Words scales[] = {fields(head[1], 0, 6), fields(head[3], 0, 4) | fields(head[1], 6, 2) << 4};
    const Words mins[] = {fields(head[2], 0, 6), fields(head[3], 4, 4) | fields(head[2], 6, 2) << 4};
    UNROLLED for (int group = 0; group < Format::GROUPS; group++) {
        const int index = group * 8 / Format::GROUPS;
        weights.set_scale(group, as<Ints>(byte_of(scales[index / 4], index % 4)));
    }
    UNROLLED for (int pair = 0; pair < 4; pair++) weights.min_pairs[pair] = pair_of(mins[pair / 2], pair % 2);
}

struct Q4_K : LargeBlocks<block_q4_K, 32, 0, false, 8> {
    static INLINE void read_scales(Rows rows, size_t block, Weights & weights) {
        read_six_bit_scales<Q4_K>(rows, block, weights);
    }
    template <typename Ready>
    static INLINE void read_half(Rows rows, size_t block, int half, Words * weights, Ready ready) {
        UNROLLED for (int quarter = 0; quarter < 2; quarter++) {
            read_nibbles<8>(rows, block + offsetof(block_q4_K, qs) + 64 * half + 32 * quarter, weights + 16 * quarter);
            ready(2 * quarter);
            ready(2 * quarter + 1);
        }
    }
};

struct Q5_K : LargeBlocks<block_q5_K, ByteSums<false>::IN_HALVES ? 16 : 32, 0, false, 8> {
    static INLINE void read_scales(Rows rows, size_t block, Weights & weights) {
        read_six_bit_scales<Q5_K>(rows, block, weights);
    }
    template <typename Ready>
    static INLINE void read_half(Rows rows, size_t block, int half, Words * weights, Ready ready) {
        Words high[8], low[16];
        transpose<8>(rows, block + offsetof(block_q5_K, qh), high);
        UNROLLED for (int quarter = 0; quarter < 2; quarter++) {
            read_nibbles<8>(rows, block + offsetof(block_q5_K, qs) + 64 * half + 32 * quarter, low);
            UNROLLED for (int word = 0; word < 16; word++) {
                const Words fifth = fields_at(4, high[word % 8] >> 4 * half, 2 * quarter + word / 8, 1);
                weights[16 * quarter + word] = low[word] | fifth;
            }
            ready(2 * quarter);
            ready(2 * quarter + 1);
        }
    }
};

struct Q6_K : LargeBlocks<block_q6_K, 16, 32, false, 0> {
    static INLINE void read_scales(Rows rows, size_t block, Weights & weights) {
        Words scales[4];
        transpose<4>(rows, block + offsetof(block_q6_K, scales), scales);
        UNROLLED for (int group = 0; group < 16; group++) {
            weights.set_scale(group, signed_byte_of(scales[group / 4], group % 4));
        }
        weights.d = low_half(word_before(rows, block + BLOCK_BYTES) >> 16);
    }
    template <typename Ready>
    static INLINE void read_half(Rows rows, size_t block, int half, Words * weights, Ready ready) {
        Words high[8], low[16];
        transpose<8>(rows, block + offsetof(block_q6_K, qh) + 32 * half, high);
        UNROLLED for (int side = 0; side < 2; side++) {
            read_nibbles<8>(rows, block + offsetof(block_q6_K, ql) + 64 * half + 32 * side, low);
            UNROLLED for (int word = 0; word < 16; word++) {
                const int part = side + word / 8 * 2;
                weights[8 * part + word % 8] = low[word] | fields_at(4, high[word % 8], 2 * part, 2);
            }
            ready(side);
            ready(side + 2);
        }
    }
};

// 128 weights of two bits.
INLINE void read_crumbs(Rows rows, size_t offset, Words * weights) {
    Words packed[8];
    transpose<8>(rows, offset, packed);
    UNROLLED for (int part = 0; part < 4; part++) {
        UNROLLED for (int word = 0; word < 8; word++) weights[8 * part + word] = fields(packed[word], 2 * part, 2);
    }
}

struct Q2_K : LargeBlocks<block_q2_K, 16, 0, false, 16> {
    static INLINE void read_scales(Rows rows, size_t block, Weights & weights) {
        Words both[4];
        transpose<4>(rows, block + offsetof(block_q2_K, scales), both);
        UNROLLED for (int group = 0; group < 16; group++) {
            weights.set_scale(group, as<Ints>(byte_of(fields(both[group / 4], 0, 4), group % 4)));
        }
        UNROLLED for (int pair = 0; pair < 8; pair++) {
            weights.min_pairs[pair] = pair_of(fields(both[pair / 2], 4, 4), pair % 2);
        }
        widen_both(word_before(rows, block + BLOCK_BYTES), weights.d, weights.dmin);
    }
    template <typename Ready>
    static INLINE void read_half(Rows rows, size_t block, int half, Words * weights, Ready ready) {
        read_crumbs(rows, block + offsetof(block_q2_K, qs) + 32 * half, weights);
        UNROLLED for (int part = 0; part < 4; part++) ready(part);
    }
};

struct Q3_K : LargeBlocks<block_q3_K, 16, 4, false, 0> {
    static INLINE void read_scales(Rows rows, size_t block, Weights & weights) {
        Words tail[4];  // Its first word is still weights.
        transpose<4>(rows, block + offsetof(block_q3_K, scales) - 4, tail);
        UNROLLED for (int group = 0; group < 16; group++) {
            const int word = group / 4;
            const Words four = fields(tail[1 + word % 2], word / 2 * 4, 4) | fields(tail[3], 2 * word, 2) << 4;
            weights.set_scale(group, as<Ints>(byte_of(four, group % 4)) - 32);
        }
        weights.d = low_half(word_before(rows, block + BLOCK_BYTES) >> 16);
    }
    template <typename Ready>
    static INLINE void read_half(Rows rows, size_t block, int half, Words * weights, Ready ready) {
        Words high[8];
        transpose<8>(rows, block + offsetof(block_q3_K, hmask), high);
        read_crumbs(rows, block + offsetof(block_q3_K, qs) + 32 * half, weights);
        UNROLLED for (int part = 0; part < 4; part++) {
            UNROLLED for (int word = 0; word < 8; word++) {
                weights[8 * part + word] |= fields_at(2, high[word] >> 4 * half, part, 1);
            }
            ready(part);
        }
    }
};

struct IQ4_XS : LargeBlocks<block_iq4_xs, 32, 0, true, 0> {
    static INLINE void read_scales(Rows rows, size_t block, Weights & weights) {
        Words head[4];
        transpose<4>(rows, block, head);
        weights.d = low_half(head[0]);
        UNROLLED for (int group = 0; group < 8; group++) {
            const Words scale = (head[1] >> 4 * group & 15) | (head[0] >> (16 + 2 * group) & 3) << 4;
            weights.set_scale(group, as<Ints>(scale) - 32);
        }
    }
    template <typename Ready>
    static INLINE void read_half(Rows rows, size_t block, int half, Words * weights, Ready ready) {
        UNROLLED for (int part = 0; part < 4; part++) {
            const size_t offset = block + offsetof(block_iq4_xs, qs) + 64 * half + 16 * part;
            read_entries(rows, offset, kvalues_iq4nl, weights + 8 * part);
            ready(part);
        }
    }
};

}  // namespace trimtab
