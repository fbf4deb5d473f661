// AVX2 twins of formats/grids.h. Each lane has two runs, k = 0 and 1, and each fills two words of codes.
#pragma once
#include "lanes.h"

#define RUN(k) (2 * PLACE + (k))

#define COUNT ((u16x16){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

// The entries for the indices, of `width` bytes each, whose numbers are `which`.
// Plain loads, because the gather instruction is slow on many processors.
INLINE u32x8 gather(const uint32_t *grid, const void *indices, int width, u32x8 which) {
    uint32_t e[8];
    for (int lane = 0; lane < 8; lane++) {
        const uint8_t *index = (const uint8_t *)indices + which[lane] * width;
        e[lane] = grid[width == 1 ? *index : load_u16(index)];
    }
    return (u32x8){e[0], e[1], e[2], e[3], e[4], e[5], e[6], e[7]};
}

// Sixteen indices from their low bytes, and from `bits` more that start at `positions` in `tops`.
INLINE u16x16 assemble(const uint8_t *low, u32x8 tops, u16x16 positions, int bits) {
    u16x16 fields = (u16x16)choose(tops, (u32x8)(positions / 8 * 0x0101 + 0x0100)) * (256 >> positions % 8);
    return (u16x16)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)low)) | (fields & (uint16_t)(((1 << bits) - 1) << 8));
}

INLINE void find_indices(int format, const uint8_t *block, int half, Indices *found) {
    u16x16 *indices = found->sixteens;
    if (format == ID_IQ2_XS) *indices = (u16x16)load_32(block + 2 + 32 * half) & 511;
    if (format == ID_IQ2_S) *indices = assemble(block + 2 + 16 * half, each(load_u32(block + 66 + 4 * half)), 2 * COUNT, 2);
    if (format == ID_IQ3_S)
        for (uint16_t i = 0; i < 32; i += 16)
            *indices++ = assemble(block + 2 + 32 * half + i, each(load_u32(block + 66 + 4 * half)), COUNT + i, 1);
    if (format == ID_IQ1_S)
        *indices = assemble(block + 2 + 16 * half, load_8_repeated(block + 34 + 8 * half), COUNT / 4 * 16 + COUNT % 4 * 3, 3);
    if (format == ID_IQ1_M) *indices = assemble(block + 16 * half, load_8_repeated(block + 32 + 8 * half), 4 * COUNT, 3);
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

INLINE WeightGroup unpack_IQ2_XXS(const uint8_t *block, int half, int columns, const Indices *indices) {
    const uint8_t *parts = block + 2 + 32 * half;
    u32x8 words = (u32x8)_mm256_permutevar8x32_epi32((__m256i)load_32(parts), (__m256i)(2 * PART + 1)), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_XXS_GRID, parts, 1, 8 * PART + 2 * SIDE + k) | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ2_XXS_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, words >> 28));
}

INLINE WeightGroup unpack_IQ2_XS(const uint8_t *block, int half, int columns, const Indices *indices) {
    u16x16 both = (u16x16)load_32(block + 2 + 32 * half);
    u32x8 signs = completed(in_lane_order((u32x8)(both >> 9))), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_XS_GRID, indices, 2, RUN(k)) | lane_signs(signs, k);
    u32x8 scales = each(load_u32(block + 66 + 4 * half)) >> 4 * PLACE & 15;
    return look_up_runs(levels(IQ2_XS_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, scales));
}

INLINE WeightGroup unpack_IQ2_S(const uint8_t *block, int half, int columns, const Indices *indices) {
    u32x8 signs = load_16_twice(block + 34 + 16 * half), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_S_GRID, indices, 2, RUN(k)) | signs_at(signs, RUN(k));
    u32x8 scales = each(load_u32(block + 74 + 4 * half)) >> 4 * PLACE & 15;
    return look_up_runs(levels(IQ2_S_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, scales));
}

// IQ3 has two points to a run.
INLINE u32x8 gather_pairs(const uint32_t *grid, const void *indices, int width, int k) {
    return gather(grid, indices, width, 2 * RUN(k)) | gather(grid, indices, width, 2 * RUN(k) + 1) << 4;
}

INLINE WeightGroup unpack_IQ3_XXS(const uint8_t *block, int half, int columns, const Indices *indices) {
    u32x8 words = load_16_twice(block + 66 + 16 * half), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather_pairs(IQ3_XXS_GRID, block + 2 + 32 * half, 1, k) | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ3_XXS_LEVELS), nibbles, odd_multiples(splat_half(block) / 4, words >> 28));
}

INLINE WeightGroup unpack_IQ3_S(const uint8_t *block, int half, int columns, const Indices *indices) {
    u32x8 signs = load_16_twice(block + 74 + 16 * half), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather_pairs(IQ3_S_GRID, indices, 2, k) | signs_at(signs, RUN(k));
    u32x8 scales = each(load_u32(block + 106)) >> (4 * PART + 16 * half) & 15;
    return look_up_runs(levels(IQ3_S_LEVELS), nibbles, odd_multiples(splat_half(block), scales));
}

// Bit `bit` of each word, as the sign of all its nibbles.
INLINE u32x8 shared_sign(u32x8 words, int bit) { return (u32x8)((i32x8)(words << (31 - bit)) >> 31) & 0x88888888; }

INLINE WeightGroup unpack_IQ1_S(const uint8_t *block, int half, int columns, const Indices *indices) {
    u32x8 rest = choose(load_8_repeated(block + 34 + 8 * half), 0x80800100 + 0x0202 * PART), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ1_S_GRID, indices, 2, RUN(k)) | shared_sign(rest, 15);
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, rest >> 12 & 7));
}

INLINE WeightGroup unpack_IQ1_M(const uint8_t *block, int half, int columns, const Indices *indices) {
    u32x8 rest = byte_at(load_8_repeated(block + 32 + 8 * half), PLACE), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ1_S_GRID, indices, 2, RUN(k)) | shared_sign(rest, 3 + 4 * k);
    u32x8 scales = each(load_u32(block + 48 + 4 * half)) >> (PLACE / 4 * 16 + PLACE % 4 * 3) & 7;
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat(scattered_half(load_u64(block + 48, 8)) / 8), scales));
}
