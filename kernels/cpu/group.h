// The unit of integer arithmetic: neighbouring values of a row, 16 to each lane of the widest vector.
//
// Each lane has its own scale. codes[j] holds values 4j..4j+3 of every lane, so four multiply-adds
// give all lanes' integer sums with no shuffle. Those sums are exact, which is why neither the
// number of tokens nor the tiling can change a result.
#pragma once
#include "simd.h"

#if defined(__AVX512VBMI__) && defined(__AVX512VNNI__)
#define LANES 16
#define MM(name) _mm512_##name
typedef __m512i Raw;
#elif defined(__AVX2__)
#define LANES 8
#define MM(name) _mm256_##name
typedef __m256i Raw;
#else
#define LANES 8
#endif

enum { LANE = 16, GROUP = LANES * LANE };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));

// Of each eight lanes, 0-3 are the first halves of four 32-blocks, and 4-7 the second halves:
// the order in which x86's shuffles leave them.
INLINE int lane_of(int column) { return column % GROUP / 128 * 8 + column / LANE % 2 * 4 + column % 128 / 32; }

// As Run in formats/run.h: the codes are unsigned. Those of 8 bits are xored with FLIPPED.
typedef struct {
    Words codes[4];
    Floats scales, offsets;
} WeightGroup;

typedef struct {
    Ints codes[4];  // in [-127, 127]
    Floats scales;
    Ints bias;  // -128 * the lane's sum
} InputGroup;

INLINE Floats to_floats(Words integers) { return __builtin_convertvector((Ints)integers, Floats); }

#if LANES == 16
INLINE Floats fmadd_lanes(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE f32x8 fold_lanes(Floats v) { return _mm512_castps512_ps256(v) + (f32x8)_mm512_extractf64x4_pd((__m512d)v, 1); }
#else
INLINE Floats fmadd_lanes(Floats a, Floats b, Floats c) { return fmadd(a, b, c); }
INLINE f32x8 fold_lanes(Floats v) { return v; }
#endif

// What the weights' zero, a power of two, takes from each lane's sum.
INLINE Ints bias_for(const InputGroup *x, int zero) { return zero ? x->bias >> __builtin_ctz(128 / zero) : (Ints){0}; }

// dot_lanes gives each lane's sum of (code - zero) * input, for codes of `bits` bits.

#if LANES == 16

#define FLIPPED 0u

INLINE Ints dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    Raw sums = (Raw)bias_for(x, zero);
    for (int j = 0; j < 4; j++) sums = _mm512_dpbusd_epi32(sums, (Raw)w->codes[j], (Raw)x->codes[j]);
    return (Ints)sums;
}

#elif defined(__AVX2__)

#define FLIPPED 0x80808080u

INLINE Ints add_pairs(Raw pairs) { return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// With 8-bit codes, a pair of products fits 16 bits only once the weights' signs have moved to the inputs.
INLINE Ints dot_signed_lanes(const WeightGroup *w, const InputGroup *x) {
    Ints sums = {0};
    for (int j = 0; j < 4; j++) {
        Raw codes = (Raw)w->codes[j];
        sums += add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8((Raw)x->codes[j], codes)));
    }
    return sums;
}

INLINE Ints dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    if (bits == 8) return dot_signed_lanes(w, x);
    int fitting = min(4, 1 << (7 - bits));  // how many pairs of products 16 bits hold
    Ints sums = bias_for(x, zero);
    for (int first = 0; first < 4; first += fitting) {
        Shorts pairs = {0};
        for (int j = first; j < first + fitting; j++) pairs += (Shorts)_mm256_maddubs_epi16((Raw)w->codes[j], (Raw)x->codes[j]);
        sums += add_pairs((Raw)pairs);
    }
    return sums;
}

#else

INLINE Ints dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    Ints sums = {0};
    for (int j = 0; j < 4; j++) {
        UnsignedShorts a = (UnsignedShorts)w->codes[j], b = (UnsignedShorts)x->codes[j];
        Shorts even = ((Shorts)(a & 255) - (int16_t)zero) * ((Shorts)(b << 8) >> 8);
        Shorts odd = ((Shorts)(a >> 8) - (int16_t)zero) * ((Shorts)b >> 8);
        Ints pairs = (Ints)(even + odd);
        sums += ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
    }
    return sums;
}

#endif
