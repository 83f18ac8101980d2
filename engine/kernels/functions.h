// The exponential, what is made from it, and sums along a row.

#pragma once

#include "lanes.h"

namespace trimtab {

// e^x = 2^n × e^r, for the whole n that leaves |r| ≤ ln 2 / 2. Taylor's series to r^6 is then within 2 parts in 10^7.
// Under -86 it gives 0, and over 88 it stops growing.
INLINE Floats exponential(Floats x) {
    const auto constant = splat<Floats, float>;
    const Floats no_fraction = constant(0x1.8p23f);  // Adding it rounds, and leaves n in the last bits.
    x = x > 88.0f ? constant(88) : x;
    const Floats rounded = fused(x, constant(1.44269504f), no_fraction), n = rounded - no_fraction;
    const Floats r = fused(n, constant(2.12194440e-4f), fused(n, constant(-0.693359375f), x));  // ln 2, in two parts.
    Floats series = constant(1.0f / 720);
    UNROLLED for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = fused(series, r, constant(term));
    }
    return x < -86.0f ? Floats{} : as<Floats>(as<Words>(series) + (as<Words>(rounded) << 23));
}

INLINE Floats tangent(Floats x) { return 1.0f - 2.0f / (exponential(x + x) + 1.0f); }  // The hyperbolic one.
INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }

// x (1 + tanh u) / 2 = x / (1 + e^(−2u)), where u = √(2/π) (x + 0.044715 x³).
INLINE Floats gelu(Floats x) {
    return x / (1.0f + exponential(x * fused(x * x, splat<Floats>(-0.0713548163f), splat<Floats>(-1.59576912f))));
}

// Term i of a row goes to the partial sum i mod 16, and these are then added in halves: j + (j + 8), j + (j + 4)...
// Zeros in front would only rotate the partial sums, which changes none of those pairs.
struct RowSum {
    static constexpr int PARTS = 16;
    Floats parts[PARTS / LANES] = {};

    INLINE void add(int index, Floats terms) { parts[index % PARTS / LANES] += terms; }

    INLINE float total() const {
        float sums[PARTS];
        memcpy(sums, parts, sizeof sums);
        UNROLLED for (int half = PARTS / 2; half > 0; half /= 2) {
            UNROLLED for (int part = 0; part < half; part++) sums[part] += sums[part + half];
        }
        return sums[0];
    }
};

// One vector of a row. The last may have fewer than LANES numbers.
struct Place {
    int index, count;

    INLINE Floats read(const float * row, float padding = 0) const {
        Floats values = splat<Floats>(padding);
        memcpy(&values, row + index, count * sizeof(float));
        return values;
    }
    INLINE void write(float * row, Floats values) const { memcpy(row + index, &values, count * sizeof(float)); }
};

template <typename Work> INLINE void along(int length, Work work) {
    int index = 0;
    for (; index + LANES <= length; index += LANES) work(Place{index, LANES});
    if (index < length) work(Place{index, length - index});
}

}  // namespace trimtab
