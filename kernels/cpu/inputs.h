// A batch of tokens as the input of `multiply`.
#pragma once
#include "host.h"
#include "multiply.h"

enum { ROWS_PER_JOB = 64 };

typedef struct {
    const float *values;  // [tokens, cols]
    InputGroup *groups;   // [tokens, ceil(cols / GROUP)]; NULL if memory ran out
    int cols;
} Inputs;

INLINE Input input_of(const Inputs *x, int64_t token) {
    return (Input){x->values + token * x->cols, x->groups + token * ceil_div(x->cols, GROUP)};
}

INLINE Inputs reserve_inputs(Host *host, int scratch, const float *values, int64_t tokens, int cols) {
    return (Inputs){values, host_scratch(host, scratch, tokens * ceil_div(cols, GROUP) * sizeof(InputGroup)), cols};
}

INLINE void quantize_token(const Inputs *x, int token, int begin, int end) {
    Input input = input_of(x, token);
    quantize(input.values, (InputGroup *)input.groups, begin, end, x->cols);
}

static void quantize_tokens(const void *args, int begin, int end) {
    const Inputs *x = args;
    for (int t = begin; t < end; t++) quantize_token(x, t, 0, x->cols);
}

INLINE void quantize_inputs(Host *host, const Inputs *x, int tokens) { pool_for(host->pool, quantize_tokens, x, tokens, 2); }
