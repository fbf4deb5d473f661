// A team of warps multiplies ROWS rows by up to TILE tokens: the loop under every matmul and every expert.
// Set at compile time too: the WARPS in a block and in a TEAM, and the STEPS that a lane loads at once.
//
// Activations stay float32. Each sum has a fixed order, which only TEAM changes.
#pragma once
#include "../steps.h"
#include "warp.cuh"
#include "weights.cuh"

static_assert(ROWS * TILE <= WARP, "each lane keeps one result");

// The team's first row within its block's band.
INLINE int row_of_team() { return warp_id() / TEAM * ROWS; }

// The result that this lane keeps, counted from the team's first row and token.
INLINE int row_of_lane() { return lane_id() % ROWS; }
INLINE int token_of_lane() { return lane_id() / ROWS; }
INLINE bool leads_team() { return warp_id() % TEAM == 0; }

// The sum of what `multiply` has given a team's warps. Every thread of the block must call it.
INLINE float team_sum(float share) {
    if (TEAM == 1) return share;
    __shared__ float shares[WARPS][WARP];
    __syncthreads();
    shares[warp_id()][lane_id()] = share;
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < TEAM; i++) sum += shares[warp_id() / TEAM * TEAM + i][lane_id()];
    return sum;
}

// Asks for all of a team's rows at once. The compiler leaves only a few of the loop's own loads in flight.
INLINE void prefetch_rows(const uint8_t *data, const Matrix &m, int first_row) {
    constexpr int SECTOR = 32;
    const uint8_t *start = data + first_row * m.row_bytes;
    int bytes = min(ROWS, (int)m.rows - first_row) * (int)m.row_bytes;
    for (int at = threadIdx.x % (TEAM * WARP) * SECTOR; at < bytes; at += TEAM * WARP * SECTOR)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(start + at));
}

// This warp's share of the columns. input(t) points to token t's row of x, for t < tokens.
template <class Format, class Input>
INLINE float multiply(const uint8_t *data, const Matrix &m, int first_row, Input input, int tokens) {
    const uint8_t *rows[ROWS];
    const float4 *x[TILE];
    for (int r = 0; r < ROWS; r++) rows[r] = data + min(first_row + r, (int)m.rows - 1) * m.row_bytes;
    for (int t = 0; t < TILE; t++) x[t] = (const float4 *)input(min(t, tokens - 1));

    float sums[TILE][ROWS] = {};
    for (int start = threadIdx.x % (TEAM * WARP), runs = m.cols / 8; start < runs; start += STEPS * TEAM * WARP) {
        // One token is bound by latency. With no branch between the steps, their loads are in flight together.
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            int wanted = start + step * TEAM * WARP, run = min(wanted, runs - 1);
            Weights w[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) w[r] = Format::load(rows[r], run);
#pragma unroll
            for (int t = 0; t < TILE; t++) {
                if (t > 0 && t >= tokens) break;
                float4 low = __ldg(x[t] + 2 * run), high = __ldg(x[t] + 2 * run + 1);
                float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
                for (int r = 0; r < ROWS; r++) {
                    float dot = 0;
                    for (int i = 0; i < 8; i++) dot = fmaf(w[r].values[i], values[i], dot);
                    sums[t][r] = fmaf(wanted == run ? w[r].scale : 0, dot, sums[t][r]);
                }
            }
        }
    }

    float result = 0;
#pragma unroll
    for (int t = 0; t < TILE; t++) {
        if (t > 0 && t >= tokens) break;
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            float sum = warp_sum(sums[t][r]);
            if (lane_id() == t * ROWS + r) result = sum;
        }
    }
    return result;
}
