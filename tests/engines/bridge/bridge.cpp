// A llama.cpp context behind a pipe, so that a test can drive a build for another processor.
// Usage: bridge GGUF KERNELS SLOTS. Commands come as text. The self-test's digest goes out, and then logits as float32.

#include <dlfcn.h>

#include <cstdio>
#include <iostream>
#include <string>

#include "llama.h"

constexpr int BATCH = 132;

int main(int, char ** arguments) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    if (!ggml_backend_load(arguments[2])) return 1;
    llama_backend_init();
    const uint64_t digest = ((uint64_t (*)()) dlsym(dlopen(arguments[2], RTLD_NOW), "trimtab_self_test"))();
    fwrite(&digest, sizeof digest, 1, stdout);
    fflush(stdout);
    llama_model * model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    llama_context_params params = llama_context_default_params();
    params.n_seq_max = std::stoi(arguments[3]);
    params.n_ctx = 256 * params.n_seq_max;
    params.n_batch = params.n_ubatch = BATCH;
    params.n_threads = params.n_threads_batch = 1;
    params.kv_unified = true;
    llama_context * context = llama_init_from_model(model, params);
    llama_batch_ext * batch = llama_batch_ext_init(context);
    const int vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));

    std::string command;
    int first, second;
    while (std::cin >> command >> first >> second) {
        if (command == "truncate") {
            llama_memory_seq_rm(llama_get_memory(context), first, second, -1);
        } else if (command == "copy") {
            llama_memory_seq_cp(llama_get_memory(context), first, second, -1, -1);
        } else {  // "evaluate TOKENS OUTPUTS", and then each token's id, position, slot, and whether it is an output.
            llama_batch_ext_clear(batch);
            for (int row = 0, token, position, slot, wanted; row < first; row++) {
                std::cin >> token >> position >> slot >> wanted;
                llama_batch_ext_add_token(batch, slot, token);
                llama_batch_ext_set_pos(batch, row, &position);
                llama_batch_ext_set_output_logits(batch, row, wanted);
            }
            if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
            fwrite(llama_get_logits(context), sizeof(float), (size_t) second * vocab_size, stdout);
            fflush(stdout);
        }
    }
}
