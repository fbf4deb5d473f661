// Pairs of fp16 in one word, and their products on tensor cores.
#pragma once
#include "../scalars.h"

INLINE uint32_t pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return float_to_half(low) | (uint32_t)float_to_half(high) << 16;
#endif
}

INLINE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE uint32_t multiply_halves(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// sums [16, 8] += a [16, 8] times the transpose of b [8, 8]. Lane 4 * r + c has columns 2 * c and 2 * c + 1
// of row r of each, and of row r + 8 in `a_lower` and the last two sums.
INLINE void mma(float (&sums)[4], uint32_t a_upper, uint32_t a_lower, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a_upper), "r"(a_lower), "r"(b));
}
