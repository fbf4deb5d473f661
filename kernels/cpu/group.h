// The unit of integer arithmetic: 128 neighbouring values of a row, as 8 lanes of 16.
//
// Each lane has its own scale. codes[j] holds values 4j..4j+3 of every lane, so four multiply-adds
// give all eight integer sums with no shuffle. Those sums are exact, which is why neither the
// number of tokens nor the tiling can change a result.
#pragma once
#include "simd.h"

typedef int16_t i16x16 __attribute__((vector_size(32)));
typedef uint16_t u16x16 __attribute__((vector_size(32)));

enum { GROUP = 128, LANE = 16 };

// Lanes 0-3 are the first halves of the group's four 32-blocks, and 4-7 the second halves:
// the order in which AVX2's shuffles leave them.
INLINE int lane_of(int column) { return column / LANE % 2 * 4 + column % GROUP / 32; }

// As Run in formats/run.h: the codes are unsigned.
typedef struct {
    u32x8 codes[4];
    f32x8 scales, offsets;
} WeightGroup;

typedef struct {
    i32x8 codes[4];  // in [-127, 127]
    f32x8 scales;
    i32x8 bias;  // -128 * the lane's sum
} InputGroup;

// What the weights' zero, a power of two, takes from each lane's sum.
INLINE i32x8 bias_for(const InputGroup *x, int zero) { return zero ? x->bias >> __builtin_ctz(128 / zero) : (i32x8){0}; }

// dot_lanes gives each lane's sum of (code - zero) * input, for codes of `bits` bits.

#if defined(__AVX512VNNI__)

INLINE i32x8 dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    __m256i sums = (__m256i)bias_for(x, zero);
    for (int j = 0; j < 4; j++) sums = _mm256_dpbusd_epi32(sums, (__m256i)w->codes[j], (__m256i)x->codes[j]);
    return (i32x8)sums;
}

#elif defined(__AVX2__)

INLINE i32x8 add_pairs(__m256i pairs) { return (i32x8)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// With 8-bit codes, a pair of products fits 16 bits only once the weights' signs have moved to the inputs.
INLINE i32x8 dot_wide_lanes(const WeightGroup *w, const InputGroup *x) {
    i32x8 sums = {0};
    for (int j = 0; j < 4; j++) {
        __m256i codes = (__m256i)(w->codes[j] ^ 0x80808080);
        sums += add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8((__m256i)x->codes[j], codes)));
    }
    return sums;
}

INLINE i32x8 dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    if (bits == 8) return dot_wide_lanes(w, x);
    int fitting = min(4, 1 << (7 - bits));  // how many pairs of products 16 bits hold
    i32x8 sums = bias_for(x, zero);
    for (int first = 0; first < 4; first += fitting) {
        i16x16 pairs = {0};
        for (int j = first; j < first + fitting; j++)
            pairs += (i16x16)_mm256_maddubs_epi16((__m256i)w->codes[j], (__m256i)x->codes[j]);
        sums += add_pairs((__m256i)pairs);
    }
    return sums;
}

#else

INLINE i32x8 dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    i32x8 sums = {0};
    for (int j = 0; j < 4; j++) {
        u16x16 a = (u16x16)w->codes[j], b = (u16x16)x->codes[j];
        i16x16 even = ((i16x16)(a & 255) - (int16_t)zero) * ((i16x16)(b << 8) >> 8);
        i16x16 odd = ((i16x16)(a >> 8) - (int16_t)zero) * ((i16x16)b >> 8);
        i32x8 pairs = (i32x8)(even + odd);
        sums += ((i32x8)((u32x8)pairs << 16) >> 16) + (pairs >> 16);
    }
    return sums;
}

#endif
