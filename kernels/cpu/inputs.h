// A batch of tokens as the input of `multiply`.
#pragma once
#include "host.h"
#include "multiply.h"
#include "quantize.h"

enum { WINDOW_JOB_BYTES = 16 << 10 };

// The rows that make one job. A window's are few, so that threads finish together. A prompt's repay loading the inputs.
INLINE int band_rows(const Matrix *m, int tokens) {
    if (tokens > MAX_WINDOW) return MAX_BAND;
    return max(LANE, min(MAX_BAND, WINDOW_JOB_BYTES / max(1, m->row_bytes) / LANE * LANE));
}

INLINE int bands_of(const Matrix *m, int tokens) { return ceil_div(m->rows, band_rows(m, tokens)); }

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
