// Each of a block's WARPS multiplies two strips of 16 rows by up to TILE tokens on tensor cores: the loop under a
// prompt's matrices. Operands are rounded to fp16, and sums are float32, in an order that neither number changes.
//
// In an mma, the four lanes of a quad hold different columns of one row, or of one token. Any order of
// columns gives the same product, so each lane takes 16 neighbours, and weights go from their
// blocks to the operands without passing through shared memory.
#pragma once
#define SCATTERED_LOADS  // Each of a warp's loads touches eight rows, which scalars.h allows for.
#include "../steps.h"
#include "operands.cuh"
#include "warp.cuh"

constexpr int DEPTH = 64, OCTETS = TILE / 8, OCTETS_TOGETHER = 4;

// The next step's weights are loaded before this step's products, unless the sums leave no registers for that.
constexpr bool LOADS_AHEAD = TILE <= 64;

// Activations are divided by this on their way to fp16, so that outliers up to a million fit.
constexpr float HEADROOM = 16;

struct Products {
    float sums[2][OCTETS][4];

    // Calls visit(token, sums) for this lane's tokens. The sums are of its two rows in the first strip, and then in the second.
    template <class Visit>
    __device__ __forceinline__ void each(int tokens, Visit visit) const {
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++) {
            const float *first = sums[0][i / 2] + i % 2, *second = sums[1][i / 2] + i % 2;
            int token = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
            if (token < tokens) visit(token, float4{first[0], first[2], second[0], second[2]} * splat(HEADROOM));
        }
    }
};

// A lane's two rows of a strip, from `first` on. Those past the matrix's end repeat its last.
template <class Format>
struct Strip {
    const uint8_t *rows[2];
    Operand<Format> loaded[2];

    __device__ __forceinline__ Strip(const uint8_t *data, const Matrix &m, int first) {
        for (int half = 0; half < 2; half++) rows[half] = data + min(first + half, (int)m.rows - 1) * m.row_bytes;
    }

    __device__ __forceinline__ void load(int column, int cols) {
        for (int half = 0; half < 2; half++) loaded[half].load(rows[half], min(column / 16u + threadIdx.x % 4, cols / 16u - 1) * 2);
    }
};

// One step's activations are multiplied while the next one's are stored. The padding keeps two tokens in different banks.
typedef uint4 Staged[2][TILE][DEPTH / 8 + 1];

// A thread's share of a step's activations, on their way to shared memory. Columns past the row's end become zeros.
struct Inputs {
    static constexpr int QUADS = DEPTH / 4, STRIDE = WARPS * WARP / QUADS, COUNT = TILE / STRIDE;
    const float4 *x;
    unsigned starts[COUNT];
    float4 loaded[COUNT] = {};
    int tokens, cols;

    // row_of(t) numbers the row of x that the tile's token t has.
    template <class RowOf>
    __device__ __forceinline__ Inputs(const float *x, RowOf row_of, int tokens, int cols) : x((const float4 *)x), tokens(tokens), cols(cols) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) starts[i] = row_of(min(i * STRIDE + (int)threadIdx.x / QUADS, tokens - 1)) * (cols / 4u);
    }

    __device__ __forceinline__ void load(int column) {
        const float4 *own = (const float4 *)opaque((const uint8_t *)(x + min(column / 4u + threadIdx.x % QUADS, cols / 4u - 1)));
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (i * STRIDE < tokens) loaded[i] = __ldg(own + starts[i]);
    }

    __device__ __forceinline__ void store(uint4 (&staged)[TILE][DEPTH / 8 + 1], int column) const {
        float factor = column + threadIdx.x % QUADS * 4 < cols ? 1 / HEADROOM : 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float4 v = loaded[i] * splat(factor);
            ((uint2 *)staged[i * STRIDE + threadIdx.x / QUADS])[threadIdx.x % QUADS] = {pack_halves(v.x, v.y), pack_halves(v.z, v.w)};
        }
    }
};

// Every thread of the block must call it. A warp that `is_idle` only helps to stage.
template <class First, class Second>
INLINE Products gemm(Staged &staged, Strip<First> first, Strip<Second> second, Inputs inputs, bool is_idle) {
    Products products = {};
    int cols = inputs.cols, tokens = is_idle ? 0 : inputs.tokens;
    inputs.load(0);
    if (LOADS_AHEAD) first.load(0, cols), second.load(0, cols);
    __syncthreads();  // Another warp may still be reading the last tile.
    for (int column = 0, turn = 0; column < cols; column += DEPTH, turn ^= 1) {
        if (!LOADS_AHEAD) first.load(column, cols), second.load(column, cols);
        inputs.store(staged[turn], column);
        inputs.load(column + DEPTH);
        Halves w[2][2] = {{first.loaded[0].rounded(), first.loaded[1].rounded()}, {second.loaded[0].rounded(), second.loaded[1].rounded()}};
        if (LOADS_AHEAD) first.load(column + DEPTH, cols), second.load(column + DEPTH, cols);
        __syncthreads();
#pragma unroll
        for (int group = 0; group < OCTETS; group += OCTETS_TOGETHER) {
            if (group * 8 >= tokens) break;
#pragma unroll
            for (int run = 0; run < 2; run++)
#pragma unroll
                for (int octet = group; octet < group + OCTETS_TOGETHER; octet++) {
                    uint4 x = staged[turn][octet * 8 + lane_id() / 4][lane_id() % 4 * 2 + run];
#pragma unroll
                    for (int strip = 0; strip < 2; strip++) {
                        const uint32_t *upper = w[strip][0].pairs + 4 * run, *lower = w[strip][1].pairs + 4 * run;
                        double_mma(products.sums[strip][octet], upper, lower, x.x, x.y);
                        double_mma(products.sums[strip][octet], upper + 2, lower + 2, x.z, x.w);
                    }
                }
        }
    }
    return products;
}
