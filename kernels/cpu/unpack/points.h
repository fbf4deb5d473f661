// Looks up the grid formats' points, as a nibble for each magnitude. Desktop processors gather slowly, so small grids are permuted.
//
// IQ1 and IQ2 have a point to a run, and both runs' are found at once. IQ3 has two, of which the second takes the high nibbles.
#pragma once
#include "lanes.h"

#if LANES == 16

// Finds the grid's entries for the first and the second index of each lane's pair.
// The microcode fix for Downfall slows AVX-512's gather on Ice Lake, Tiger Lake and Rocket Lake.
INLINE void gather(const uint32_t *grid, const Words *pairs, Words found[2]) {
    // Seeing a full mask, the compiler would not clear the target, and each gather would wait for that register's last value.
    unsigned all = 0xffff;
    __asm__("" : "+r"(all));
    for (int k = 0; k < 2; k++) found[k] = (Words)_mm512_mask_i32gather_epi32((Raw){0}, all, (Raw)(k ? *pairs >> 16 : *pairs & 0xffff), grid, 4);
}

// These grids' magnitudes have 2 bits, so a point's second half fits between those of its first.
static UnsignedShorts IQ2_XXS_FOLDED[256 / 32], IQ2_XS_FOLDED[512 / 32];

__attribute__((constructor)) static void fold_grids(void) {
    for (int i = 0; i < 256; i++) IQ2_XXS_FOLDED[i / 32][i % 32] = (uint16_t)(IQ2_XXS_GRID[i] | IQ2_XXS_GRID[i] >> 16 << 2);
    for (int i = 0; i < 512; i++) IQ2_XS_FOLDED[i / 32][i % 32] = (uint16_t)(IQ2_XS_GRID[i] | IQ2_XS_GRID[i] >> 16 << 2);
}

INLINE Raw by_bit(Raw indices, short bit, Raw clear, Raw set) {
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(bit)), clear, set);
}

INLINE Raw among_256(const UnsignedShorts *folded, Raw indices) {
    Raw among_64[4];
    for (int i = 0; i < 4; i++) among_64[i] = _mm512_permutex2var_epi16((Raw)folded[2 * i], indices, (Raw)folded[2 * i + 1]);
    return by_bit(indices, 128, by_bit(indices, 64, among_64[0], among_64[1]), by_bit(indices, 64, among_64[2], among_64[3]));
}

INLINE void unfold(Words both, Words found[2]) {
    found[0] = merged(both, both << 14, 0xffff) & 0x33333333;
    found[1] = merged(both >> 16, both >> 2, 0xffff) & 0x33333333;
}

INLINE void IQ2_XXS_points(const Words *pairs, Words found[2]) { unfold((Words)among_256(IQ2_XXS_FOLDED, (Raw)*pairs), found); }

INLINE void IQ2_XS_points(const Words *pairs, Words found[2]) {
    Raw indices = (Raw)*pairs;
    unfold((Words)by_bit(indices, 256, among_256(IQ2_XS_FOLDED, indices), among_256(IQ2_XS_FOLDED + 8, indices)), found);
}

// Byte permutes look up an IQ3 block's 64 points at once. Each point has a byte in both vectors, in the row's order.
// Its front is its first two magnitudes, of 3 bits each, and its back the other two.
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

// These are plain loads, because the gather instruction is slow on many processors that stop at AVX2.
// One load gets a lane's two indices, of `bits` each. They lie `step` bytes after those of the part before, and
// `side_step` after those of the other side. A lane is finished before the next, or they would not fit the registers.
INLINE void look_up_pairs(const uint32_t *grid, const uint8_t *p, int bits, int step, int side_step, Words found[2]) {
    Words first = {0}, second = {0};
#define LOOK_UP(lane)                                                                           \
    {                                                                                           \
        const uint8_t *at = p + lane % 4 * step + lane / 4 * side_step;                         \
        uint32_t both = bits == 8 ? load_u16(at) : load_u32(at);                                \
        __asm__("" : "+r"(both));                                                               \
        Words a = HIDDEN(each(grid[both % (1 << bits)])), b = HIDDEN(each(grid[both >> bits])); \
        first = lane ? BLEND(first, a, 1 << lane) : a;                                          \
        second = lane ? BLEND(second, b, 1 << lane) : b;                                        \
        __asm__ volatile("" : "+x"(first), "+x"(second));                                       \
    }
    LOOK_UP(0) LOOK_UP(1) LOOK_UP(2) LOOK_UP(3) LOOK_UP(4) LOOK_UP(5) LOOK_UP(6) LOOK_UP(7)
#undef LOOK_UP
    found[0] = first, found[1] = second;
}

INLINE void gather(const uint32_t *grid, const Words *pairs, Words found[2]) { look_up_pairs(grid, (const uint8_t *)pairs, 16, 4, 16, found); }
INLINE void IQ2_XXS_points(const Words *pairs, Words found[2]) { gather(IQ2_XXS_GRID, pairs, found); }
INLINE void IQ2_XS_points(const Words *pairs, Words found[2]) { gather(IQ2_XS_GRID, pairs, found); }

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
