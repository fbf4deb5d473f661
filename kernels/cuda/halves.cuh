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

// Does that for two such sets of columns, which newer GPUs take in one instruction.
INLINE void double_mma(float (&sums)[4], const uint32_t *a_upper, const uint32_t *a_lower, uint32_t first_b, uint32_t second_b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1]), "r"(first_b), "r"(second_b));
#else
    mma(sums, a_upper[0], a_lower[0], first_b), mma(sums, a_upper[1], a_lower[1], second_b);
#endif
}

// Returns (code - zero) * scale for one pair of eight codes. Under the high byte 0x64, a code makes the fp16 number 1024 + code.
INLINE uint32_t scaled_codes(uint64_t codes, int pair, int zero, uint32_t scales) {
    uint32_t raised = __byte_perm(codes >> pair / 2 * 32, 0x64, pair % 2 ? 0x4342 : 0x4140);
    return multiply_halves(subtract_halves(raised, 0x10001 * (0x6400 + zero)), scales);
}
