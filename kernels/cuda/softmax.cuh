// A warp's running softmax for ROWS queries, over tiles of TILE cells. Queries and weights are multiplied as TERMS terms of fp16.
#pragma once
#include "runs.cuh"

constexpr int ROWS = 16, TILE = 16;

// It is finite, so that a query that has seen no position yet fades without a NaN.
constexpr float LOWEST = -1e30f;

INLINE uint32_t term_of(float low, float high, int term) {
    if (term) low -= half_to_float(float_to_half(low)), high -= half_to_float(float_to_half(high));
    return pack_halves(low, high);
}

INLINE int quad_id() { return lane_id() / 4; }

// Lane i knows where the tile's i-th cell is.
INLINE const uint8_t *cell_at(const uint8_t *own_cell, int i) { return (const uint8_t *)__shfl_sync(ALL_LANES, (uint64_t)own_cell, i); }

// A lane's part of a warp's sums, for rows quad_id() and quad_id() + 8: its two halves.
template <int VALUE_STEPS, int TERMS, bool HIDES>
struct Softmax {
    float largest[2] = {LOWEST, LOWEST}, total[2] = {};
    float mix[VALUE_STEPS][RUN][4] = {};  // [step][i][2 * half + j] is number i of run 8 * step + 2 * (lane % 4) + j

    // Turns scores into weights. Those before `hidden[half]`, and from `visible[half]` on, get none.
    __device__ __forceinline__ void absorb(float (&scores)[2][4], float scale, const int (&hidden)[2], const int (&visible)[2]) {
        float fade[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float top = largest[half];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                int at = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
                score = at < visible[half] && (!HIDES || at >= hidden[half]) ? score * scale : -INFINITE;
                top = max(top, score);
            }
            for (int distance = 1; distance < 4; distance *= 2) top = max(top, __shfl_xor_sync(ALL_LANES, top, distance));
            fade[half] = expf(largest[half] - top), largest[half] = top, total[half] *= fade[half];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                total[half] += score = expf(score - top);
            }
        }
        if (__all_sync(ALL_LANES, fade[0] == 1 && fade[1] == 1)) return;
#pragma unroll
        for (int i = 0; i < VALUE_STEPS * RUN * 4; i++) mix[i / 4 / RUN][i / 4 % RUN][i % 4] *= fade[i % 4 / 2];
    }

    template <class Reader>
    __device__ __forceinline__ void add_values(const float (&weights)[2][4], const uint8_t *own_cell, int part) {
#pragma unroll
        for (int octet = 0; octet < 2; octet++) {
            const float *w = weights[octet];
            int first = 8 * octet + lane_id() % 4 * 2;
            Reader even(cell_at(own_cell, first), VALUE, part), odd(cell_at(own_cell, first + 1), VALUE, part);
#pragma unroll
            for (int step = 0; step < VALUE_STEPS; step++) {
                Run a = even(8 * step, quad_id()), b = odd(8 * step, quad_id());
#pragma unroll
                for (int i = 0; i < RUN; i++) {
                    uint32_t both = __byte_perm(a.pairs[i / 2], b.pairs[i / 2], i % 2 ? 0x7632 : 0x5410);
#pragma unroll
                    for (int term = 0; term < TERMS; term++) mma(mix[step][i], term_of(w[0], w[1], term), term_of(w[2], w[3], term), both);
                }
            }
        }
    }

    // Every lane of the warp must call it.
    __device__ __forceinline__ float row_total(int half) const {
        float sum = total[half];
        for (int distance = 1; distance < 4; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        return sum;
    }
};

// One split's sums for one query, before the division.
template <int SIZE>
struct SplitSums {
    float mix[SIZE], largest, total;
};

// Joins COUNT dimensions from `first` on. The splits take `turn` of the `cells` at a time, so the last ones may have had none.
template <int SPLITS, int COUNT, int SIZE>
INLINE SplitSums<COUNT> joined(const SplitSums<SIZE> *splits, int turn, int cells, int first) {
    SplitSums<COUNT> all = {{}, LOWEST, 0}, own[SPLITS];
#pragma unroll
    for (int split = 0; split < SPLITS; split++) {
        bool used = split * turn < cells;
        for (int i = 0; i < COUNT; i++) own[split].mix[i] = used ? splits[split].mix[first + i] : 0;
        own[split].total = used ? splits[split].total : 0;
        all.largest = max(all.largest, own[split].largest = used ? splits[split].largest : LOWEST);
    }
#pragma unroll
    for (int split = 0; split < SPLITS; split++) {
        float fade = expf(own[split].largest - all.largest);
        for (int i = 0; i < COUNT; i++) all.mix[i] = fmaf(fade, own[split].mix[i], all.mix[i]);
        all.total = fmaf(fade, own[split].total, all.total);
    }
    return all;
}
