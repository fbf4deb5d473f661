// Cached keys and values are read in runs of 8 numbers, as an mma's operands.
#pragma once
#include "../steps.h"
#include "halves.cuh"
#include "warp.cuh"

enum Side { KEY, VALUE };
constexpr int RUN = 8, RUNS_PER_GROUP = KV_GROUP / RUN;

struct alignas(16) Run {
    uint32_t pairs[RUN / 2];  // Each word holds two fp16.
};

INLINE Run f16_run(const uint8_t *numbers, int run) {
    uint4 halves = __ldg((const uint4 *)numbers + run);
    return {{halves.x, halves.y, halves.z, halves.w}};
}

// The scale is the low half of its word.
INLINE Run int8_run(const uint8_t *codes, uint32_t scale) {
    uint64_t bytes = load_u64(codes, 8) ^ 0x8080808080808080;
    scale = __byte_perm(scale, 0, 0x1010);
    Run result;
#pragma unroll
    for (int i = 0; i < RUN / 2; i++) result.pairs[i] = scaled_codes(bytes, i, 128, scale);
    return result;
}
