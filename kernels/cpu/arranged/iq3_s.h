// IQ3_S on AVX-512. A block's `Points` give a vector for each of a point's four weights, with the lanes in the
// row's order, so the inputs are arranged like that.
#pragma once
#include "../dot.h"
#include "../multiply.h"
#include "../unpack.h"

INLINE bool is_arranged(int format) { return format == ID_IQ3_S; }

#define ROW_ORDER IN_EACH_HALF(0, 4, 1, 5, 2, 6, 3, 7)

typedef InputGroup ArrangedGroup;

// Byte b of codes[j] becomes byte j of codes[b].
INLINE void arrange(const InputGroup *x, int zero, ArrangedGroup *arranged) {
    Words swapped[4];
    for (int j = 0; j < 4; j += 2) {
        Words first = word_at((Words)x->codes[j], ROW_ORDER), second = word_at((Words)x->codes[j + 1], ROW_ORDER);
        swapped[j] = merged(first, second << 8, 0x00ff00ff);
        swapped[j + 1] = merged(first >> 8, second, 0x00ff00ff);
    }
    for (int b = 0; b < 2; b++) {
        arranged->codes[b] = (Ints)merged(swapped[b], swapped[b + 2] << 16, 0xffff);
        arranged->codes[b + 2] = (Ints)merged(swapped[b] >> 16, swapped[b + 2], 0xffff);
    }
    arranged->scales = (Floats)word_at((Words)x->scales, ROW_ORDER);
    arranged->bias = (Ints)word_at((Words)bias_for(x, zero), ROW_ORDER);
}

// Returns the code for each 6 bits, which have a magnitude and a sign at these positions.
INLINE Words codes_by(int magnitude, int sign) {
    Words bits = 0x03020100 + 0x04040404 * COUNTING;
    return level_at(levels(IQ3_S_LEVELS), (bits >> magnitude & 0x07070707) | (bits >> sign & 0x01010101) << 3);
}

INLINE f32x8 dot_row(int format, const uint8_t *block, const ArrangedGroup *x, int groups) {
    const Words codes[4] = {codes_by(0, 3), codes_by(3, 0), codes_by(0, 5), codes_by(3, 2)};
    Floats sums = {0};
    for (int g = 0; g < groups; g++, block += 110) {
        prefetch(block, 110);
        Points points = IQ3_S_block(block);
        // Each point's signs go to bits 3 to 6. Those of weights 0 and 2 lie above a magnitude; a shift puts the others below one.
        Words signs = (Words)_mm512_multishift_epi64_epi8((Raw)each_64(0x1915110d0905013d), _mm512_cvtepu32_epi64(repeated(block + 74, 32)));
        Raw dots = (Raw)x[g].bias;
        for (int b = 0; b < 4; b++) {
            Words magnitudes = b < 2 ? points.fronts : points.backs;
            Words both = b % 2 ? merged(signs >> 4, magnitudes, 0x07070707) : merged(magnitudes, signs, 0x07070707);
            dots = _mm512_dpbusd_epi32(dots, (Raw)level_at(codes[b], both), (Raw)x[g].codes[b]);
        }
        Floats scales = odd_multiples(splat_half(block), 1, each(load_u32(block + 106)) >> COUNTING / 2 * 4, 4);
        sums = fmadd_lanes(to_floats((Words)dots) * scales, x[g].scales, sums);
    }
    sums = (Floats)in_lane_order((Words)sums);
    return fold_lanes(&sums);
}
