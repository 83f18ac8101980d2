// The functions of libm on which logits depend, and whose last bit differs between its makers and versions.
//
// Each of llama.cpp's libraries links these in, hidden, so its calls reach them and nobody else's do. They use only
// operations that IEEE 754 defines exactly. The series run in doubles, to far more places than a float keeps.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define HIDDEN __attribute__((visibility("hidden")))

static const double NO_FRACTION = 0x1.8p52;  // Its last bit is worth 1, so adding it rounds.
// Each first part is short, so that a whole multiple of it is exact.
static const double LN2[] = {0x1.62e42fee00000p-1, 0x1.a39ef35793c76p-33};
static const double HALF_PI[] = {0x1.921fb54000000p+0, 0x1.10b4611a62633p-30};

#define POLYNOMIAL(x, ...) \
    polynomial(x, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double))

static inline double polynomial(double x, const double * coefficients, int count) {
    double sum = coefficients[count - 1];
    for (int power = count - 2; power >= 0; power--) sum = sum * x + coefficients[power];
    return sum;
}

static inline double nearest(double x) { return x + NO_FRACTION - NO_FRACTION; }

static inline double power_of_two(int exponent) {
    const uint64_t bits = (uint64_t) (exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

// e^r − 1 for |r| ≤ ln 2 / 2.
static inline double exp_less_one(double r) {
    return r * POLYNOMIAL(
        r, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
        1. / 362880, 1. / 3628800, 1. / 39916800
    );
}

HIDDEN double exp(double x) {
    if (!(fabs(x) < 750)) return x < 0 ? 0 : x * INFINITY;
    const int n = nearest(x * M_LOG2E);
    return (1 + exp_less_one(x - n * LN2[0] - n * LN2[1])) * power_of_two(n / 2) * power_of_two(n - n / 2);
}

// x = 2^n × m with m near 1, and ln m = 2 atanh s for s = (m − 1) / (m + 1).
HIDDEN double log(double x) {
    if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x > 0 ? x : NAN;
    int n;
    double m = frexp(x, &n);
    if (m < M_SQRT1_2) {
        m *= 2;
        n--;
    }
    const double s = (m - 1) / (m + 1);
    const double atanh = s * POLYNOMIAL(s * s, 1, 1. / 3, 1. / 5, 1. / 7, 1. / 9, 1. / 11, 1. / 13, 1. / 15, 1. / 17);
    return n * LN2[0] + (2 * atanh + n * LN2[1]);
}

HIDDEN float expf(float x) { return exp(x); }
HIDDEN float logf(float x) { return log(x); }

HIDDEN float powf(float base, float exponent) {
    if (base <= 0 || !isfinite(base) || !isfinite(exponent)) return pow(base, exponent);  // No model's logits need it.
    return exp(exponent * log(base));
}

HIDDEN float tanhf(float x) {
    const double twice = 2 * fabs(x);
    if (twice > 40) return copysignf(1, x);
    const double growth = twice < M_LN2 / 2 ? exp_less_one(twice) : exp(twice) - 1;
    return copysign(growth / (growth + 2), x);
}

// x = n π/2 + r. That is exact enough while n is under 2^26, which no position reaches.
HIDDEN void trimtab_sine_and_cosine(float x, float * sine, float * cosine) {
    if (!(fabsf(x) < 1e8f)) {
        *sine = sin(x);
        *cosine = cos(x);
        return;
    }
    const int n = nearest(x * M_2_PI);
    const double r = x - n * HALF_PI[0] - n * HALF_PI[1];
    const double s = r * POLYNOMIAL(r * r, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800);
    const double c = POLYNOMIAL(r * r, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600);
    const double by_quadrant[] = {s, c, -s, -c};
    *sine = by_quadrant[n & 3];
    *cosine = by_quadrant[(n + 1) & 3];
}

HIDDEN float sinf(float x) {
    float sine, cosine;
    trimtab_sine_and_cosine(x, &sine, &cosine);
    return sine;
}

HIDDEN float cosf(float x) {
    float sine, cosine;
    trimtab_sine_and_cosine(x, &sine, &cosine);
    return cosine;
}
