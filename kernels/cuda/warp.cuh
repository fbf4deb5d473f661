// What all kernels share: reductions, whose result every thread gets, and activations.
#pragma once
#include "../scalars.h"

#define KERNEL extern "C" __global__ void
#define INFINITE __int_as_float(0x7f800000)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

INLINE int lane_id() { return threadIdx.x % WARP; }
INLINE int warp_id() { return threadIdx.x / WARP; }

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

INLINE float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Over a block of whole warps. Call it once per kernel.
INLINE float block_sum(float value) {
    __shared__ float partial[WARP];
    value = warp_sum(value);
    if (lane_id() == 0) partial[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < blockDim.x / WARP ? partial[lane_id()] : 0);
}

template <class Value>
INLINE Value warp_max(Value value) {
    for (int distance = WARP / 2; distance; distance /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}
