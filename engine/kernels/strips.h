// A lone token's product with K-quants, on x86. It waits only for memory, which is quickest when it is read in
// order. So a strip of eight lanes takes 32 weights of one row here, and its integer sums are added across afterwards.
// Those are exact, so the bits are those of quantised.h.

#pragma once

#include "formats.h"

namespace trimtab {

#if defined(TRIMTAB_STRIPS)

constexpr uint32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7};

// `scales` has the scale of each pair of weights, in 16 bits.
INLINE Ints add_strip(Ints sums, Words weights, const int8_t * quants, Words scales) {
    return in_register(add_pairs(sums, pair_products(weights, in_each_strip(quants)), scales));
}

// A strip's lanes add up to the Σ scale × weight × quant of its row's block. A share is fetched for each 32 weights.
template <typename Format, typename Ahead>
INLINE Ints sum_block(Format, Rows rows, size_t block, const typename Format::Input & input, Ahead & ahead) {
    constexpr bool HAS_FIFTH_BITS = std::is_same_v<Format, Q5_K>;
    using Block = std::conditional_t<HAS_FIFTH_BITS, block_q5_K, block_q4_K>;
    // As in read_six_bit_scales. Four scales come to the head's second word, and four to its last.
    const Words head = heads_of(rows, block), second_word = shuffled(head, splat<Words>(0x07060504u));
    const Words last_four = fields(head, 0, 4) | fields_at(4, second_word, 6, 2);
    const Words scales = in_each_strip(LANE_NUMBERS) % 4 == 3 ? last_four : fields(head, 0, 6);
    const Words fifth_bits = HAS_FIFTH_BITS ? strips_of(rows, block + offsetof(block_q5_K, qh)) : Words{};
    Ints sums = {};
    UNROLLED for (uint32_t group = 0; group < 8; group++) {
        ahead.fetch();
        const Words nibbles = strips_of(rows, block + offsetof(Block, qs) + group / 2 * 32);
        const Words weights = fields(nibbles, group % 2 * 4, 4) | fields_at(4, fifth_bits, group, 1);
        const uint32_t byte = group < 4 ? 4 + group : 8 + group;
        const Words scale = shuffled(scales, splat<Words>(0x80008000 + byte * 0x00010001));
        sums = add_strip(sums, weights, input.quants + 32 * group, scale);
    }
    return sums;
}

template <typename Ahead>
INLINE Ints sum_block(Q6_K, Rows rows, size_t block, const Q6_K::Input & input, Ahead & ahead) {
    const Words lane = in_each_strip(LANE_NUMBERS), bytes = heads_of(rows, block + offsetof(block_q6_K, scales));
    Ints sums = {};
    UNROLLED for (int half = 0; half < 2; half++) {  // The bias comes off first, with a group in each lane.
        const Ints scales = as<Ints>(shuffled(bytes, (lane + 8 * half) << 24)) >> 24;
        sums += Q6_K::Sums::scaled(as<Ints>(in_each_strip(input.starts + 8 * half)), Q6_K::Sums::as_scale(scales));
    }
    // A strip has two groups. So its first four lanes hold the even groups' scales, and the others the odd ones'.
    const Words scales = high_bytes(shuffled(bytes, 0x02000000 + (lane % 4 * 4 + lane / 4) * 0x01000100));
    UNROLLED for (uint32_t strip = 0; strip < 8; strip++) {
        ahead.fetch();
        const int half = strip / 4, part = strip % 4;
        const Words nibbles = strips_of(rows, block + offsetof(block_q6_K, ql) + 64 * half + part % 2 * 32);
        const Words high_bits = strips_of(rows, block + offsetof(block_q6_K, qh) + 32 * half);
        const Words weights = fields(nibbles, part / 2 * 4, 4) | fields_at(4, high_bits, 2 * part, 2);
        const Words scale = shuffled(scales, splat<Words>(0x01000100 + strip * 0x02020202));
        sums = add_strip(sums, weights, input.quants + 32 * strip, scale);
    }
    return sums;
}

template <typename Format> struct InStrips : Quantised<Format> {
    using Work = typename Quantised<Format>::Work;

    static void multiply(Work panel) {
        if (panel.tokens > 1) return Quantised<Format>::multiply(panel);
        ROLLED for (int v = 0; v < VECTORS; v++) multiply_rows(panel, v);
    }

  private:
    static constexpr int STEPS = 32;  // Whose sums are kept at a time.
    // Of a block's bytes, so many are asked for ahead while it is summed, and the rest while its sums are added.
    static constexpr int EARLY_BYTES = Format::BLOCK_BYTES / CACHE_LINE * CACHE_LINE;
    using Sums = int32_t[LANES][8];

    static NOT_INLINE void multiply_rows(const Work & panel, int v) {
        const Rows rows = panel.rows + v * LANES;
        Lookahead ahead = panel.ahead_of(v, panel.steps() * Format::BLOCK_BYTES);
        alignas(CACHE_LINE) Sums sums[STEPS];
        for (int first = 0; first < panel.steps(); first += STEPS) {
            const int steps = std::min(STEPS, panel.steps() - first);
            ROLLED for (int row = 0; row < LANES; row += STRIPS) {
                ROLLED for (int step = first; step < first + steps; step++) {
                    Shares<EARLY_BYTES * STRIPS, 8> shares = {ahead};
                    const size_t block = (size_t) step * Format::BLOCK_BYTES;
                    store(sums[step - first][row], sum_block(Format(), rows + row, block, panel.inputs[step], shares));
                }
            }
            ROLLED for (int step = first; step < first + steps; step++) {
                Shares<(Format::BLOCK_BYTES - EARLY_BYTES) * LANES, 3> shares = {ahead};
                typename Format::Weights weights;
                shares.fetch();
                Format::read_scales(rows, (size_t) step * Format::BLOCK_BYTES, weights);
                shares.fetch();
                const Ints total = added_across(sums[step - first]);
                shares.fetch();
                Format::add_total(weights, panel.inputs[step], total, panel.outputs[v]);
            }
        }
    }

    static INLINE Ints added_across(const Sums & sums) {
        const char * rows[LANES];
        UNROLLED for (int row = 0; row < LANES; row++) rows[row] = (const char *) sums[row];
        Words words[8], total = {};
        transpose<8>(rows, 0, words);
        UNROLLED for (const Words word : words) total += word;
        return as<Ints>(total);
    }
};

#else

template <typename Format> using InStrips = Quantised<Format>;

#endif

}  // namespace trimtab
