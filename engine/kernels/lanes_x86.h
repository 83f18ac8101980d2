// The operations of lanes_plain.h with AVX2, and with AVX-512 where that has VNNI.

#pragma once

#include <immintrin.h>

namespace trimtab {

#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define TRIMTAB_AVX512
#define X86(name) _mm512_##name
constexpr int LANES = 16;
constexpr int FLOAT_TOKENS = 12, BYTE_TOKENS = 6, FEW_BYTE_TOKENS = 4;
using Register = __m512i;
#else
#define X86(name) _mm256_##name
constexpr int LANES = 8;
constexpr int FLOAT_TOKENS = 6, BYTE_TOKENS = 4, FEW_BYTE_TOKENS = 2;
using Register = __m256i;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

// GCC would gather built-in prefetches at the start of a long block.
INLINE void fetch_here(const char * address) { asm volatile("prefetcht0 %0" : : "m"(*address)); }

INLINE Floats fused(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// Four words by four, within each 128 bits.
INLINE void transpose_fours(const Register * rows, Register * words) {
    const Register low[] = {X86(unpacklo_epi32)(rows[0], rows[1]), X86(unpacklo_epi32)(rows[2], rows[3])};
    const Register high[] = {X86(unpackhi_epi32)(rows[0], rows[1]), X86(unpackhi_epi32)(rows[2], rows[3])};
    words[0] = X86(unpacklo_epi64)(low[0], low[1]);
    words[1] = X86(unpackhi_epi64)(low[0], low[1]);
    words[2] = X86(unpacklo_epi64)(high[0], high[1]);
    words[3] = X86(unpackhi_epi64)(high[0], high[1]);
}

INLINE __m256i joined(const char * low, const char * high) {
    return _mm256_loadu2_m128i((const __m128i *) high, (const __m128i *) low);
}

#if defined(TRIMTAB_AVX512)

INLINE Register joined(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }
INLINE Register repeated(__m128i bytes) { return _mm512_broadcast_i32x4(bytes); }
INLINE Words in_each_strip(const void * bytes) { return (Words) _mm512_broadcast_i64x4(load<__m256i>(bytes)); }
INLINE Words extend(const void * halves) { return (Words) _mm512_cvtepu16_epi32(load<__m256i>(halves)); }
INLINE Floats widen(const void * halves) { return _mm512_cvtph_ps(load<__m256i>(halves)); }

INLINE void widen_both(Words words, Floats & low, Floats & high) {
    low = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Register) words));
    high = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Register) (words >> 16)));
}

template <int COUNT> INLINE void transpose(const char * const * rows, size_t offset, Words * words) {
    const auto at = [&](int row) { return rows[row] + offset; };
    Register gathered[COUNT], parts[COUNT];
    if constexpr (COUNT == 4) {
        UNROLLED for (int row = 0; row < 4; row++) {
            gathered[row] = joined(joined(at(row), at(row + 4)), joined(at(row + 8), at(row + 12)));
        }
        transpose_fours(gathered, parts);
        UNROLLED for (int word = 0; word < 4; word++) words[word] = (Words) parts[word];
    } else {
        const auto eight_words = [&](int row) { return _mm256_loadu_si256((const __m256i *) at(row)); };
        UNROLLED for (int row = 0; row < 4; row++) {
            gathered[row] = joined(eight_words(row), eight_words(row + 4));
            gathered[row + 4] = joined(eight_words(row + 8), eight_words(row + 12));
        }
        transpose_fours(gathered, parts);
        transpose_fours(gathered + 4, parts + 4);
        UNROLLED for (int word = 0; word < 4; word++) {
            words[word] = (Words) _mm512_shuffle_i32x4(parts[word], parts[word + 4], 0x88);
            words[word + 4] = (Words) _mm512_shuffle_i32x4(parts[word], parts[word + 4], 0xDD);
        }
    }
}

#else

INLINE Register repeated(__m128i bytes) { return _mm256_broadcastsi128_si256(bytes); }
INLINE Words in_each_strip(const void * bytes) { return load<Words>(bytes); }
INLINE Words extend(const void * halves) { return (Words) _mm256_cvtepu16_epi32(load<__m128i>(halves)); }
INLINE Floats widen(const void * halves) { return _mm256_cvtph_ps(load<__m128i>(halves)); }

INLINE void widen_both(Words words, Floats & low, Floats & high) {
    const Register lows_first = repeated(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const Register parted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((Register) words, lows_first), 0xD8);
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(parted));
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(parted, 1));
}

