// AVX2 twins of formats/k_quants.h.
#pragma once
#include "lanes.h"

// Word j of every lane, from a plane whose 32 bytes at `p` cover the group.
INLINE u32x8 two_bit_plane(const uint8_t *p, int j) { return word_repeated(load_32(p), j) >> 2 * PART & 0x03030303; }

INLINE u32x8 one_bit_plane(const uint8_t *p, int half, int j) {
    return word_repeated(load_32(p), j) >> (PART + 4 * half) & 0x01010101;
}

// Word j of the first 32 bytes for parts 0 and 1, and of the next 32 for parts 2 and 3.
INLINE WeightGroup paired_words(const uint8_t *p) {
    __m256 a = (__m256)load_32(p), b = (__m256)load_32(p + 32);
    return (WeightGroup){{(u32x8)_mm256_shuffle_ps(a, b, 0x00), (u32x8)_mm256_shuffle_ps(a, b, 0x55),
                          (u32x8)_mm256_shuffle_ps(a, b, 0xaa), (u32x8)_mm256_shuffle_ps(a, b, 0xff)}};
}

INLINE WeightGroup unpack_Q2_K(const uint8_t *block, int half, int columns, const Indices *indices) {
    WeightGroup w;
    for (int j = 0; j < 4; j++) w.codes[j] = two_bit_plane(block + 16 + 32 * half, j);
    u32x8 both = byte_at(load_16_twice(block), PLACE + 8 * half);
    w.scales = splat_half(block + 80) * to_floats(both & 15);
    w.offsets = -splat_half(block + 82) * to_floats(both >> 4);
    return w;
}

INLINE WeightGroup unpack_Q3_K(const uint8_t *block, int half, int columns, const Indices *indices) {
    WeightGroup w = {0};
    for (int j = 0; j < 4; j++) w.codes[j] = two_bit_plane(block + 32 + 32 * half, j) | one_bit_plane(block, half, j) << 2;
    u32x8 low = byte_at(load_8_repeated(block + 96), PLACE) >> 4 * half & 15;
    u32x8 top = each(load_u32(block + 104)) >> (PLACE % 4 * 8 + PLACE / 4 * 2 + 4 * half) & 3;
    w.scales = splat_half(block + 108) * to_floats((low | top << 4) - 32);
    return w;
}

// Q4_K, or the low four bits of Q5_K.
INLINE WeightGroup unpack_four_bit_plane(const uint8_t *block, int offset, int half) {
    WeightGroup w = paired_words(block + offset + 64 * half);
    for (int j = 0; j < 4; j++) w.codes[j] = w.codes[j] >> PART % 2 * 4 & 0x0f0f0f0f;
    w.scales = splat_half(block) * to_floats(byte_at(each(six_bit_factors(block, 0, half)), PART));
    w.offsets = -splat_half(block + 2) * to_floats(byte_at(each(six_bit_factors(block, 1, half)), PART));
    return w;
}

INLINE WeightGroup unpack_Q4_K(const uint8_t *block, int half, int columns, const Indices *indices) { return unpack_four_bit_plane(block, 16, half); }

INLINE WeightGroup unpack_Q5_K(const uint8_t *block, int half, int columns, const Indices *indices) {
    WeightGroup w = unpack_four_bit_plane(block, 48, half);
    for (int j = 0; j < 4; j++) w.codes[j] |= one_bit_plane(block + 16, half, j) << 4;
    return w;
}

INLINE WeightGroup unpack_Q6_K(const uint8_t *block, int half, int columns, const Indices *indices) {
    WeightGroup w = paired_words(block + 64 * half);
    for (int j = 0; j < 4; j++) {
        u32x8 alternating = (u32x8)_mm256_shuffle_epi32((__m256i)w.codes[j], 0xd8);
        w.codes[j] = (alternating >> PART / 2 * 4 & 0x0f0f0f0f) | two_bit_plane(block + 128 + 32 * half, j) << 4;
    }
    i32x8 scales = (i32x8)byte_repeated(load_16_twice(block + 192), PLACE + 8 * half) >> 24;
    w.scales = splat_half(block + 208) * to_floats((u32x8)scales);
    return w;
}
