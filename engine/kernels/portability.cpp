// Whether a model's logits are the same on every processor: a look at its operations, and a test of this build's.

#include <cstdio>
#include <vector>

#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "kernels.h"

extern "C" {
GGML_BACKEND_API bool trimtab_note_node(ggml_tensor * node, bool, void * first_unportable);
GGML_BACKEND_API uint64_t trimtab_self_test();
}

namespace {

// Our kernels are portable. So are ggml's where they copy, or round each number once, or call only elementary.c.
bool is_portable(const ggml_tensor * node) {
    const bool in_floats = node->type == GGML_TYPE_F32 && node->src[0] && node->src[0]->type == GGML_TYPE_F32;
    switch (node->op) {
        case GGML_OP_NONE: case GGML_OP_VIEW: case GGML_OP_RESHAPE: case GGML_OP_PERMUTE: case GGML_OP_TRANSPOSE:
        case GGML_OP_GET_ROWS: case GGML_OP_CONCAT: case GGML_OP_REPEAT: case GGML_OP_PAD: case GGML_OP_FILL:
        case GGML_OP_ARGSORT:
            return true;
        case GGML_OP_CONT: case GGML_OP_CPY: case GGML_OP_DUP: case GGML_OP_SET_ROWS:
            return node->type == GGML_TYPE_F32 || node->type == GGML_TYPE_F16 || node->type == GGML_TYPE_I32;
        case GGML_OP_ADD: case GGML_OP_ADD_ID: case GGML_OP_SUB: case GGML_OP_MUL: case GGML_OP_DIV:
        case GGML_OP_SQR: case GGML_OP_SQRT: case GGML_OP_CLAMP: case GGML_OP_SUM_ROWS:
        case GGML_OP_RMS_NORM: case GGML_OP_ROPE: case GGML_OP_SOFT_MAX:
            return in_floats;
        case GGML_OP_SCALE:  // With a bias, only some processors fuse it.
            return in_floats && ggml_get_op_params_f32(node, 1) == 0;
        case GGML_OP_GLU: {
            const ggml_glu_op gate = ggml_get_glu_op(node);
            return in_floats && (gate == GGML_GLU_OP_SWIGLU || gate == GGML_GLU_OP_GEGLU);
        }
        case GGML_OP_UNARY:
            switch (ggml_get_unary_op(node)) {
                case GGML_UNARY_OP_SILU: case GGML_UNARY_OP_GELU: case GGML_UNARY_OP_RELU:
                case GGML_UNARY_OP_TANH: case GGML_UNARY_OP_SIGMOID:
                    return in_floats;
                default:
                    return false;
            }
        default:
            return trimtab_takes(node);
    }
}

// A graph with a little of everything that is portable, on numbers that are the same everywhere.
class SelfTest {
    static constexpr int WIDTH = 256, ROWS = 4, TOKENS = 7, HEAD = 32, HEADS = WIDTH / HEAD;

  public:
    ~SelfTest() { ggml_free(context); }

    uint64_t digest() {
        ggml_tensor * tokens = random(GGML_TYPE_F32, WIDTH, TOKENS);
        add_products(tokens);
        add_attention(tokens);
        add_functions(ggml_scale(context, tokens, 9));
        ggml_graph_compute_with_ctx(context, graph, 1);
        uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
        for (const ggml_tensor * result : results) {
            const uint8_t * bytes = (const uint8_t *) result->data;
            for (size_t at = 0, size = ggml_nbytes(result); at < size; at++) hash = (hash ^ bytes[at]) * 0x100000001B3;
        }
        return hash;
    }

  private:
    void add(ggml_tensor * result) {
        results.push_back(result);
        ggml_build_forward_expand(graph, result);
    }

    ggml_tensor * random(ggml_type type, int width, int rows) {
        std::vector<float> values(width * rows);
        for (float & value : values) {
            seed = seed * 1664525 + 1013904223;
            value = (int32_t) seed * 0x1p-31f;
        }
        for (int at = 0; rows > 1 && at < width; at++) values[at] = at % 32 ? 1 : -1;  // It makes the largest sums.
        ggml_tensor * tensor = ggml_new_tensor_2d(context, type, width, rows);
        ggml_quantize_chunk(type, values.data(), tensor->data, 0, rows, width, nullptr);
        return tensor;
    }

    void add_products(ggml_tensor * tokens) {
        for (int index = 0; index < GGML_TYPE_COUNT; index++) {
            const ggml_type type = (ggml_type) index;
            if (!trimtab_takes_weights(type)) continue;
            ggml_tensor * weights = random(type, WIDTH, ROWS);
            add(ggml_mul_mat(context, weights, tokens));
            add(ggml_mul_mat(context, weights, ggml_view_1d(context, tokens, WIDTH, 0)));
            ggml_tensor * row = ggml_new_i32(context, 1);
            add(ggml_get_rows(context, weights, row));
        }
    }

    void add_attention(ggml_tensor * tokens) {
        ggml_tensor * positions = ggml_new_tensor_1d(context, GGML_TYPE_I32, TOKENS);
        for (int token = 0; token < TOKENS; token++) ggml_set_i32_1d(positions, token, token * token * 3001);
        ggml_tensor * heads = ggml_reshape_3d(context, tokens, HEAD, HEADS, TOKENS);
        for (const int mode : {GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_NEOX}) {
            const float yarn = mode == GGML_ROPE_TYPE_NEOX;
            ggml_tensor * turned =
                ggml_rope_ext(context, heads, positions, nullptr, HEAD, mode, 4096, 1e5f, 0.25f, yarn, 1, 32, 1);
            add(turned);
            ggml_tensor * queries = ggml_permute(context, turned, 0, 2, 1, 3);
            ggml_tensor * cache = ggml_cast(context, queries, GGML_TYPE_F16);
            add(ggml_flash_attn_ext(context, queries, cache, cache, nullptr, 0.2f, 0, 30 * yarn));
        }
    }

    void add_functions(ggml_tensor * values) {
        ggml_tensor * gains = random(GGML_TYPE_F32, WIDTH, 1);
        ggml_tensor * normed = ggml_mul(context, ggml_rms_norm(context, values, 1e-5f), gains);
        add(normed);
        add(ggml_swiglu_split(context, values, normed));
        add(ggml_geglu_split(context, values, normed));
        add(ggml_tanh(context, values));
        add(ggml_sigmoid(context, values));
        add(ggml_soft_max(context, values));
        add(ggml_div(context, values, ggml_sum_rows(context, values)));
        add(ggml_scale(context, values, 1e-41f));  // Some libraries set a whole process to flush such numbers to zero.
    }

    ggml_context * context = ggml_init({/* mem_size */ 2 << 20, nullptr, false});
    ggml_cgraph * graph = ggml_new_graph(context);
    std::vector<ggml_tensor *> results;
    uint32_t seed = 1;
};

}  // namespace

// A context's cb_eval. It describes the first node that is not portable in 64 bytes, and never asks for a node's data.
bool trimtab_note_node(ggml_tensor * node, bool, void * first_unportable) {
    char * description = (char *) first_unportable;
    if (!description[0] && !is_portable(node)) {
        const ggml_type type = (node->src[0] ? node->src[0] : node)->type;
        snprintf(description, 64, "%s on %s", ggml_op_desc(node), ggml_type_name(type));
    }
    return false;
}

uint64_t trimtab_self_test() { return SelfTest().digest(); }
