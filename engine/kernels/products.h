// Matrix products, plain or of experts: sharing them among threads. A kernel decides every bit, and this only speed.
//
// A kernel packs a token's inputs a STEP of columns at a time, and multiplies a panel of rows by many tokens.

#pragma once

#include <vector>

#include "floats.h"
#include "strips.h"
#include "tasks.h"

namespace trimtab {

// Calls use(kernel). Returns false for a type that is left to ggml's own kernels.
template <typename Use> bool with_kernel(ggml_type type, Use use) {
    switch (type) {
        case GGML_TYPE_F32: use(Unquantised<F32>()); return true;
        case GGML_TYPE_F16: use(Unquantised<F16>()); return true;
        case GGML_TYPE_BF16: use(Unquantised<BF16>()); return true;
        case GGML_TYPE_Q8_0: use(Quantised<Q8_0>()); return true;
        case GGML_TYPE_Q4_0: use(Quantised<Q4_0>()); return true;
        case GGML_TYPE_Q4_1: use(Quantised<Q4_1>()); return true;
        case GGML_TYPE_Q5_0: use(Quantised<Q5_0>()); return true;
        case GGML_TYPE_Q5_1: use(Quantised<Q5_1>()); return true;
        case GGML_TYPE_Q2_K: use(Quantised<Q2_K>()); return true;
        case GGML_TYPE_Q3_K: use(Quantised<Q3_K>()); return true;
        case GGML_TYPE_Q4_K: use(InStrips<Q4_K>()); return true;
        case GGML_TYPE_Q5_K: use(InStrips<Q5_K>()); return true;
        case GGML_TYPE_Q6_K: use(InStrips<Q6_K>()); return true;
        case GGML_TYPE_IQ4_NL: use(Quantised<IQ4_NL>()); return true;
        case GGML_TYPE_IQ4_XS: use(Quantised<IQ4_XS>()); return true;
        case GGML_TYPE_MXFP4: use(Quantised<MXFP4>()); return true;
        default: return false;
    }
}

// Which matrix each token is multiplied by. Under experts a token comes once for each that it chose.
class Routing {
  public:
    static constexpr int MOST_TOKENS = 192;  // Whose outputs for a panel stay in the first cache.

    struct Token {
        const char * input;
        float * output;
    };
    struct Batch {
        const char * matrix;
        int first, count;
    };
    std::vector<Token> tokens;
    std::vector<Batch> batches;
    std::vector<float *> unrouted;  // Outputs for which no expert was chosen.

    void read(const ggml_tensor * node) {
        tokens.clear();
        batches.clear();
        unrouted.clear();
        node->op == GGML_OP_MUL_MAT ? read_plain(node) : read_experts(node);
    }

  private:
    std::vector<std::vector<Token>> by_expert;

    void read_plain(const ggml_tensor * node) {
        const ggml_tensor * weights = node->src[0], * inputs = node->src[1];
        for (int64_t i3 = 0; i3 < node->ne[3]; i3++) {
            for (int64_t i2 = 0; i2 < node->ne[2]; i2++) {
                for (int64_t i1 = 0; i1 < node->ne[1]; i1++) {
                    tokens.push_back({row_of(inputs, i1, i2, i3), (float *) row_of(node, i1, i2, i3)});
                }
                const int64_t shared[] = {node->ne[2] / weights->ne[2], node->ne[3] / weights->ne[3]};
                add_batches(row_of(weights, 0, i2 / shared[0], i3 / shared[1]), node->ne[1]);
            }
        }
    }

    void read_experts(const ggml_tensor * node) {
        const ggml_tensor * weights = node->src[0], * inputs = node->src[1], * choices = node->src[2];
        by_expert.resize(weights->ne[2]);
        for (int64_t token = 0; token < choices->ne[1]; token++) {
            for (int64_t choice = 0; choice < choices->ne[0]; choice++) {
                const int32_t expert = load<int32_t>(row_of(choices, token) + choice * choices->nb[0]);
                float * output = (float *) row_of(node, choice, token);
                if (expert < 0) {
                    unrouted.push_back(output);
                } else {
                    by_expert[expert].push_back({row_of(inputs, choice % inputs->ne[1], token), output});
                }
            }
        }
        for (size_t expert = 0; expert < by_expert.size(); expert++) {
            tokens.insert(tokens.end(), by_expert[expert].begin(), by_expert[expert].end());
            add_batches(row_of(weights, 0, expert), by_expert[expert].size());
            by_expert[expert].clear();
        }
    }

