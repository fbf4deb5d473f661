// The unit of integer arithmetic: 128 neighbouring values of a row, as 8 lanes of 16.
//
// Each lane has its own scale. codes[j] holds values 4j..4j+3 of every lane, so four multiply-adds
// give all eight integer sums with no shuffle. Those sums are exact, which is why neither the
// number of tokens nor the tiling can change a result.
#pragma once
#include "simd.h"

enum { GROUP = 128, LANE = 16 };

// Lanes 0-3 are the first halves of the group's four 32-blocks, and 4-7 the second halves:
// the order in which AVX2's shuffles leave them.
INLINE int lane_of(int column) { return column / LANE % 2 * 4 + column % GROUP / 32; }

typedef struct {
    i32x8 codes[4];
    f32x8 scales;
} WeightGroup;

typedef struct {
    i32x8 codes[4];  // in [-127, 127]
    f32x8 scales;
    i32x8 bias;  // -128 * the lane's sum, which undoes making the weights unsigned
} InputGroup;

#if defined(__AVX512VNNI__)

INLINE i32x8 dot_lanes(const WeightGroup *w, const InputGroup *x) {
    __m256i sums = (__m256i)x->bias;
    for (int j = 0; j < 4; j++)
        sums = _mm256_dpbusd_epi32(sums, (__m256i)w->codes[j] ^ _mm256_set1_epi8(-128), (__m256i)x->codes[j]);
    return (i32x8)sums;
}

#elif defined(__AVX2__)

// The weights' signs move to the inputs; a pair of products then fits 16 bits.
INLINE i32x8 dot_lanes(const WeightGroup *w, const InputGroup *x) {
    i32x8 sums = {0};
    for (int j = 0; j < 4; j++) {
        __m256i codes = (__m256i)w->codes[j];
        __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8((__m256i)x->codes[j], codes));
        sums += (i32x8)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    return sums;
}

#else

typedef int16_t i16x16 __attribute__((vector_size(32)));
typedef uint16_t u16x16 __attribute__((vector_size(32)));

INLINE i16x16 even_bytes(i32x8 v) { return (i16x16)((u16x16)v << 8) >> 8; }
INLINE i16x16 odd_bytes(i32x8 v) { return (i16x16)v >> 8; }

INLINE i32x8 dot_lanes(const WeightGroup *w, const InputGroup *x) {
    i32x8 sums = {0};
    for (int j = 0; j < 4; j++) {
        i32x8 a = w->codes[j], b = x->codes[j];
        i32x8 pairs = (i32x8)(even_bytes(a) * even_bytes(b) + odd_bytes(a) * odd_bytes(b));
        sums += ((i32x8)((u32x8)pairs << 16) >> 16) + (pairs >> 16);
    }
    return sums;
}

#endif
