// The operations of lanes_plain.h with NEON.

#pragma once

#include <arm_neon.h>

namespace trimtab {

constexpr int LANES = 4;
constexpr int FLOAT_TOKENS = 8, BYTE_TOKENS = 6, FEW_BYTE_TOKENS = 1;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

INLINE Floats in_register(Floats value) { return value; }
INLINE void fetch_here(const char * address) { __builtin_prefetch(address); }

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return (Floats) vfmaq_f32((float32x4_t) c, (float32x4_t) a, (float32x4_t) b);
}

INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Words extend(const void * halves) { return (Words) vmovl_u16(load<uint16x4_t>(halves)); }
INLINE Floats widen(const void * halves) { return (Floats) vcvt_f32_f16(load<float16x4_t>(halves)); }

INLINE void widen_both(Words words, Floats & low, Floats & high) {
    low = (Floats) vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t) words)));
    high = (Floats) vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32((uint32x4_t) words, 16)));
}

template <int COUNT> INLINE void transpose(const char * const * rows, size_t offset, Words * words) {
    UNROLLED for (int first = 0; first < COUNT; first += 4) {
        const auto four_words = [&](int row) { return load<uint32x4_t>(rows[row] + offset + 4 * first); };
        const uint32x4x2_t even = vzipq_u32(four_words(0), four_words(2));
        const uint32x4x2_t odd = vzipq_u32(four_words(1), four_words(3));
        UNROLLED for (int half = 0; half < 2; half++) {
            words[first + 2 * half] = (Words) vzip1q_u32(even.val[half], odd.val[half]);
            words[first + 2 * half + 1] = (Words) vzip2q_u32(even.val[half], odd.val[half]);
        }
    }
}

INLINE Words look_up(const int8_t * table, Words indices) {
    return (Words) vqtbl1q_s8(vld1q_s8(table), (uint8x16_t) indices);
}

INLINE Ints add_pairs(Ints sums, Words a, Words b) {
    const int16x8_t x = (int16x8_t) a, y = (int16x8_t) b;
    return sums + (Ints) vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

template <bool WIDE> struct ByteSums {
    static constexpr int BIAS = 0;
    static constexpr bool IN_HALVES = false;

    static INLINE Ints add(Ints sums, Words weights, Words inputs) {
        const int8x16_t w = (int8x16_t) weights, x = (int8x16_t) inputs;
#if defined(__ARM_FEATURE_DOTPROD)
        return (Ints) vdotq_s32((int32x4_t) sums, w, x);
#else
        const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
        return (Ints) vpadalq_s16((int32x4_t) sums, pairs);
#endif
    }
    static INLINE Ints whole(Ints sums) { return sums; }
    static INLINE Ints as_scale(Ints scale) { return scale; }
    static INLINE Ints scaled(Ints sums, Ints scale) { return sums * scale; }
};

}  // namespace trimtab
