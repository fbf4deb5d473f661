// The arguments of each step of an op list, for both C and CUDA.
//
// strata/backends/steps.py mirrors these, field for field. Every field is 8 bytes wide, so
// there is no padding to agree on. T is `tokens`; activations are row-major float32.
#pragma once
#include "scalars.h"

typedef struct {
    const uint8_t *data;
    int64_t format, rows, cols, row_bytes;  // cols is a multiple of 16
} Matrix;

// y[t] = scale * table[ids[t]]
typedef struct {
    Matrix table;
    const int32_t *ids;
    float *y;
    int64_t tokens;
    double scale;
} Embed;

// y = weight * x / sqrt(mean(x^2) + eps), row by row
typedef struct {
    const float *x, *weight;
    float *y;
    int64_t tokens, width;
    double eps;
} Norm;

// y = x + scale * update
typedef struct {
    const float *x, *update;
    float *y;
    int64_t values;
    double scale;
} Add;

// y[i] = x times the transpose of weights[i]. The matrices share a format; unused ones have no rows.
enum { MATMUL_FANOUT = 3 };
typedef struct {
    Matrix weights[MATMUL_FANOUT];
    float *y[MATMUL_FANOUT];
    const float *x;
    int64_t tokens;
} Matmul;

// Rotates q and k, writes k and v to the cache from *position on, and attends causally.
enum { MAX_HEAD_SIZE = 256, KV_TILE = 32 };
typedef struct {
    const float *q, *k, *v;    // [T, heads, head_size], and [T, kv_heads, head_size] twice
    const float *frequencies;  // [head_size / 2], for pairs of neighbours
    const int32_t *position;
    uint16_t *keys, *values;  // kv_heads * capacity * head_size fp16 each, in the backend's own order
    float *rotated_q, *y;     // [T, heads, head_size]
    int64_t tokens, heads, kv_heads, head_size, capacity;  // capacity is a multiple of KV_TILE
    double scale;
} Attention;

// The `used` best experts of each token, best first and lowest id on ties, and their softmax.
enum { MAX_EXPERTS = 1024, MAX_USED = 32 };
typedef struct {
    const float *logits;  // [T, experts]
    int32_t *ids;         // [T, used]
    float *weights;       // [T, used]
    int64_t tokens, experts, used;
} Route;

// Where one of an expert's three matrices is: in the file, and inside whichever slot holds it.
enum { GATE, UP, DOWN, PARTS };
typedef struct {
    int64_t file, offset, bytes, place;
} Extent;

// y[t, rank] = down(silu(gate x[t]) * up x[t]) of expert ids[t, rank]. An id below 0 is left out.
typedef struct {
    Matrix parts[PARTS];  // shapes only: the data is in the slots
    const float *x;
    const int32_t *ids;
    float *y;  // [T, used, width]
    int64_t tokens, experts, used, layer;
} Experts;

// y[t] = the sum over ranks, in rank order, of weights[t, rank] * outputs[t, rank]
typedef struct {
    const float *outputs, *weights;
    float *y;
    int64_t tokens, used, width;
} Combine;

// Mapped host memory through which the GPU hands experts to the CPU pool.
// The host zeroes it before each window. The two sides write different cache lines.
typedef struct {
    int32_t rung;       // GPU: 1 + the index of the Experts step whose inputs it has published
    int32_t finished;   // GPU: the window is over
    int32_t timed_out;  // GPU: an answer did not come
    int32_t padding[29];
    int32_t answered;  // host: the value of `rung` whose outputs it has written
} Doorbell;
