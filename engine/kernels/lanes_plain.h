// The operations of lanes.h in plain scalar code: their definition, and the baseline for any processor.

#pragma once

namespace trimtab {

constexpr int LANES = 1;
constexpr int FLOAT_TOKENS = 4, BYTE_TOKENS = 2;  // How many tokens' sums fit in the registers,
constexpr int FEW_BYTE_TOKENS = 1;                // and how many beside weights that are being unpacked.
using Floats = float;
using Ints = int32_t;
using Words = uint32_t;

// These two only steer the compiler.
INLINE Floats in_register(Floats value) { return value; }
INLINE void fetch_here(const char * address) { __builtin_prefetch(address); }

// a × b + c, rounded once. fmaf is very slow without the instruction. In a double the product is exact, and rounding
// the sum twice matters only if it lands half way between two floats.
INLINE Floats fused(Floats a, Floats b, Floats c) {
    const double product = (double) a * b, sum = product + c;
    const bool may_be_half_way = (as<uint64_t>(sum) & 0x0FFFFFFF) == 0 && product != 0;
    return may_be_half_way ? fmaf(a, b, c) : (float) sum;
}

INLINE Floats to_floats(Ints value) { return (float) value; }

// LANES numbers of 16 bits that follow each other, in a word each.
INLINE Words extend(const void * halves) { return load<uint16_t>(halves); }

// LANES float16 numbers that follow each other.
INLINE Floats widen(const void * halves) {
    const uint32_t half = load<uint16_t>(halves), magnitude = (half & 0x7FFF) << 13;
    const bool is_finite = (half & 0x7C00) != 0x7C00;
    const uint32_t bits = is_finite ? as<uint32_t>(as<float>(magnitude) * 0x1p112f) : magnitude | 0x7F800000;
    return as<float>(bits | (half & 0x8000) << 16);
}

// The two float16 numbers in each word.
INLINE void widen_both(Words words, Floats & low, Floats & high) {
    low = widen(&words);
    high = widen((const char *) &words + 2);
}

// Lane r of words[i] becomes the i-th word from `offset` in row r. COUNT is 4 or 8.
template <int COUNT> INLINE void transpose(const char * const * rows, size_t offset, Words * words) {
    memcpy(words, rows[0] + offset, 4 * COUNT);
}

// Each byte, which is under 16, becomes that entry of the table.
INLINE Words look_up(const int8_t * table, Words indices) {
    Words entries = 0;
    for (int shift = 0; shift < 32; shift += 8) entries |= (Words) (uint8_t) table[indices >> shift & 15] << shift;
    return entries;
}

// Adds the two products of signed 16-bit numbers in each pair of words.
INLINE Ints add_pairs(Ints sums, Words a, Words b) {
    return sums + (int16_t) a * (int16_t) b + (int16_t) (a >> 16) * (int16_t) (b >> 16);
}

// Exact sums of products of bytes. Inputs are signed. Weights are signed if WIDE, and otherwise from 0 to 63.
template <bool WIDE> struct ByteSums {
    static constexpr int BIAS = 0;            // What must be added to each weight beforehand.
    static constexpr bool IN_HALVES = false;  // Whether a sum is two of 16 bits, each of two bytes from every word.

    static INLINE Ints add(Ints sums, Words weights, Words inputs) {
        for (int shift = 0; shift < 32; shift += 8) sums += (int8_t) (weights >> shift) * (int8_t) (inputs >> shift);
        return sums;
    }
    static INLINE Ints whole(Ints sums) { return sums; }
    static INLINE Ints as_scale(Ints scale) { return scale; }
    static INLINE Ints scaled(Ints sums, Ints scale) { return sums * scale; }
};

}  // namespace trimtab
