// Causal attention over an fp16 cache. Keys and values are [kv_heads, capacity, HEAD_SIZE].
// HEAD_SIZE and WARPS, the warps in a block of `attend`, are set at compile time.
#include "rope.cuh"
#include "warp.cuh"

constexpr int PAIRS = HEAD_SIZE / 2, PAIRS_PER_LANE = (PAIRS + WARP - 1) / WARP;

INLINE float2 unpack_halves(uint32_t v) { return make_float2(half_to_float(v), half_to_float(v >> 16)); }

// Grid: (heads, tokens), a thread per dimension. The first kv_heads blocks fill the cache too.
KERNEL rotate_and_store(Attention s) {
    int head = blockIdx.x, token = blockIdx.y, i = threadIdx.x, position = *s.position + token;
    Rotation rotate(s.rope, position, i);
    int64_t query = (token * s.heads + head) * HEAD_SIZE;
    s.rotated_q[query + i] = rotate(s.q + query);
    if (head >= s.kv_heads) return;
    int64_t source = (token * s.kv_heads + head) * HEAD_SIZE, cell = (head * s.capacity + position) * HEAD_SIZE;
    s.keys[cell + i] = float_to_half(rotate(s.k + source));
    s.values[cell + i] = float_to_half(s.v[source + i]);
}

// The position that is a token's n-th to attend to.
INLINE int selected_position(const Selection &selection, int token, int n) {
    int size = selection.block_size;
    return selection.blocks[token * (selection.budget + 1) + n / size] * size + n % size;
}

INLINE float dot_key(const float *q, const uint4 *key) {
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < HEAD_SIZE / 8; i++) {
        uint4 eight = __ldg(key + i);
        uint32_t words[4] = {eight.x, eight.y, eight.z, eight.w};
        for (int j = 0; j < 4; j++) {
            float2 k = unpack_halves(words[j]);
            sum = fmaf(q[8 * i + 2 * j], k.x, fmaf(q[8 * i + 2 * j + 1], k.y, sum));
        }
    }
    return sum;
}

// Grid: (heads, tokens). Warps take tiles of 32 positions in turn, each with a running softmax:
// a lane is a position for the scores, and a pair of dimensions for the values.
KERNEL __launch_bounds__(WARPS * WARP) attend(Attention s) {
    __shared__ float q[HEAD_SIZE], mixes[WARPS][HEAD_SIZE], largests[WARPS], totals[WARPS];
    int position = *s.position + blockIdx.y, length = attended_positions(&s.selection, position);
    int64_t query = (blockIdx.y * s.heads + blockIdx.x) * HEAD_SIZE;
    int64_t cache = blockIdx.x / ((int)s.heads / (int)s.kv_heads) * s.capacity * HEAD_SIZE;
    for (int i = threadIdx.x; i < HEAD_SIZE; i += blockDim.x) q[i] = s.rotated_q[query + i] * (float)s.scale;
    __syncthreads();

    float largest = -INFINITE, total = 0;
    float2 mix[PAIRS_PER_LANE] = {};
    for (int first = warp_id() * WARP; first < length; first += WARPS * WARP) {
        // A lane past the end repeats the last position with a weight of 0, which keeps the loops free of branches.
        int n = min(first + lane_id(), length - 1);
        int64_t cell = cache + (int64_t)(length <= position ? selected_position(s.selection, blockIdx.y, n) : n) * HEAD_SIZE;
        float score = first + lane_id() < length ? dot_key(q, (const uint4 *)(s.keys + cell)) : -INFINITE;
        float top = max(largest, warp_max(score)), fade = expf(largest - top), weight = expf(score - top);
        largest = top;
        total = fmaf(total, fade, weight);
#pragma unroll
        for (int j = 0; j < PAIRS_PER_LANE; j++) {
            int pair = min(j * WARP + lane_id(), PAIRS - 1);
            mix[j].x *= fade, mix[j].y *= fade;
#pragma unroll
            for (int p = 0; p < WARP; p++) {
                const uint32_t *values = (const uint32_t *)(s.values + __shfl_sync(ALL_LANES, cell, p));
                float2 value = unpack_halves(__ldg(values + pair));
                float w = __shfl_sync(ALL_LANES, weight, p);
                mix[j] = make_float2(fmaf(w, value.x, mix[j].x), fmaf(w, value.y, mix[j].y));
            }
        }
    }

    total = warp_sum(total);
    if (lane_id() == 0) largests[warp_id()] = largest, totals[warp_id()] = total;
#pragma unroll
    for (int j = 0; j < PAIRS_PER_LANE; j++) {
        int pair = j * WARP + lane_id();
        if (pair < PAIRS) mixes[warp_id()][2 * pair] = mix[j].x, mixes[warp_id()][2 * pair + 1] = mix[j].y;
    }
    __syncthreads();

    for (int i = threadIdx.x; i < HEAD_SIZE; i += blockDim.x) {
        float top = -INFINITE, sum = 0, weights = 0;
        for (int w = 0; w < WARPS; w++) top = max(top, largests[w]);
        for (int w = 0; w < WARPS; w++) {
            float fade = expf(largests[w] - top);
            sum = fmaf(fade, mixes[w][i], sum);
            weights = fmaf(fade, totals[w], weights);
        }
        s.y[query + i] = sum / weights;
    }
}