template <int COUNT> INLINE void transpose(const char * const * rows, size_t offset, Words * words) {
    UNROLLED for (int first = 0; first < COUNT; first += 4) {
        const size_t at = offset + 4 * first;
        Register gathered[4], parts[4];
        UNROLLED for (int row = 0; row < 4; row++) gathered[row] = joined(rows[row] + at, rows[row + 4] + at);
        transpose_fours(gathered, parts);
        UNROLLED for (int word = 0; word < 4; word++) words[first + word] = (Words) parts[word];
    }
}

#endif

INLINE Words look_up(const int8_t * table, Words indices) {
    return (Words) X86(shuffle_epi8)(repeated(_mm_loadu_si128((const __m128i *) table)), (Register) indices);
}

INLINE Ints add_pairs(Ints sums, Words a, Words b) { return sums + (Ints) X86(madd_epi16)((Register) a, (Register) b); }

// For strips.h. A strip is eight lanes, with 32 bytes of one row, or with 16 of them twice.
#define TRIMTAB_STRIPS
constexpr int STRIPS = LANES / 8;

template <typename Read> INLINE Words from_each_row(const char * const * rows, Read read) {
#if defined(TRIMTAB_AVX512)
    return (Words) joined(read(rows[0]), read(rows[1]));
#else
    return (Words) read(rows[0]);
#endif
}

INLINE Words strips_of(const char * const * rows, size_t offset) {
    return from_each_row(rows, [&](const char * row) { return load<__m256i>(row + offset); });
}

INLINE Words heads_of(const char * const * rows, size_t offset) {
    const auto twice = [&](const char * row) { return _mm256_broadcastsi128_si256(load<__m128i>(row + offset)); };
    return from_each_row(rows, twice);
}

// Bytes of the same four lanes, by their indices. An index of 0x80 gives zero.
INLINE Words shuffled(Words bytes, Words indices) {
    return (Words) X86(shuffle_epi8)((Register) bytes, (Register) indices);
}

// Of each 16 bits, with its sign.
INLINE Words high_bytes(Words halves) { return (Words) X86(srai_epi16)((Register) halves, 8); }

// In each 16 bits, the sum of two products of an unsigned byte and a signed one.
INLINE Words pair_products(Words weights, Words inputs) {
    return (Words) X86(maddubs_epi16)((Register) weights, (Register) inputs);
}

// Or the compiler loads a value again for each use, and reorders a chain of integer sums into a tree that does not fit.
template <typename Vector> INLINE Vector in_register(Vector value) {
    asm("" : "+v"(value));
    return value;
}

// x86 multiplies an unsigned byte by a signed one.
#if defined(TRIMTAB_AVX512) || defined(__AVXVNNI__)

template <bool WIDE> struct ByteSums {
    static constexpr int BIAS = WIDE ? 128 : 0;
    static constexpr bool IN_HALVES = false;

    static INLINE Ints add(Ints sums, Words weights, Words inputs) {
#if defined(TRIMTAB_AVX512)
        return in_register((Ints) _mm512_dpbusd_epi32((Register) sums, (Register) weights, (Register) inputs));
#else
        return in_register((Ints) _mm256_dpbusd_avx_epi32((Register) sums, (Register) weights, (Register) inputs));
#endif
    }
    static INLINE Ints whole(Ints sums) { return sums; }
    static INLINE Ints as_scale(Ints scale) { return scale; }
    static INLINE Ints scaled(Ints sums, Ints scale) { return sums * scale; }
};

#else

template <bool WIDE> struct ByteSums {
    static constexpr int BIAS = 0;
    static constexpr bool IN_HALVES = !WIDE;

    static INLINE Ints add(Ints sums, Words weights, Words inputs) {
        const Register w = (Register) weights, x = (Register) inputs;
        if constexpr (IN_HALVES) {
            return in_register((Ints) _mm256_add_epi16((Register) sums, _mm256_maddubs_epi16(w, x)));
        }
        const Register halves = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
        return in_register(add_pairs(sums, (Words) halves, splat<Words>(0x00010001u)));
    }
    static INLINE Ints whole(Ints sums) { return IN_HALVES ? scaled(sums, splat<Ints>(0x00010001)) : sums; }
    static INLINE Ints as_scale(Ints scale) {
        const Register low_twice = repeated(_mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13));
        return IN_HALVES ? (Ints) _mm256_shuffle_epi8((Register) scale, low_twice) : scale;
    }
    static INLINE Ints scaled(Ints sums, Ints scale) {
        return IN_HALVES ? add_pairs(Ints{}, (Words) sums, (Words) scale) : sums * scale;
    }
};

#endif

}  // namespace trimtab
