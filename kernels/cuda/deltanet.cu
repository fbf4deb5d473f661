// The gated delta rule, for heads of SIZE. A head's state is [key dimension, value dimension].
#include "../steps.h"
#include "warp.cuh"

// The same vector for every thread of the block, each giving one value.
INLINE void share(float *vector, float value) {
    __syncthreads();
    vector[threadIdx.x] = value;
    __syncthreads();
}

INLINE float dot(const float *a, const float *b) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < SIZE; i++) sums[i % 4] = fmaf(a[i], b[i], sums[i % 4]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

INLINE void update(float *column, const float *k, float change, float decay) {
#pragma unroll
    for (int i = 0; i < SIZE; i++) column[i] = fmaf(k[i], change, column[i] * decay);
}

INLINE void store(const float *column, float *state) {
#pragma unroll
    for (int i = 0; i < SIZE; i++) state[i * SIZE] = column[i];
}

// Grid: value heads. A thread keeps one column of the state in registers, and columns do not interact.
KERNEL __launch_bounds__(SIZE) deltanet(DeltaNet s) {
    __shared__ __align__(16) float q[SIZE], k[SIZE];
    int head = blockIdx.x, own = threadIdx.x, position = *s.position;
    float *state = s.state + head * SIZE * SIZE + own, *pending = s.pending + head * MAX_WINDOW * 3 * SIZE + own;
    bool window = s.tokens <= MAX_WINDOW;

    float column[SIZE];
#pragma unroll
    for (int i = 0; i < SIZE; i++) column[i] = position ? state[i * SIZE] : 0;
    int kept = position ? min(position - s.settled[head], (int)MAX_WINDOW) : 0;
    for (int i = 0; i < kept; i++) {
        const float *entry = pending + i * 3 * SIZE;
        share(k, entry[0]);
        update(column, k, entry[SIZE], entry[2 * SIZE]);
    }
    if (window) store(column, state);

    for (int t = 0; t < s.tokens; t++) {
        const float *token = s.qkv + t * (2 * s.key_heads + s.value_heads) * SIZE + own;
        int key_head = head % (int)s.key_heads;
        int64_t at = t * s.value_heads + head;
        float own_q = token[key_head * SIZE], own_k = token[(s.key_heads + key_head) * SIZE];
        float v = token[(2 * s.key_heads + head) * SIZE], alpha = s.alpha[at] + s.bias[head], beta = sigmoid(s.beta[at]);
        float decay = expf(s.rates[head] * (alpha > 20 ? alpha : log1pf(expf(alpha))));
        share(q, own_q);
        share(k, own_k);

        float k_scale = rsqrtf(dot(k, k) + 1e-6f);
        float change = beta * k_scale * (v - decay * k_scale * dot(column, k));
        update(column, k, change, decay);
        s.y[at * SIZE + own] = dot(column, q) * rsqrtf((dot(q, q) + 1e-6f) * SIZE);
        if (window) {
            float *entry = pending + t * 3 * SIZE;
            entry[0] = own_k, entry[SIZE] = change, entry[2 * SIZE] = decay;
        }
    }
    if (!window) store(column, state);
    if (own == 0) s.settled[head] = window ? position : position + s.tokens;
}
