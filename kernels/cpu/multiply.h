// Matrix rows times tokens, on one thread: the loop under every matmul and every expert.
#pragma once
#include <stdbool.h>

#include "../steps.h"
#include "group.h"
#include "prefetch.h"

enum { MAX_BAND = 64, MAX_BATCH = 192 };  // One call of multiply takes at most this many rows and tokens.

// One token's input. Float formats read `values`, and block formats `groups`.
typedef struct {
    const float *values;
    const InputGroup *groups;
} Input;

bool is_block_format(int64_t format);

// Returns how many tokens to multiply at once: many, to repay unpacking, or as many float inputs as stay in cache.
int batch_tokens(const Matrix *m);

// y[t][r] = dot(row first_row + r, x[t]) + that row's bias, for r < rows <= MAX_BAND and t < tokens <= MAX_BATCH.
// The order of summation depends on the row's length alone.
void multiply(const Matrix *m, int first_row, int rows, const Input *x, float *const *y, int tokens);
void multiply_blocks(const Matrix *m, int first_row, int rows, const Input *x, float *const *y, int tokens);

void dequantize_row(const Matrix *m, int row, float *y);
