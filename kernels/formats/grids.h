// The IQ1, IQ2 and IQ3 formats: blocks of 256 weights, which index a grid of points 8 or 4 at a time.
//
// A grid entry holds a nibble per weight, in the order that look_up takes, and each chooses one of eight magnitudes.
// Bit 3 is left clear for the sign, so that the nibble may choose among 16 levels. Scales are odd multiples of an fp16 `d`.
#pragma once
#include "run.h"

// Negates code i if bit i of `signs` is set. Multiplying spreads the bits, since a GPU has more units for that than for logic.
INLINE uint64_t with_signs(uint64_t codes, uint32_t signs, int zero) {
    uint32_t halves[2];
    for (int i = 0; i < 2; i++) {
        uint32_t ones = (signs >> 4 * i & 15) * 0x00204081 & 0x01010101;
        halves[i] = ((uint32_t)(codes >> 32 * i) ^ ones * (2 * zero - 1)) + ones;
    }
    return join(halves[0], halves[1]);
}

// It takes a format's LEVELS, of which it needs only the positive half.
INLINE uint64_t signed_point(uint64_t positive, uint64_t negative, int zero, uint32_t point, uint32_t signs) {
    return with_signs(look_up_eight(positive, point), signs, zero);
}

// Seven signs are stored, and the eighth makes the count of negatives even.
INLINE uint32_t even_signs(uint32_t seven) { return seven | parity(seven) << 7; }

INLINE float odd_multiple(float d, int n) { return d * (2 * n + 1); }

// The XXS formats have a word per 32 weights: four times seven signs, then a 4-bit scale.
INLINE Run with_xxs_word(uint64_t low, uint64_t high, int zero, uint32_t point, uint32_t word, unsigned run, float d) {
    return scaled_run(signed_point(low, high, zero, point, even_signs(word >> run % 4 * 7 & 127)), odd_multiple(d, word >> 28));
}

// d, then per 32 weights four indices and a word
INLINE Run decode_IQ2_XXS(const uint8_t *block, unsigned run) {
    const uint8_t *part = block + 2 + run / 4 * 8;
    uint32_t point = IQ2_XXS_GRID[load_u8(part + run % 4)];
    return with_xxs_word(IQ2_XXS_LEVELS, IQ2_XXS_ZERO, point, load_u32(part + 4), run, load_half(block) / 8);
}

// d, 32 times a 9-bit index under seven signs, sixteen 4-bit scales
INLINE Run decode_IQ2_XS(const uint8_t *block, unsigned run) {
    uint32_t both = load_u16(block + 2 + 2 * run);
    return scaled_run(signed_point(IQ2_XS_LEVELS, IQ2_XS_ZERO, IQ2_XS_GRID[both & 511], even_signs(both >> 9)),
                      odd_multiple(load_half(block) / 8, load_field(block + 66, 4, run / 2)));
}

// d, the low bytes of 32 indices, 256 signs, the indices' top 2 bits, sixteen 4-bit scales
INLINE Run decode_IQ2_S(const uint8_t *block, unsigned run) {
    uint32_t point = IQ2_S_GRID[load_u8(block + 2 + run) | load_field(block + 66, 2, run) << 8];
    return scaled_run(signed_point(IQ2_S_LEVELS, IQ2_S_ZERO, point, load_u8(block + 34 + run)),
                      odd_multiple(load_half(block) / 8, load_field(block + 74, 4, run / 2)));
}

// d, 64 indices, eight words
INLINE Run decode_IQ3_XXS(const uint8_t *block, unsigned run) {
    uint32_t indices = load_u16(block + 2 + 2 * run);
    uint32_t points = IQ3_XXS_GRID[indices & 255] | IQ3_XXS_GRID[indices >> 8] << 4;
    return with_xxs_word(IQ3_XXS_LEVELS, IQ3_XXS_ZERO, points, load_u32(block + 66 + run / 4 * 4), run, load_half(block) / 4);
}

// d, the low bytes of 64 indices, their top bits, 256 signs, eight 4-bit scales
INLINE Run decode_IQ3_S(const uint8_t *block, unsigned run) {
    uint32_t low = load_u16(block + 2 + 2 * run), top = load_field(block + 66, 2, run);
    // The magnitudes are the odd numbers, so they need no look-up.
    uint32_t first = IQ3_S_GRID[(low & 255) | (top & 1) << 8], second = IQ3_S_GRID[low >> 8 | (top & 2) << 7], least = 0x01010101 * (IQ3_S_ZERO + 1);
    return scaled_run(with_signs(join(2 * first + least, 2 * second + least), load_u8(block + 74 + run), IQ3_S_ZERO),
                      odd_multiple(load_half(block), load_field(block + 106, 4, run / 4)));
}

// IQ1's one sign says whether a whole point moves up or down by an eighth. Its levels count eighths.
INLINE Run shifted_point(uint32_t index, uint32_t down, float d, int scale) {
    return scaled_run(look_up(IQ1_S_LEVELS, IQ1_S_GRID[index] | down * 0x88888888), odd_multiple(d / 8, scale));
}

// d, the low bytes of 32 indices, then per 32 weights 16 bits: four indices' top 3 bits, a 3-bit scale, a sign
INLINE Run decode_IQ1_S(const uint8_t *block, unsigned run) {
    uint32_t rest = load_u16(block + 34 + run / 4 * 2);
    return shifted_point(load_u8(block + 2 + run) | (rest >> run % 4 * 3 & 7) << 8, rest >> 15, load_half(block), rest >> 12 & 7);
}

// IQ1_M ends with four times 16 bits: four 3-bit scales, and a nibble of d.
INLINE float scattered_half(uint64_t tail) {
    uint32_t nibbles = ((uint32_t)tail >> 12 & 0x000f000f) | ((uint32_t)(tail >> 32) >> 4 & 0x0f000f00);
    return half_to_float((uint16_t)(nibbles | nibbles >> 12));
}

// The low bytes of 32 indices, 32 nibbles of an index's top 3 bits and a sign, the tail
INLINE Run decode_IQ1_M(const uint8_t *block, unsigned run) {
    uint32_t rest = load_field(block + 32, 4, run);
    uint64_t tail = load_u64(block + 48, 8);
    int scale = tail >> (run / 8 * 16 + run / 2 % 4 * 3) & 7;
    return shifted_point(load_u8(block + run) | (rest & 7) << 8, rest >> 3, scattered_half(tail), scale);
}
