// Reductions over a warp. Every lane gets the result.
#pragma once
#include "../scalars.h"

#define KERNEL extern "C" __global__ void
#define INFINITE __int_as_float(0x7f800000)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

INLINE int lane_id() { return threadIdx.x % WARP; }
INLINE int warp_id() { return threadIdx.x / WARP; }

INLINE float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <class Value>
INLINE Value warp_max(Value value) {
    for (int distance = WARP / 2; distance; distance /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}
