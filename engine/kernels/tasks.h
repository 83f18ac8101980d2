// What the drivers of the kernels share: ggml's tensors and its threads.

#pragma once

#include <algorithm>

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"

namespace trimtab {

inline char * row_of(const ggml_tensor * tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    return (char *) tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
}

// Each thread takes stretches of tasks, which shrink towards the end so that all finish together. Every thread makes
// one of these, and passes a barrier before it takes a second task.
class Tasks {
  public:
    static constexpr int NONE = -1;

    Tasks(const ggml_compute_params * params, int count) : params(params), count(count) {
        const int size = stretch(0);
        next = params->ith * size;
        end = next + size;
        if (params->ith == 0) ggml_threadpool_chunk_set(params->threadpool, params->nth * size);
    }

    int take() {
        if (next == end && next < count) {
            const int size = stretch(std::max(end, params->nth * stretch(0)));
            next = ggml_threadpool_chunk_add(params->threadpool, size);
            end = next + size;
        }
        return next < count ? next++ : NONE;
    }

  private:
    int stretch(int taken) const { return std::max((count - taken) / (2 * params->nth), 1); }

    const ggml_compute_params * const params;
    const int count;
    int next, end;
};

}  // namespace trimtab
