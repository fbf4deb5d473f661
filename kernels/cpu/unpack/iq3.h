// The grid formats that have two points to a run. Their `_points` return run k's magnitudes, with its second point in the high nibbles.
#pragma once
#include "grids.h"

#if LANES == 16

// Byte permutes look up a block's 64 points at once, in less time than gathers. Each point has a byte in both vectors,
// in the row's order. Its front is its first two magnitudes, of 3 bits each, and its back the other two.
typedef struct {
    Words fronts, backs;
} Points;

static Bytes IQ3_XXS_FRONTS[4], IQ3_XXS_BACKS[4], IQ3_S_FRONTS[8], IQ3_S_BACKS[2];

INLINE int two_magnitudes(uint32_t bytes) { return (bytes & 7) | (bytes >> 8 & 7) << 3; }

__attribute__((constructor)) static void split_grids(void) {
    for (int i = 0; i < 256; i++) {
        IQ3_XXS_FRONTS[i / 64][i % 64] = (int8_t)two_magnitudes(IQ3_XXS_GRID[i]);
        IQ3_XXS_BACKS[i / 64][i % 64] = (int8_t)two_magnitudes(IQ3_XXS_GRID[i] >> 16);
    }
    // This grid is sorted by backs, which rise by 3 at most within eight points. So only every eighth is kept, and the rise goes above the front.
    for (int i = 0; i < 512; i++) {
        int base = two_magnitudes(IQ3_S_GRID[i / 8 * 8] >> 16), rise = two_magnitudes(IQ3_S_GRID[i] >> 16) - base;
        IQ3_S_FRONTS[i / 64][i % 64] = (int8_t)(two_magnitudes(IQ3_S_GRID[i]) | rise << 6);
        IQ3_S_BACKS[i / 256][i / 8 % 32] = IQ3_S_BACKS[i / 256][i / 8 % 32 + 32] = (int8_t)base;
    }
}

INLINE Words merged(Words ones, Words zeros, uint32_t mask) { return (Words)_mm512_ternarylogic_epi32((Raw)zeros, (Raw)ones, (Raw)each(mask), 0xd8); }

// Looks up the low 6 bits of each index, in the second table where `second` is set.
INLINE Raw either_at(const Bytes *tables, Raw indices, __mmask64 second) {
    return _mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(indices, (Raw)tables[0]), second, indices, (Raw)tables[1]);
}

// Looks up all 8 bits, in four tables.
INLINE Raw any_at(const Bytes *tables, Raw indices) {
    __mmask64 seventh = _mm512_movepi8_mask((Raw)((Words)indices << 1)), eighth = _mm512_movepi8_mask(indices);
    return _mm512_mask_blend_epi8(eighth, either_at(tables, indices, seventh), either_at(tables + 2, indices, seventh));
}

INLINE Points IQ3_S_block(const uint8_t *block) {
    Raw low = _mm512_loadu_si512(block + 2);
    __mmask64 ninth = load_u64(block + 66, 1);
    Words fronts = (Words)_mm512_mask_blend_epi8(ninth, any_at(IQ3_S_FRONTS, low), any_at(IQ3_S_FRONTS + 4, low));
    return (Points){fronts, (Words)either_at(IQ3_S_BACKS, (Raw)((Words)low >> 3), ninth) + (fronts >> 6 & 0x03030303)};
}

INLINE Words run_points(Points points, int k) {
    Words fronts = in_lane_order(points.fronts), backs = in_lane_order(points.backs);
    Raw own = (Raw)(k ? merged(fronts >> 16, backs, 0xffff) : merged(fronts, backs << 16, 0xffff));
    // A word now has both fronts, and then both backs. The second point's magnitudes are taken from 4 bits below.
    Words starts = (Words)each_64(0x3330232013100300);
    Words first = (Words)_mm512_multishift_epi64_epi8((Raw)starts, own), second = (Words)_mm512_multishift_epi64_epi8((Raw)(starts + 0x04040404), own);
    return merged(first, second, 0x0f0f0f0f) & 0x77777777;
}

INLINE Words IQ3_XXS_points(const uint8_t *block, const Indices *indices, int k) {
    Raw low = _mm512_loadu_si512(block + 2);
    return run_points((Points){(Words)any_at(IQ3_XXS_FRONTS, low), (Words)any_at(IQ3_XXS_BACKS, low)}, k);
}

INLINE Words IQ3_S_points(const uint8_t *block, int half, int k) { return run_points(IQ3_S_block(block), k); }

#else

INLINE Words IQ3_XXS_points(const uint8_t *block, const Indices *indices, int k) {
    Words found[2];
    gather(IQ3_XXS_GRID, indices->pairs + k, found);
    return found[0] | found[1] << 4;
}

// It has both points that an index's low byte may mean, so that no index has to be assembled.
static uint32_t IQ3_S_RIVALS[256];

__attribute__((constructor)) static void pair_rivals(void) {
    for (int i = 0; i < 256; i++) IQ3_S_RIVALS[i] = IQ3_S_GRID[i] | IQ3_S_GRID[i + 256] << 4;
}

INLINE Words IQ3_S_points(const uint8_t *block, int half, int k) {
    Words tops = field_at(block + 66, half, 4 * PLACE) << 2, rivals[2];
    look_up_pairs(IQ3_S_RIVALS, block + 2 + 32 * half + 2 * k, 8, 8, 4, rivals);
    return (rivals[0] >> (tops >> 2 * k & 4) & 0x0f0f0f0f) | (rivals[1] << (~(tops >> (2 * k + 1)) & 4) & 0xf0f0f0f0);
}

#endif

INLINE WeightGroup unpack_IQ3_XXS(const uint8_t *block, int half, const Indices *indices) {
    Words words = load(block + 66, 16, 16, half), nibbles[2];
#pragma GCC unroll 2
    for (int k = 0; k < 2; k++) nibbles[k] = IQ3_XXS_points(block, indices, k) | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ3_XXS_LEVELS), nibbles, odd_multiples(splat_half(block), 0.25f, words >> 28, 4));
}

INLINE WeightGroup unpack_IQ3_S(const uint8_t *block, int half, const Indices *indices) {
    Words nibbles[2];
#pragma GCC unroll 2
    for (int k = 0; k < 2; k++) nibbles[k] = IQ3_S_points(block, half, k) | run_signs(block + 74, half, k);
    Words scales = load(block + 106, 4, 0, half) >> (4 * PART + 16 * halves(half));
    return look_up_runs(levels(IQ3_S_LEVELS), nibbles, odd_multiples(splat_half(block), 1, scales, 4));
}
