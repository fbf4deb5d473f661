// AVX2 steps that the unpackers share. A group has four parts of 32 weights: lanes p and p + 4 are part p.
#pragma once
#include "../../formats.h"
#include "../group.h"

#define PART ((u32x8){0, 1, 2, 3, 0, 1, 2, 3})
#define SIDE ((u32x8){0, 0, 0, 0, 1, 1, 1, 1})
#define PLACE (2 * PART + SIDE)  // of each lane among the group's eight, in the row's order

INLINE u32x8 each(uint32_t word) { return (u32x8)_mm256_set1_epi32((int)word); }
INLINE f32x8 to_floats(u32x8 integers) { return __builtin_convertvector((i32x8)integers, f32x8); }
INLINE f32x8 splat_half(const uint8_t *p) { return _mm256_cvtph_ps(_mm_set1_epi16((short)load_u16(p))); }

INLINE u32x8 load_32(const uint8_t *p) { return (u32x8)_mm256_loadu_si256((const void *)p); }
INLINE u32x8 load_16_twice(const uint8_t *p) { return (u32x8)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p)); }
INLINE u32x8 load_8_repeated(const uint8_t *p) { return (u32x8)_mm256_set1_epi64x((int64_t)load_u64(p, 1)); }

INLINE u32x8 in_lane_order(u32x8 words) { return (u32x8)_mm256_permutevar8x32_epi32((__m256i)words, (__m256i)PLACE); }

// Each byte of `indices` chooses among the 16 on its side of `bytes`, or with its top bit gives 0.
INLINE u32x8 choose(u32x8 bytes, u32x8 indices) { return (u32x8)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices); }
INLINE u32x8 byte_at(u32x8 bytes, u32x8 index) { return choose(bytes, index | 0x80808000); }
INLINE u32x8 byte_repeated(u32x8 bytes, u32x8 index) { return choose(bytes, index * 0x01010101); }
INLINE u32x8 word_repeated(u32x8 words, int index) { return choose(words, each(0x03020100 + 0x04040404 * index)); }

INLINE u32x8 levels(uint64_t low, uint64_t high) { return (u32x8)_mm256_set_epi64x(high, low, high, low); }

// From a vector per part to a vector per word of a lane.
INLINE WeightGroup transpose(const u32x8 parts[4]) {
    __m256i a = (__m256i)parts[0], b = (__m256i)parts[1], c = (__m256i)parts[2], d = (__m256i)parts[3];
    __m256i low_ab = _mm256_unpacklo_epi32(a, b), high_ab = _mm256_unpackhi_epi32(a, b);
    __m256i low_cd = _mm256_unpacklo_epi32(c, d), high_cd = _mm256_unpackhi_epi32(c, d);
    return (WeightGroup){{(u32x8)_mm256_unpacklo_epi64(low_ab, low_cd), (u32x8)_mm256_unpackhi_epi64(low_ab, low_cd),
                          (u32x8)_mm256_unpacklo_epi64(high_ab, high_cd), (u32x8)_mm256_unpackhi_epi64(high_ab, high_cd)}};
}
