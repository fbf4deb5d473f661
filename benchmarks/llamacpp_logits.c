// Writes llama.cpp's float32 logits after each of the given tokens to standard output, decoding one at a time.
//
//   llamacpp_logits model.gguf id id ...
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = argc;
    parameters.n_threads = 2;
    struct llama_context *context = llama_init_from_model(model, parameters);
    if (!context) return 1;

    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 2; i < argc; i++) {
        llama_token token = atoi(argv[i]);
        if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        if (fwrite(llama_get_logits_ith(context, -1), sizeof(float), vocabulary, stdout) != vocabulary) return 1;
    }
    return 0;
}
