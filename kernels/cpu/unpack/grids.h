// AVX2 twins of formats/grids.h. Each lane has two runs, k = 0 and 1, and each fills two words of codes.
#pragma once
#include "lanes.h"

#define RUN(k) (2 * PLACE + (k))

// Plain loads: the gather instruction is slower on AMD's processors, and on Intel's with the Downfall microcode.
INLINE u32x8 gather(const uint32_t *grid, u32x8 indices) {
    volatile union {
        u32x8 all;
        uint32_t at[8];
    } stored = {indices};
    __m256i e[8];
    for (int lane = 0; lane < 8; lane++) e[lane] = (__m256i)each(grid[stored.at[lane]]);
    for (int i = 0; i < 8; i += 2) e[i] = _mm256_blend_epi32(e[i], e[i + 1], 0xaa);
    return (u32x8)_mm256_blend_epi32(_mm256_blend_epi32(e[0], e[2], 0xcc), _mm256_blend_epi32(e[4], e[6], 0xcc), 0xf0);
}

// sign_nibbles, of the byte at `index`.
INLINE u32x8 signs_at(u32x8 bytes, u32x8 index) { return ((byte_repeated(bytes, index) & 0x88442211) + 0x77777777) & 0x88888888; }

// Each byte's seven signs, with the eighth.
INLINE u32x8 completed(u32x8 sevens) {
    u32x8 parities = levels(0x8000008000808000, 0x0080800080000080);
    return sevens | choose(parities, (sevens ^ sevens >> 4) & 0x0f0f0f0f);
}

// Each lane's signs in bytes 0 and 2 of its word.
INLINE u32x8 lane_signs(u32x8 signs, int k) { return signs_at(signs, 4 * PART + 2 * k); }

INLINE u32x8 xxs_signs(u32x8 words) {
    u32x8 own = words >> 14 * SIDE;
    return completed((own & 127) | (own << 9 & 127 << 16));
}

INLINE f32x8 odd_multiples(f32x8 d, u32x8 n) { return fmadd(d + d, to_floats(n), d); }

INLINE WeightGroup look_up_runs(u32x8 levels, const u32x8 nibbles[2], f32x8 scales) {
    WeightGroup w = {.scales = scales};
    for (int j = 0; j < 4; j++) w.codes[j] = choose(levels, nibbles[j / 2] >> j % 2 * 4 & 0x0f0f0f0f);
    return w;
}

INLINE WeightGroup unpack_IQ2_XXS(const uint8_t *block, int half, int columns) {
    const uint8_t *parts = block + 2 + 32 * half;
    u32x8 words = (u32x8)_mm256_permutevar8x32_epi32((__m256i)load_32(parts), (__m256i)(2 * PART + 1)), nibbles[2];
    u32x8 indices = (u32x8)_mm256_permutevar8x32_epi32((__m256i)load_32(parts), (__m256i)(2 * PART));
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_XXS_GRID, byte_at(indices, 4 * PART + 2 * SIDE + k)) | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ2_XXS_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, words >> 28));
}

INLINE WeightGroup unpack_IQ2_XS(const uint8_t *block, int half, int columns) {
    u32x8 both = in_lane_order(load_32(block + 2 + 32 * half)), signs = completed((u32x8)((u16x16)both >> 9)), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_XS_GRID, both >> 16 * k & 511) | lane_signs(signs, k);
    u32x8 scales = each(load_u32(block + 66 + 4 * half)) >> 4 * PLACE & 15;
    return look_up_runs(levels(IQ2_XS_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, scales));
}

INLINE WeightGroup unpack_IQ2_S(const uint8_t *block, int half, int columns) {
    u32x8 low = load_16_twice(block + 2 + 16 * half), signs = load_16_twice(block + 34 + 16 * half), nibbles[2];
    u32x8 top = each(load_u32(block + 66 + 4 * half)) >> 4 * PLACE << 8;
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_S_GRID, byte_at(low, RUN(k)) | (top >> 2 * k & 0x300)) | signs_at(signs, RUN(k));
    u32x8 scales = each(load_u32(block + 74 + 4 * half)) >> 4 * PLACE & 15;
    return look_up_runs(levels(IQ2_S_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, scales));
}

INLINE WeightGroup unpack_IQ3_XXS(const uint8_t *block, int half, int columns) {
    u32x8 indices = in_lane_order(load_32(block + 2 + 32 * half)), words = load_16_twice(block + 66 + 16 * half), points[4], nibbles[2];
    for (int j = 0; j < 4; j++) points[j] = gather(IQ3_XXS_GRID, byte_at(indices, 4 * PART + j));
    for (int k = 0; k < 2; k++) nibbles[k] = points[2 * k] | points[2 * k + 1] << 4 | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ3_XXS_LEVELS), nibbles, odd_multiples(splat_half(block) / 4, words >> 28));
}

INLINE WeightGroup unpack_IQ3_S(const uint8_t *block, int half, int columns) {
    u32x8 low = in_lane_order(load_32(block + 2 + 32 * half)), signs = load_16_twice(block + 74 + 16 * half), points[4], nibbles[2];
    u32x8 top = each(load_u32(block + 66 + 4 * half)) >> 4 * PLACE;
    for (int j = 0; j < 4; j++) points[j] = gather(IQ3_S_GRID, byte_at(low, 4 * PART + j) | (top << (8 - j) & 0x100));
    for (int k = 0; k < 2; k++) nibbles[k] = points[2 * k] | points[2 * k + 1] << 4 | signs_at(signs, RUN(k));
    u32x8 scales = each(load_u32(block + 106)) >> (4 * PART + 16 * half) & 15;
    return look_up_runs(levels(IQ3_S_LEVELS), nibbles, odd_multiples(splat_half(block), scales));
}

// Bit `bit` of each word, as the sign of all its nibbles.
INLINE u32x8 shared_sign(u32x8 words, int bit) { return (u32x8)((i32x8)(words << (31 - bit)) >> 31) & 0x88888888; }

INLINE WeightGroup unpack_IQ1_S(const uint8_t *block, int half, int columns) {
    u32x8 low = load_16_twice(block + 2 + 16 * half), nibbles[2];
    u32x8 rest = choose(load_16_twice(block + 34), 0x80800100 + 0x0202 * (PART + 4 * half));
    for (int k = 0; k < 2; k++)
        nibbles[k] = gather(IQ1_S_GRID, byte_at(low, RUN(k)) | (rest << 8 >> (6 * SIDE + 3 * k) & 0x700)) | shared_sign(rest, 15);
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, rest >> 12 & 7));
}

INLINE WeightGroup unpack_IQ1_M(const uint8_t *block, int half, int columns) {
    u32x8 low = load_16_twice(block + 16 * half), rest = byte_at(load_16_twice(block + 32), PLACE + 8 * half), nibbles[2];
    for (int k = 0; k < 2; k++)
        nibbles[k] = gather(IQ1_S_GRID, byte_at(low, RUN(k)) | (rest << (8 - 4 * k) & 0x700)) | shared_sign(rest, 3 + 4 * k);
    u32x8 scales = each(load_u32(block + 48 + 4 * half)) >> (PLACE / 4 * 16 + PLACE % 4 * 3) & 7;
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat(scattered_half(load_u64(block + 48, 8)) / 8), scales));
}
