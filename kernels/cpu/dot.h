// Multiplies a group of weights by the same group of a token's inputs.
#pragma once
#include "group.h"

enum { TILE = 6 };  // The sums of this many tokens fit the registers.

// Returns what the weights' zero, a power of two, takes from each lane's sum.
INLINE Ints bias_for(const InputGroup *x, int zero) { return zero ? x->bias >> (7 - __builtin_ctz(zero)) : (Ints){0}; }

// dot_lanes gives each lane's sum of (code - zero) * input, from codes of `bits` bits.

#if LANES == 16

INLINE Ints dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    Ints dot = bias_for(x, zero);
    for (int j = 0; j < 4; j++) dot = (Ints)_mm512_dpbusd_epi32((Raw)dot, (Raw)w->codes[j], (Raw)x->codes[j]);
    return dot;
}

#elif defined(__AVX2__)

INLINE Shorts pairs_of(Words codes, Ints inputs) { return (Shorts)_mm256_maddubs_epi16((Raw)codes, (Raw)inputs); }
INLINE Ints add_pairs(Shorts pairs) { return (Ints)_mm256_madd_epi16((Raw)pairs, _mm256_set1_epi16(1)); }

INLINE Ints dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    int fitting = min(4, 1 << (8 - bits));  // This many pairs of products fit 16 bits: see `quantized`.
    Shorts pairs = {0};
    Ints dot = bias_for(x, zero);
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
        pairs += pairs_of(w->codes[j], x->codes[j]);
        if ((j + 1) % fitting) continue;
        dot += add_pairs(pairs), pairs = (Shorts){0};
        if (fitting < 4) __asm__("" : "+x"(dot));  // Otherwise clang adds them in a tree, which is slower.
    }
    return dot;
}

#else

INLINE Ints dot_lanes(const WeightGroup *w, const InputGroup *x, int bits, int zero) {
    Ints dot = {0};
    for (int j = 0; j < 4; j++) {
        UnsignedShorts a = (UnsignedShorts)w->codes[j], b = (UnsignedShorts)x->codes[j];
        Shorts even = ((Shorts)(a & 255) - (int16_t)zero) * ((Shorts)(b << 8) >> 8);
        Shorts odd = ((Shorts)(a >> 8) - (int16_t)zero) * ((Shorts)b >> 8);
        Ints pairs = (Ints)(even + odd);
        dot += ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
    }
    return dot;
}

#endif

// This is the vector twin of `add_lane`.
INLINE void accumulate(const WeightGroup *w, const InputGroup *x, int bits, int zero, Floats *sum) {
    Floats dot = to_floats((Words)dot_lanes(w, x, bits, zero));
    Floats scaled = zero ? dot * w->scales : fmadd_lanes(dot, w->scales, w->offsets * x->totals);
    *sum = fmadd_lanes(scaled, x->scales, *sum);
}
