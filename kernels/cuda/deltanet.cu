// The gated delta rule, for heads of SIZE. A head's state is [key dimension, value dimension], and its
// columns do not interact: the four lanes of a quad keep two of them in registers, a quarter of the rows each.
#include "../steps.h"
#include "warp.cuh"

constexpr int THREADS = 2 * SIZE, QUADS = SIZE / 4, OWN_QUADS = QUADS / 4, BATCH = 16;

// What the threads share of one token. Tokens are loaded in batches, which keeps memory out of the recurrence.
struct Token {
    float4 q[QUADS], k[QUADS], v[QUADS];
    float q_scale, k_scale, beta, decay;
};

INLINE float dot(float4 a, float4 b, float sum) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum)))); }

struct Columns {
    float4 rows[2][OWN_QUADS];

    // The product of each column with x.
    __device__ __forceinline__ float2 read(const float4 *x) const {
        float sums[2][2] = {};
#pragma unroll
        for (int i = 0; i < OWN_QUADS; i++)
            for (int c = 0; c < 2; c++) sums[c][i % 2] = dot(rows[c][i], x[4 * i + threadIdx.x % 4], sums[c][i % 2]);
        float2 sum = {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
        for (int distance = 1; distance < 4; distance *= 2)
            sum.x += __shfl_xor_sync(ALL_LANES, sum.x, distance), sum.y += __shfl_xor_sync(ALL_LANES, sum.y, distance);
        return sum;
    }

    __device__ __forceinline__ void update(const float4 *k, float2 change, float decay) {
#pragma unroll
        for (int i = 0; i < OWN_QUADS; i++)
            for (int c = 0; c < 2; c++) {
                float4 key = k[4 * i + threadIdx.x % 4], &r = rows[c][i];
                float by = c ? change.y : change.x;
                r = {fmaf(key.x, by, r.x * decay), fmaf(key.y, by, r.y * decay), fmaf(key.z, by, r.z * decay), fmaf(key.w, by, r.w * decay)};
            }
    }

    __device__ __forceinline__ void load(const float4 *state) {
#pragma unroll
        for (int i = 0; i < 2 * OWN_QUADS; i++) rows[i % 2][i / 2] = state[i * THREADS + threadIdx.x];
    }

    __device__ __forceinline__ void store(float4 *state) const {
#pragma unroll
        for (int i = 0; i < 2 * OWN_QUADS; i++) state[i * THREADS + threadIdx.x] = rows[i % 2][i / 2];
    }
};

// By one warp.
INLINE void load_token(Token &token, const DeltaNet &s, int64_t t) {
    int head = blockIdx.x, key_head = head % (int)s.key_heads, i = lane_id();
    const float4 *qkv = (const float4 *)s.qkv + t * (2 * s.key_heads + s.value_heads) * QUADS + i;
    float alpha = s.alpha[t * s.value_heads + head] + s.bias[head], beta = s.beta[t * s.value_heads + head];
    float4 q = {}, k = {};
    if (i < QUADS) {
        q = __ldg(qkv + key_head * QUADS), k = __ldg(qkv + (s.key_heads + key_head) * QUADS);
        token.v[i] = __ldg(qkv + (2 * s.key_heads + head) * QUADS), token.q[i] = q, token.k[i] = k;
    }
    float q_squared = warp_sum(dot(q, q, 0)), k_squared = warp_sum(dot(k, k, 0));
    if (i) return;
    token.q_scale = rsqrtf((q_squared + 1e-6f) * SIZE), token.k_scale = rsqrtf(k_squared + 1e-6f);
    token.beta = sigmoid(beta), token.decay = expf(s.rates[head] * (alpha > 20 ? alpha : log1pf(expf(alpha))));
}

// Grid: value heads.
KERNEL __launch_bounds__(THREADS) deltanet(DeltaNet s) {
    __shared__ Token batch[BATCH];
    int head = blockIdx.x, pair = threadIdx.x / 4, position = *s.position;
    float4 *state = (float4 *)s.state + head * SIZE * QUADS;
    float *pending = s.pending + head * MAX_WINDOW * 3 * SIZE;
    bool window = s.tokens <= MAX_WINDOW;

    Columns columns = {};
    if (position) columns.load(state);
    int kept = position ? min(position - s.settled[head], (int)MAX_WINDOW) : 0;
    for (int i = 0; i < kept; i++) {
        const float *entry = pending + i * 3 * SIZE;
        columns.update((const float4 *)entry, ((const float2 *)(entry + SIZE))[pair], entry[2 * SIZE]);
    }
    if (window) columns.store(state);

    for (int first = 0; first < s.tokens; first += BATCH) {
        int count = min(BATCH, (int)s.tokens - first);
        if (first) __syncthreads();
        for (int t = warp_id(); t < count; t += THREADS / WARP) load_token(batch[t], s, first + t);
        __syncthreads();
        for (int t = 0; t < count; t++) {
            const Token &token = batch[t];
            float2 v = ((const float2 *)token.v)[pair], known = columns.read(token.k);
            float rate = token.beta * token.k_scale, trust = -token.decay * token.k_scale;
            float2 change = {rate * fmaf(trust, known.x, v.x), rate * fmaf(trust, known.y, v.y)};
            columns.update(token.k, change, token.decay);
            float2 y = columns.read(token.q);
            if (threadIdx.x % 4) continue;
            ((float2 *)s.y)[((first + t) * s.value_heads + head) * (SIZE / 2) + pair] = {y.x * token.q_scale, y.y * token.q_scale};
            if (window) {
                float2 *entry = (float2 *)(pending + t * 3 * SIZE) + pair;
                entry[0] = ((const float2 *)token.k)[pair], entry[SIZE / 2] = change, entry[SIZE].x = token.decay;
            }
        }
    }
    if (!window) columns.store(state);
    if (threadIdx.x == 0) s.settled[head] = window ? position : position + s.tokens;
}
