// Our kernels beside what this processor can do. It prints billions a second: of multiply-adds on one thread, or,
// given a number of threads, of the bytes that they read from memory.

#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "floats.h"
#include "formats.h"

using namespace trimtab;

template <typename Work> double median_rate(double amount, Work work) {
    double rates[7];
    for (double & rate : rates) {
        const auto began = std::chrono::steady_clock::now();
        work();
        const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - began;
        rate = amount / taken.count();
    }
    std::sort(rates, rates + 7);
    return rates[3];
}

template <typename Value> INLINE void hide(Value & value) {
#if defined(__aarch64__)
    asm volatile("" : "+w"(value));
#else
    asm volatile("" : "+v"(value));
#endif
}

// Independent sums, and no loads.
template <typename Sum, typename Add> double peak(int products, Add add) {
    constexpr int SUMS = 10, ROUNDS = 2'000'000;
    return median_rate(1.0 * SUMS * ROUNDS * products, [&] {
        Sum sums[SUMS] = {}, weights = {}, inputs = {};
        hide(weights);
        for (int round = 0; round < ROUNDS; round++) {
            UNROLLED for (Sum & sum : sums) {
                hide(inputs);
                sum = add(sum, weights, inputs);
                hide(sum);
            }
        }
    });
}

template <bool WIDE> double byte_peak() {
    const auto add = [](Ints sum, Ints a, Ints b) { return ByteSums<WIDE>::add(sum, (Words) a, (Words) b); };
    return peak<Ints>(4 * LANES, add);
}

// A prompt's chunk, by a square matrix.
template <typename Kernel> void show(const char * name, double most) {
    constexpr int SIZE = 2048, TOKENS = 128, ROW_BYTES = SIZE / Kernel::BLOCK * Kernel::BLOCK_BYTES;
    const std::vector<char> matrix(SIZE * ROW_BYTES, 0x31);
    const std::vector<typename Kernel::Input> inputs(SIZE / Kernel::STEP * TOKENS);
    const double rate = median_rate(1.0 * SIZE * SIZE * TOKENS, [&] {
        for (int first = 0; first < SIZE; first += PANEL) {
            const char * rows[PANEL];
            for (int row = 0; row < PANEL; row++) rows[row] = &matrix[(first + row) * ROW_BYTES];
            Floats outputs[TOKENS * VECTORS] = {};
            const Lookahead ahead = {rows[0] + PANEL * ROW_BYTES, rows[0] + 2 * PANEL * ROW_BYTES};
            Kernel::multiply({rows, SIZE, TOKENS, inputs.data(), outputs, ahead});
            asm volatile("" : : "r"(outputs) : "memory");
        }
    });
    printf("%s %f %f\n", name, rate, most);
}

double bandwidth(int threads) {
    std::vector<std::vector<Words>> parts(threads, std::vector<Words>((1 << 30) / threads / sizeof(Words)));
    return median_rate(1 << 30, [&] {
        std::vector<std::thread> readers;
        for (const auto & part : parts) {
            readers.emplace_back([&part] {
                Words sum = {};
                for (const Words words : part) sum += words;
                hide(sum);
            });
        }
        for (std::thread & reader : readers) reader.join();
    });
}

int main(int count, char ** arguments) {
    if (count > 1) {
        printf("%f\n", bandwidth(atoi(arguments[1])));
        return 0;
    }
    const double narrow = byte_peak<false>(), wide = byte_peak<true>();
    const double floats = peak<Floats>(LANES, [](Floats sum, Floats a, Floats b) { return fused(a, b, sum); });
    show<Quantised<Q4_K>>("Q4_K", narrow);
    show<Quantised<Q5_K>>("Q5_K", narrow);
    show<Quantised<Q6_K>>("Q6_K", narrow);
    show<Quantised<Q4_0>>("Q4_0", narrow);
    show<Quantised<Q8_0>>("Q8_0", wide);
    show<Unquantised<F16>>("F16", floats);
    show<Unquantised<BF16>>("BF16", floats);
}
