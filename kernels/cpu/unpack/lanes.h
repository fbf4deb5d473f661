// The steps that the unpackers share, so that each is written once for AVX2 and AVX-512.
//
// Eight lanes hold a half: 128 weights, in four parts of 32. Lanes p and p + 4 are the two sides of part p.
// An AVX2 vector holds the half numbered `half`. An AVX-512 vector holds both, and `half` is 0.
#pragma once
#include "../../formats.h"
#include "../group.h"

#if LANES == 16
#define IN_EACH_HALF(...) ((Words){__VA_ARGS__, __VA_ARGS__})
#else
#define IN_EACH_HALF(...) ((Words){__VA_ARGS__})
#endif

#define PART IN_EACH_HALF(0, 1, 2, 3, 0, 1, 2, 3)
#define SIDE IN_EACH_HALF(0, 0, 0, 0, 1, 1, 1, 1)
#define PLACE (2 * PART + SIDE)  // This is each lane's place among its half's eight, in the row's order.

INLINE Words each(uint32_t word) { return (Words){0} + word; }
INLINE Words each_64(uint64_t bits) { return (Words)((Raw){0} + (long long)bits); }

// Each byte of `indices` chooses among the 16 on its side of `bytes`, or with its top bit gives 0.
INLINE Words choose(Words bytes, Words indices) { return (Words)MM(shuffle_epi8)((Raw)bytes, (Raw)indices); }
INLINE Words byte_at(Words bytes, Words index) { return choose(bytes, index | 0x80808000); }
INLINE Words byte_repeated(Words bytes, Words index) { return choose(bytes, index * 0x01010101); }
INLINE Words word_repeated(Words words, int index) { return choose(words, each(0x03020100 + 0x04040404 * index)); }

// Hides what a vector holds. Seeing copies in it, clang would trade a load that repeats for shuffles.
#define HIDDEN(vector) ({ __auto_type hidden = (vector); __asm__("" : "+v"(hidden)); hidden; })

// Fills a vector with copies of the `bytes` at p.
INLINE __m256i repeated(const uint8_t *p, int bytes) {
    if (bytes == 32) return _mm256_loadu_si256((const void *)p);
    return HIDDEN(bytes == 16  ? _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p))
                  : bytes == 8 ? _mm256_set1_epi64x((int64_t)load_u64(p, 1))
                               : _mm256_set1_epi32((int)load_u32(p)));
}

// halves:    each lane's half
// load:      in each half, `bytes` over and over. The second half's lie `step` after the first's.
// choose_in: choose, from 16 bytes for each half at p. No index has its top bit set.
// field_at:  from a word for each half at p, the bits from `position` on. Only the low 8 are sure.
// word_at:   chooses among the eight words of each half
// level_at:  chooses among sixteen levels by the low nibble of each byte
// own_parts: each lane's value, from one for each of a block's eight parts, which BLOCK_PART numbers.
//            Work on that vector is done once for both halves.
// BLEND:     b in those of each half's lanes whose bits are set, or else a

#if LANES == 16

INLINE Words halves(int half) { return (Words){0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1}; }

INLINE Words load(const uint8_t *p, int bytes, int step, int half) {
    if (bytes == 32 && step == 32) return (Words)_mm512_loadu_si512(p);
    if (bytes == 4 && !step) return each(load_u32(p));
    return HIDDEN((Words)_mm512_inserti64x4(_mm512_castsi256_si512(repeated(p, bytes)), repeated(p + step, bytes), 1));
}

INLINE Words choose_in(const uint8_t *p, int half, Words indices) {
    return (Words)_mm512_permutexvar_epi8((Raw)(indices + 0x10101010 * halves(0)), _mm512_castsi256_si512(repeated(p, 32)));
}

INLINE Words field_at(const uint8_t *p, int half, Words position) {
    return (Words)_mm512_multishift_epi64_epi8((Raw)(position + 32 * halves(0)), (Raw)each_64(load_u64(p, 1)));
}

INLINE Words word_at(Words words, Words index) { return (Words)_mm512_permutexvar_epi32((Raw)(index + 8 * halves(0)), (Raw)words); }
INLINE Words level_at(Words levels, Words nibbles) { return (Words)_mm512_permutexvar_epi8((Raw)nibbles, (Raw)levels); }
INLINE Words merged(Words ones, Words zeros, uint32_t mask) { return (Words)_mm512_ternarylogic_epi32((Raw)zeros, (Raw)ones, (Raw)each(mask), 0xd8); }
INLINE Floats splat_float(float value) { return _mm512_set1_ps(value); }
INLINE Floats splat_half(const uint8_t *p) { return _mm512_cvtph_ps(_mm256_set1_epi16((short)load_u16(p))); }
INLINE Floats own_parts(Floats parts, int half) { return parts; }
#define COUNTING ((Words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#define BLOCK_PART (PART + 4 * halves(0))
#define BLEND(a, b, bits) ((Words)_mm512_mask_blend_epi32((bits) * 0x0101, (Raw)(a), (Raw)(b)))

#else

INLINE Words halves(int half) { return each(half); }
INLINE Words load(const uint8_t *p, int bytes, int step, int half) { return (Words)repeated(p + step * half, bytes); }
INLINE Words choose_in(const uint8_t *p, int half, Words indices) { return choose(load(p, 16, 16, half), indices); }
INLINE Words field_at(const uint8_t *p, int half, Words position) { return load(p, 4, 4, half) >> position; }
INLINE Words word_at(Words words, Words index) { return (Words)_mm256_permutevar8x32_epi32((Raw)words, (Raw)index); }
INLINE Words level_at(Words levels, Words nibbles) { return choose(levels, nibbles & 0x0f0f0f0f); }
INLINE Floats splat_float(float value) { return splat(value); }
INLINE Floats splat_half(const uint8_t *p) { return _mm256_cvtph_ps(_mm_set1_epi16((short)load_u16(p))); }

// The way through memory takes only the load unit, where a shuffle across the vector's halves is slow on AMD.
INLINE Floats own_parts(Floats parts, int half) { return _mm256_broadcast_ps((const __m128 *)opaque(&parts) + half); }

#define BLOCK_PART (PART + 4 * SIDE)
#define BLEND(a, b, bits) ((Words)_mm256_blend_epi32((Raw)(a), (Raw)(b), bits))

#endif

INLINE Words in_lane_order(Words words) { return word_at(words, PLACE); }

INLINE Words levels(uint64_t low, uint64_t high) {
    uint32_t a = low, b = low >> 32, c = high, d = high >> 32;
    return IN_EACH_HALF(a, b, c, d, a, b, c, d);
}

// Turns a vector per part into a vector per word of a lane.
INLINE WeightGroup transpose(const Words parts[4]) {
    Raw a = (Raw)parts[0], b = (Raw)parts[1], c = (Raw)parts[2], d = (Raw)parts[3];
    Raw low_ab = MM(unpacklo_epi32)(a, b), high_ab = MM(unpackhi_epi32)(a, b);
    Raw low_cd = MM(unpacklo_epi32)(c, d), high_cd = MM(unpackhi_epi32)(c, d);
    return (WeightGroup){{(Words)MM(unpacklo_epi64)(low_ab, low_cd), (Words)MM(unpackhi_epi64)(low_ab, low_cd),
                          (Words)MM(unpacklo_epi64)(high_ab, high_cd), (Words)MM(unpackhi_epi64)(high_ab, high_cd)}};
}
