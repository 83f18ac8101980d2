// Where ggml's CPU back end hands work to Trimtab's kernels. The patches call these.

#pragma once

#include "ggml.h"

struct ggml_compute_params;

#ifdef __cplusplus
extern "C" {
#endif

bool trimtab_takes_weights(enum ggml_type type);
bool trimtab_takes(const struct ggml_tensor * node);

// These return false, having done nothing, for a node that they leave to ggml.
bool trimtab_work_size(const struct ggml_tensor * node, size_t * size);
bool trimtab_compute(const struct ggml_compute_params * params, struct ggml_tensor * node);

// `gates` may be null.
void trimtab_silu(int length, float * results, const float * values, const float * gates);
void trimtab_gelu(int length, float * results, const float * values, const float * gates);

// Returns the sum of the results, which are e^(value − peak).
float trimtab_exponentiate(int length, float * results, const float * values, float peak);
float trimtab_sum_of_squares(int length, const float * values);

#ifdef __cplusplus
}
#endif
