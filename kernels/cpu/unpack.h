// From each format's bytes to vectors.
#pragma once
#include "../formats.h"
#include "group.h"

// Float formats: weights column..column+7 of a row.

INLINE f32x8 widen_F32(const uint8_t *row, int column) { return load8(row + 4 * column); }
INLINE f32x8 widen_F16(const uint8_t *row, int column) { return load8_halves(row + 2 * column); }

INLINE f32x8 widen_BF16(const uint8_t *row, int column) {
    uint16_t __attribute__((vector_size(16))) tops;
    memcpy(&tops, row + 2 * column, sizeof tops);
    return (f32x8)(__builtin_convertvector(tops, u32x8) << 16);
}

// Block formats: one group of a row.

typedef Run Decode(const uint8_t *row, int run);

// For any format, and for a group that the row's end cuts to `columns`.
INLINE WeightGroup unpack_runs(Decode *decode, const uint8_t *row, int group, int columns) {
    WeightGroup w = {0};
    for (int column = 0; column < columns; column += 8) {
        Run run = decode(row, (group * GROUP + column) / 8);
        int lane = lane_of(column), j = column % LANE / 4;
        w.codes[j][lane] = (int32_t)run.codes[0];
        w.codes[j + 1][lane] = (int32_t)run.codes[1];
        w.scales[lane] = run.scale;
    }
    return w;
}

#ifdef __AVX2__

// From four blocks of 32 codes in row order.
INLINE WeightGroup transpose(const __m256i blocks[4], f32x8 scales) {
    __m256i low01 = _mm256_unpacklo_epi32(blocks[0], blocks[1]), high01 = _mm256_unpackhi_epi32(blocks[0], blocks[1]);
    __m256i low23 = _mm256_unpacklo_epi32(blocks[2], blocks[3]), high23 = _mm256_unpackhi_epi32(blocks[2], blocks[3]);
    return (WeightGroup){{(i32x8)_mm256_unpacklo_epi64(low01, low23), (i32x8)_mm256_unpackhi_epi64(low01, low23),
                          (i32x8)_mm256_unpacklo_epi64(high01, high23), (i32x8)_mm256_unpackhi_epi64(high01, high23)},
                         scales};
}

// The fp16 scales that start four blocks, one for both lanes of each.
INLINE f32x8 leading_scales(const uint8_t *blocks, int block_bytes) {
    uint64_t halves = 0;
    for (int b = 0; b < 4; b++) halves |= (uint64_t)load_u16(blocks + b * block_bytes) << 16 * b;
    return _mm256_cvtph_ps(_mm_set1_epi64x((int64_t)halves));
}

INLINE WeightGroup unpack_Q8_0(const uint8_t *row, int group) {
    const uint8_t *blocks = row + group * 4 * 34;
    __m256i codes[4];
    for (int b = 0; b < 4; b++) codes[b] = _mm256_loadu_si256((const void *)(blocks + b * 34 + 2));
    return transpose(codes, leading_scales(blocks, 34));
}

#else

#define X(name, id)                                                   \
    INLINE WeightGroup unpack_##name(const uint8_t *row, int group) { \
        return unpack_runs(decode_##name, row, group, GROUP);         \
    }
BLOCK_FORMATS(X)
#undef X

#endif
