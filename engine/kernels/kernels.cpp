#include "kernels.h"

#include "attention.h"
#include "functions.h"
#include "products.h"

using namespace trimtab;

bool trimtab_takes_weights(ggml_type type) { return with_kernel(type, [](auto) {}); }

static bool takes_product(const ggml_tensor * node) {
    if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) return false;
    if (node->op == GGML_OP_MUL_MAT && ggml_get_op_params_i32(node, 1) == GGML_HINT_SRC0_IS_HADAMARD) return false;
    const ggml_type inputs = node->src[1]->type;
    const bool floats = inputs == GGML_TYPE_F32 || inputs == GGML_TYPE_F16 || inputs == GGML_TYPE_BF16;
    return floats && node->type == GGML_TYPE_F32 && trimtab_takes_weights(node->src[0]->type);
}

static bool takes_attention(const ggml_tensor * node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) return false;
    const ggml_tensor * q = node->src[0], * k = node->src[1], * v = node->src[2], * mask = node->src[3];
    const bool types = q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16;
    return types && k->ne[2] == v->ne[2] && (!mask || mask->ne[2] == 1);
}

bool trimtab_takes(const ggml_tensor * node) { return takes_product(node) || takes_attention(node); }

bool trimtab_work_size(const ggml_tensor * node, size_t * size) {
    if (!takes_product(node)) return takes_attention(node);
    return with_kernel(node->src[0]->type, [&](auto kernel) { *size = Product<decltype(kernel)>::work_size(node); });
}

bool trimtab_compute(const ggml_compute_params * params, ggml_tensor * node) {
    if (takes_attention(node)) {
        static thread_local Attention::Scratch scratch;
        Attention(node, scratch).run(params);
        return true;
    }
    if (!takes_product(node)) return false;
    static thread_local Routing routing;
    routing.read(node);
    return with_kernel(node->src[0]->type, [&](auto kernel) {
        Product<decltype(kernel)>(params, node, routing).run();
    });
}

template <Floats (*activation)(Floats)>
static void activate(int length, float * results, const float * values, const float * gates) {
    along(length, [&](Place place) {
        const Floats activated = activation(place.read(values));
        place.write(results, gates ? activated * place.read(gates) : activated);
    });
}

void trimtab_silu(int length, float * results, const float * values, const float * gates) {
    activate<silu>(length, results, values, gates);
}

void trimtab_gelu(int length, float * results, const float * values, const float * gates) {
    activate<gelu>(length, results, values, gates);
}

float trimtab_exponentiate(int length, float * results, const float * values, float peak) {
    RowSum sum;
    along(length, [&](Place place) {
        const Floats terms = exponential(place.read(values, -INFINITY) - peak);
        place.write(results, terms);
        sum.add(place.index, terms);
    });
    return sum.total();
}

float trimtab_sum_of_squares(int length, const float * values) {
    RowSum sum;
    along(length, [&](Place place) { sum.add(place.index, place.read(values) * place.read(values)); });
    return sum.total();
}
