// Filling llama.cpp's batch in one call. From Python, three calls for each token would be a tenth of the host's work.

#include "llama.h"

// Each run is its sequence, its first position, its length, how many of its last tokens want logits, and its tokens.
// Returns whether the batch took them all.
extern "C" LLAMA_API bool trimtab_fill_batch(llama_batch_ext * batch, const int32_t * runs, int32_t count) {
    llama_batch_ext_clear(batch);
    for (; count > 0; count--) {
        const int32_t sequence = *runs++, start = *runs++, length = *runs++, outputs = *runs++;
        for (llama_pos position = start; position < start + length; position++) {
            const int32_t index = llama_batch_ext_add_token(batch, sequence, *runs++);
            if (index < 0) return false;
            llama_batch_ext_set_pos(batch, index, &position);
            llama_batch_ext_set_output_logits(batch, index, position >= start + length - outputs);
        }
    }
    return true;
}
