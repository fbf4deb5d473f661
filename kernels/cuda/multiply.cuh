// A warp multiplies ROWS rows by up to TILE tokens: the loop under every matmul and every expert.
// Both are set at compile time, with WARPS, the warps in a block.
//
// Activations stay float32. Each sum has a fixed order, so neither ROWS nor TILE changes a result.
#pragma once
#include "../steps.h"
#include "warp.cuh"
#include "weights.cuh"

static_assert(ROWS * TILE <= WARP, "each lane keeps one result");

// The result that `multiply` returns in this lane, counted from the warp's first row and token.
INLINE int row_of_lane() { return lane_id() % ROWS; }
INLINE int token_of_lane() { return lane_id() / ROWS; }

// input(t) points to token t's row of x, for t < tokens.
template <class Format, class Input>
INLINE float multiply(const uint8_t *data, const Matrix &m, int first_row, Input input, int tokens) {
    const uint8_t *rows[ROWS];
    const float4 *x[TILE];
    for (int r = 0; r < ROWS; r++) rows[r] = data + min(first_row + r, (int)m.rows - 1) * m.row_bytes;
    for (int t = 0; t < TILE; t++) x[t] = (const float4 *)input(min(t, tokens - 1));

    float sums[TILE][ROWS] = {};
    constexpr int UNROLL = TILE == 1 ? 4 : 1;  // one token is bound by latency: keep loads in flight
#pragma unroll UNROLL
    for (int run = lane_id(), runs = m.cols / 8; run < runs; run += WARP) {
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
                sums[t][r] = fmaf(w[r].scale, dot, sums[t][r]);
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
