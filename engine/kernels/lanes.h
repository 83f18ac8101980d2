// The few operations from which every kernel is made, on a vector of LANES numbers.
//
// Each lane works on a row of its own, and no sum crosses lanes. So a kernel with one lane, in lanes_plain.h, defines
// the arithmetic, and wider vectors give the same bits. Nothing is fused unless it says so: see -ffp-contract=off.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINED __attribute__((always_inline))  // For a lambda.
#define INLINE inline INLINED
#define NOT_INLINE __attribute__((noinline))  // A hot loop gets worse registers inside a larger function.
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace trimtab {

template <typename To> INLINE To load(const void * address) {
    To value;
    memcpy(&value, address, sizeof value);
    return value;
}

template <typename From> INLINE void store(void * address, From value) { memcpy(address, &value, sizeof value); }

// The same bits, as another type.
template <typename To, typename From> INLINE To as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&value);
}

// Subtracting zero keeps the sign of -0, which adding it would not.
template <typename Vector, typename Number> INLINE Vector splat(Number value) { return value - Vector{}; }

}  // namespace trimtab

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "lanes_x86.h"
#elif defined(__aarch64__)
#include "lanes_arm.h"
#else
#include "lanes_plain.h"
#endif

namespace trimtab {

constexpr int CACHE_LINE = 64;
constexpr int VECTORS = 2;                  // Of rows, that share each load of an input.
constexpr int PANEL = VECTORS * LANES;      // The rows that a kernel takes at a time.
using Rows = const char * const *;          // The address of each.

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Calls work(size, first) for tiles of at most MOST tokens. `size` is a constant, so that sums can stay in registers.
template <int MOST, typename Work> INLINE void for_each_tile(int first, int end, Work work) {
    for (; first + MOST <= end; first += MOST) work(std::integral_constant<int, MOST>(), first);
    if constexpr (MOST > 1) {
        if (first < end) for_each_tile<MOST - 1>(first, end, work);
    }
}

// The quotient.
inline int rounded_up(int64_t count, int size) { return (count + size - 1) / size; }

// Weights that come next. A kernel asks memory for them a little at a time, so that waiting overlaps its work.
struct Lookahead {
    const char * next = nullptr;
    const char * end = nullptr;

    template <int BYTES> INLINE void fetch() {
        if (next >= end) return;
        UNROLLED for (int at = 0; at < BYTES; at += CACHE_LINE) __builtin_prefetch(next + at);
        next += BYTES;
    }

    void fetch_all() {
        while (next < end) fetch<4 * CACHE_LINE>();
    }
};

// Asks for a lookahead's next BYTES in so many equal shares. Unrolled code that waits for memory is a tenth quicker
// when its lines are asked for singly and evenly.
template <int BYTES, int SHARES> struct Shares {
    Lookahead & ahead;
    int done = 0;

    INLINE void fetch(int count = 1) {
        constexpr int LINES = (BYTES + CACHE_LINE - 1) / CACHE_LINE;
        UNROLLED for (int line = done * LINES / SHARES; line < (done + count) * LINES / SHARES; line++) {
            fetch_here(ahead.next + line * CACHE_LINE);
        }
        done += count;
        if (done == SHARES) ahead.next += BYTES;
    }
};

struct NoShares {
    INLINE void fetch() {}
};

// A panel of weights, to be multiplied by some tokens. Their inputs come step by step, and their outputs start at zero.
template <typename Input, int STEP> struct Panel {
    Rows rows;
    int width, tokens;
    const Input * inputs;
    Floats * outputs;  // VECTORS for each token.
    Lookahead ahead;

    int steps() const { return rounded_up(width, STEP); }
    int columns_in(int step) const { return std::min(STEP, width - step * STEP); }
    const Input * inputs_of(int step, int token) const { return inputs + step * tokens + token; }

    // For a kernel that takes a vector of rows at a time. So little ahead, weights stay in the first cache.
    Lookahead ahead_of(int v, size_t row_bytes) const {
        const char * next = v + 1 < VECTORS ? rows[(v + 1) * LANES] : ahead.next ? ahead.next : rows[0];
        return {next, next + LANES * row_bytes};
    }
};

}  // namespace trimtab
