// Sparse attention's indexer: which blocks of positions each token attends to.
// THREADS, the threads in a block of each kernel, is set at compile time.
#include "../recent.h"
#include "rope.cuh"
#include "warp.cuh"

static_assert(THREADS >= MAX_HEAD_SIZE, "a thread per dimension");

INLINE Recent keys_of(const Select &s) { return {s.k, s.recent, *s.position, (int)s.tokens, (int)s.ring, (int)s.size}; }
INLINE int complete_blocks(const Select &s, int token) { return (*s.position + token + 1) / (int)s.selection.block_size; }

// Grid: tokens. Rotates the queries, and makes the key of the block that this token completes.
KERNEL prepare(Select s) {
    __shared__ float normed[MAX_HEAD_SIZE];
    Recent keys = keys_of(s);
    int i = threadIdx.x, size = s.size, block_size = s.selection.block_size, position = keys.start + blockIdx.x;
    if (i < size) {
        Rotation rotate(s.rope, position, i);
        for (int64_t head = blockIdx.x * s.heads; head < (blockIdx.x + 1) * s.heads; head++)
            s.rotated_q[head * size + i] = rotate(s.q + head * size);
    }
    if ((position + 1) % block_size) return;

    int first = position + 1 - block_size;
    float mean = 0;
    for (int p = first; p <= position && i < size; p++) mean += recent_at(&keys, p)[i] / block_size;
    float factor = rsqrtf(block_sum(mean * mean) / size + (float)s.eps);
    if (i < size) normed[i] = mean * factor * s.key_norm[i];
    __syncthreads();
    if (i < size) s.block_keys[(int64_t)(first / block_size) * size + i] = Rotation(s.rope, first, i)(normed);
}

// Grid: (any number of slices, tokens), a warp per block of positions. It keeps the recent keys too.
KERNEL score(Select s) {
    if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x < s.size) {
        Recent keys = keys_of(s);
        remember(&keys, threadIdx.x, threadIdx.x + 1);
    }
    int blocks = complete_blocks(s, blockIdx.y), quads = s.size / 4;
    if (blocks <= s.selection.budget) return;  // attention then takes every position
    for (int block = blockIdx.x * THREADS / WARP + warp_id(); block < blocks; block += gridDim.x * THREADS / WARP) {
        const float4 *key = (const float4 *)s.block_keys + (int64_t)block * quads;
        float sum = 0;
        for (int head = 0; head < s.heads; head++) {
            const float4 *q = (const float4 *)s.rotated_q + (blockIdx.y * s.heads + head) * quads;
            float match = 0;
            for (int i = lane_id(); i < quads; i += WARP) {
                float4 a = __ldg(q + i), b = __ldg(key + i);
                match += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
            }
            match = warp_sum(match);
            sum += match > 0 ? match : 0;
        }
        if (lane_id() == 0) s.scores[blockIdx.y * s.max_blocks + block] = sum;
    }
}

// Grid: tokens. Scores are never negative, so they are ordered as their bits are.
KERNEL choose(Select s) {
    __shared__ int counts[WARP], above[THREADS], tied[THREADS];
    int blocks = complete_blocks(s, blockIdx.x), budget = s.selection.budget;
    if (blocks <= budget) return;
    const uint32_t *scores = (const uint32_t *)s.scores + blockIdx.x * s.max_blocks;
    if (threadIdx.x < WARP) counts[threadIdx.x] = 0;
    __syncthreads();

    uint32_t cut = 0;  // the lowest score that is selected, found bit by bit
    for (int bit = 30; bit >= 0; bit--) {
        int count = 0;
        for (int block = threadIdx.x; block < blocks; block += THREADS) count += scores[block] >= (cut | 1u << bit);
        count = warp_sum(count);
        if (lane_id() == 0) atomicAdd(&counts[bit], count);
        __syncthreads();
        if (counts[bit] >= budget) cut |= 1u << bit;
    }

    // Each thread lists the winners of one range, after those of the ranges before it.
    int range = (blocks + THREADS - 1) / THREADS, begin = threadIdx.x * range, end = min(begin + range, blocks);
    int own_above = 0, own_tied = 0;
    for (int block = begin; block < end; block++) own_above += scores[block] > cut, own_tied += scores[block] == cut;
    above[threadIdx.x] = own_above, tied[threadIdx.x] = own_tied;
    __syncthreads();
    int above_before = 0, tied_before = 0, ties = budget;
    for (int other = 0; other < THREADS; other++) {
        ties -= above[other];
        if (other < threadIdx.x) above_before += above[other], tied_before += tied[other];
    }
    int32_t *chosen = s.selection.blocks + (int64_t)blockIdx.x * (budget + 1);
    for (int block = begin, at = above_before + min(tied_before, ties); block < end; block++)
        if (scores[block] > cut || (scores[block] == cut && tied_before++ < ties)) chosen[at++] = block;
    if (threadIdx.x == 0) chosen[budget] = blocks;
}