    // Of about equal size, for the last `count` tokens.
    void add_batches(const char * matrix, int count) {
        for (int left = rounded_up(count, MOST_TOKENS); left > 0; left--) {
            const int size = count / left;
            batches.push_back({matrix, (int) tokens.size() - count, size});
            count -= size;
        }
    }
};

template <typename Kernel> class Product {
    using Input = typename Kernel::Input;

  public:
    static size_t work_size(const ggml_tensor * node) {
        return ggml_nrows(node) * rounded_up(node->src[0]->ne[0], Kernel::STEP) * sizeof(Input) + CACHE_LINE;
    }

    Product(const ggml_compute_params * params, const ggml_tensor * node, const Routing & routing)
        : params(params), routing(routing), input_type(node->src[1]->type), width(node->src[0]->ne[0]),
          height(node->ne[0]), steps(rounded_up(width, Kernel::STEP)), panels(rounded_up(height, PANEL)),
          row_stride(node->src[0]->nb[1]), inputs((Input *) GGML_PAD((uintptr_t) params->wdata, CACHE_LINE)) {}

    void run() {
        Tasks tasks(params, routing.batches.size() * panels);
        if (params->ith == 0) {
            for (float * output : routing.unrouted) std::fill_n(output, height, 0.0f);
        }
        int task = tasks.take();
        weights_of(task).fetch_all();  // A kernel's own order of reading is slow from memory.
        pack_share();
        ggml_barrier(params->threadpool);
        for (int next; task != Tasks::NONE; task = next) {
            next = tasks.take();
            multiply(routing.batches[task / panels], task % panels * PANEL, weights_of(next));
        }
    }

  private:
    Input * inputs_of(const Routing::Batch & batch, int step) const {
        return inputs + (size_t) batch.first * steps + step * batch.count;
    }

    int columns_in(int step) const { return std::min(Kernel::STEP, width - step * Kernel::STEP); }

    void pack_share() {
        const int64_t all = routing.tokens.size() * steps;
        const int64_t begin = all * params->ith / params->nth, end = all * (params->ith + 1) / params->nth;
        const Routing::Batch * batch = routing.batches.data();
        const auto to_float = ggml_get_type_traits(input_type)->to_float;
        const size_t step_bytes = Kernel::STEP * ggml_type_size(input_type);
        float widened[Kernel::STEP];
        for (int64_t item = begin; item < end; item++) {
            const int token = item / steps, step = item % steps;
            while (token >= batch->first + batch->count) batch++;
            const float * values = (const float *) (routing.tokens[token].input + step * step_bytes);
            if (input_type != GGML_TYPE_F32) {
                to_float(values, widened, columns_in(step));
                values = widened;
            }
            Kernel::pack(values, columns_in(step), inputs_of(*batch, step)[token - batch->first]);
        }
    }

    Lookahead weights_of(int task) const {
        if (task == Tasks::NONE) return {};
        const char * start = routing.batches[task / panels].matrix + task % panels * PANEL * row_stride;
        return {start, start + PANEL * row_stride};
    }

    // A panel that would pass the last row repeats that row.
    void multiply(const Routing::Batch & batch, int first_row, Lookahead ahead) const {
        const int count = std::min(PANEL, height - first_row);
        const char * rows[PANEL];
        for (int row = 0; row < PANEL; row++) {
            rows[row] = batch.matrix + (first_row + std::min(row, count - 1)) * row_stride;
        }
        Floats outputs[Routing::MOST_TOKENS * VECTORS];
        std::fill_n(outputs, batch.count * VECTORS, Floats{});
        Kernel::multiply({rows, width, batch.count, inputs_of(batch, 0), outputs, ahead});
        for (int token = 0; token < batch.count; token++) {
            float * output = routing.tokens[batch.first + token].output + first_row;
            if (count == PANEL) {  // A constant size is copied inline.
                memcpy(output, outputs + token * VECTORS, PANEL * sizeof(float));
            } else {
                memcpy(output, outputs + token * VECTORS, count * sizeof(float));
            }
        }
    }

    const ggml_compute_params * const params;
    const Routing & routing;
    const ggml_type input_type;
    const int width, height, steps, panels;
    const size_t row_stride;
    Input * const inputs;
};

}  // namespace trimtab
