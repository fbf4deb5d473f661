// AVX2 twins of formats/small_blocks.h.
#pragma once
#include "lanes.h"

// Where the row ends inside a group, its last block stands in for the missing ones.
typedef struct {
    const uint8_t *at[4];
} Parts;

INLINE Parts parts_of(const uint8_t *blocks, int block_bytes, int columns) {
    Parts parts;
    for (int p = 0; p < 4; p++) parts.at[p] = blocks + min(p, columns / 32 - 1) * block_bytes;
    return parts;
}

INLINE u32x8 word_of_each(Parts parts, int offset) {
    __m256i words[4];
    for (int p = 0; p < 4; p++) words[p] = (__m256i)each(load_u32(parts.at[p] + offset));
    return (u32x8)_mm256_blend_epi32(_mm256_blend_epi32(words[0], words[1], 0x22), _mm256_blend_epi32(words[2], words[3], 0x88), 0xcc);
}

INLINE f32x8 half_of_each(Parts parts, int offset) {
    uint64_t halves = 0;
    for (int p = 0; p < 4; p++) halves |= (uint64_t)load_u16(parts.at[p] + offset) << 16 * p;
    return _mm256_cvtph_ps(_mm_set1_epi64x((int64_t)halves));
}

INLINE WeightGroup unpack_nibbles(Parts parts, int offset) {
    u32x8 bytes[4];
    for (int p = 0; p < 4; p++) bytes[p] = load_16_twice(parts.at[p] + offset);
    WeightGroup w = transpose(bytes);
    for (int j = 0; j < 4; j++) w.codes[j] = w.codes[j] >> 4 * SIDE & 0x0f0f0f0f;
    return w;
}

INLINE WeightGroup unpack_levels(u32x8 levels, Parts parts, int offset) {
    WeightGroup w = unpack_nibbles(parts, offset);
    for (int j = 0; j < 4; j++) w.codes[j] = choose(levels, w.codes[j]);
    return w;
}

INLINE WeightGroup unpack_five_bits(Parts parts, int offset) {
    WeightGroup w = unpack_nibbles(parts, offset + 4);
    u32x8 fifths = word_of_each(parts, offset);
    for (int j = 0; j < 4; j++) {
        u32x8 bytes = byte_repeated(fifths, 4 * PART + 2 * SIDE + j / 2), bit = each(0x08040201u << j % 2 * 4);
        w.codes[j] |= (u32x8)_mm256_cmpeq_epi8((__m256i)(bytes & bit), (__m256i)bit) & 0x10101010;
    }
    return w;
}

INLINE WeightGroup with_d(WeightGroup w, Parts parts) {
    w.scales = half_of_each(parts, 0);
    return w;
}

INLINE WeightGroup with_d_and_m(WeightGroup w, Parts parts) {
    w.offsets = half_of_each(parts, 2);
    return with_d(w, parts);
}

INLINE WeightGroup unpack_Q8_0(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 34, columns);
    u32x8 bytes[4];
    for (int p = 0; p < 4; p++) bytes[p] = load_32(parts.at[p] + 2);
    WeightGroup w = transpose(bytes);
    for (int j = 0; j < 4; j++) w.codes[j] ^= 0x80808080;
    return with_d(w, parts);
}

INLINE WeightGroup unpack_Q4_0(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 18, columns);
    return with_d(unpack_nibbles(parts, 2), parts);
}

INLINE WeightGroup unpack_Q4_1(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 20, columns);
    return with_d_and_m(unpack_nibbles(parts, 4), parts);
}

INLINE WeightGroup unpack_Q5_0(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 22, columns);
    return with_d(unpack_five_bits(parts, 2), parts);
}

INLINE WeightGroup unpack_Q5_1(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 24, columns);
    return with_d_and_m(unpack_five_bits(parts, 4), parts);
}

INLINE WeightGroup unpack_Q2_0(const uint8_t *first, int half, int columns, const Indices *indices) {
    const uint8_t *second = columns == GROUP ? first + 18 : first;
    u32x8 lanes = in_lane_order((u32x8)_mm256_loadu2_m128i((const void *)(second + 2), (const void *)(first + 2)));
    // The nibbles of two bytes at a time. A nibble times 0x41 has one of its codes at the foot of each byte.
    __m256i nibbles[2] = {_mm256_blend_epi16((__m256i)lanes, (__m256i)(lanes << 12), 0xaa),
                          _mm256_blend_epi16((__m256i)(lanes >> 16), (__m256i)(lanes >> 4), 0xaa)};
    WeightGroup w = {0};
    for (int j = 0; j < 4; j++)
        w.codes[j] = (u32x8)_mm256_maddubs_epi16(nibbles[j / 2] & _mm256_set1_epi8(15), _mm256_set1_epi16(0x41 << j % 2 * 8)) & 0x03030303;
    return with_d(w, (Parts){{first, first, second, second}});
}

INLINE WeightGroup unpack_IQ4_NL(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 18, columns);
    return with_d(unpack_levels(levels(IQ4_NL_LEVELS), parts, 2), parts);
}

INLINE WeightGroup unpack_IQ4_XS(const uint8_t *block, int half, int columns, const Indices *indices) {
    WeightGroup w = unpack_levels(levels(IQ4_NL_LEVELS), parts_of(block + 8 + 64 * half, 16, GROUP), 0);
    u32x8 part = PART + 4 * half;
    u32x8 low = each(load_u32(block + 4)) >> 4 * part & 15, top = each(load_u32(block)) >> (12 + 2 * part) & 0x30;
    w.scales = splat_half(block) * to_floats((low | top) - 32);
    return w;
}

INLINE WeightGroup unpack_MXFP4(const uint8_t *blocks, int half, int columns, const Indices *indices) {
    Parts parts = parts_of(blocks, 17, columns);
    WeightGroup w = unpack_levels(levels(MXFP4_LEVELS), parts, 1);
    u32x8 e = word_of_each(parts, 0) & 255;
    w.scales = select8((i32x8)e < 2, (f32x8)((e + 1) << 21), (f32x8)((e - 1) << 23));
    return w;
}
