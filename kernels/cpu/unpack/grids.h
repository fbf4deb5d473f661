// Vector twins of formats/grids.h. Each lane has two runs, k = 0 and 1, and each fills two words of codes.
#pragma once
#include "lanes.h"

#define RUN(k) (2 * PLACE + (k))

// The entry for the first or second index of each lane's pair.
INLINE Words gather(const uint32_t *grid, const Words *pairs, int second) {
#if LANES == 16
    // Seeing a full mask, GCC would not clear the target, and each gather would wait for that register's last value.
    unsigned all = 0xffff;
    __asm__("" : "+r"(all));
    return (Words)_mm512_mask_i32gather_epi32((Raw){0}, all, (Raw)(second ? *pairs >> 16 : *pairs & 0xffff), grid, 4);
#else
    // Plain loads, because the gather instruction is slow on many processors that stop at AVX2.
    uint32_t e[8];
    for (int lane = 0; lane < 8; lane++) e[lane] = grid[load_u16((const uint8_t *)pairs + 4 * lane + 2 * second)];
    return (Words){e[0], e[1], e[2], e[3], e[4], e[5], e[6], e[7]};
#endif
}

INLINE Words pair(Words first, Words second) { return first | second << 16; }

// The byte at `index` and the next, as a pair.
INLINE Words pair_at(Words bytes, Words index) { return choose(bytes, pair(index, index + 1) | 0x80008000); }

// A pair of indices' `bits` above their low bytes, which start at a pair of `positions` in `tops`.
INLINE Words top_bits(Words tops, Words positions, int bits) {
    UnsignedShorts at = (UnsignedShorts)positions;
    UnsignedShorts fields = (UnsignedShorts)choose(tops, (Words)(at / 8 * 0x0101 + 0x0100)) * (256 >> at % 8);
    return (Words)fields & ((1 << bits) - 1) * 0x01000100;
}

// Low bytes in the order of their runs, and `bits` more for the first run at `position`, and `gap` later for the second.
INLINE Words run_indices(const uint8_t *low, int half, Words tops, Words position, int gap, int bits) {
    return pair_at(load(low, 16, 16, half), RUN(0)) | top_bits(tops, pair(position, position + gap), bits);
}

// Where a field starts, if every 16 bits hold four fields of 3.
INLINE Words threes(Words index) { return index / 4 * 16 + index % 4 * 3; }

INLINE void find_indices(int format, const uint8_t *block, int half, Indices *found) {
    Words *pairs = found->pairs;
    if (format == ID_IQ2_XXS) *pairs = pair_at(word_at(load(block + 2, 32, 32, half), 2 * PART), 4 * PART + 2 * SIDE);
    if (format == ID_IQ2_XS) *pairs = in_lane_order(load(block + 2, 32, 32, half)) & 0x01ff01ff;
    if (format == ID_IQ2_S) *pairs = run_indices(block + 2, half, load(block + 66, 4, 4, half), 2 * RUN(0), 2, 2);
    if (format == ID_IQ1_S) *pairs = run_indices(block + 2, half, load(block + 34, 8, 8, half), threes(RUN(0)), 3, 3);
    if (format == ID_IQ1_M) *pairs = run_indices(block, half, load(block + 32, 8, 8, half), 4 * RUN(0), 4, 3);
    if (format == ID_IQ3_XXS || format == ID_IQ3_S)
        for (int k = 0; k < 2; k++) {
            pairs[k] = pair_at(in_lane_order(load(block + 2, 32, 32, half)), 4 * PART + 2 * k);
            if (format == ID_IQ3_S) pairs[k] |= top_bits(load(block + 66, 4, 4, half), pair(2 * RUN(k), 2 * RUN(k) + 1), 1);
        }
}

// sign_nibbles, of the byte at `index`.
INLINE Words signs_at(Words bytes, Words index) { return ((byte_repeated(bytes, index) & 0x88442211) + 0x77777777) & 0x88888888; }

// Each byte's seven signs, with the eighth.
INLINE Words completed(Words sevens) { return sevens | level_at(levels(0x8000008000808000, 0x0080800080000080), sevens ^ sevens >> 4); }

// Each lane's signs in bytes 0 and 2 of its word.
INLINE Words lane_signs(Words signs, int k) { return signs_at(signs, 4 * PART + 2 * k); }

INLINE Words xxs_signs(Words words) {
    Words own = words >> 14 * SIDE;
    return completed((own & 127) | (own << 9 & 127 << 16));
}

INLINE Floats odd_multiples(Floats d, Words n) { return fmadd_lanes(d + d, to_floats(n), d); }

INLINE WeightGroup look_up_runs(Words levels, const Words nibbles[2], Floats scales) {
    WeightGroup w = {.scales = scales};
    for (int j = 0; j < 4; j++) w.codes[j] = level_at(levels, nibbles[j / 2] >> j % 2 * 4);
    return w;
}

INLINE WeightGroup unpack_IQ2_XXS(const uint8_t *block, int half, const Indices *indices) {
    Words words = word_at(load(block + 2, 32, 32, half), 2 * PART + 1), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_XXS_GRID, indices->pairs, k) | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ2_XXS_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, words >> 28));
}

INLINE WeightGroup unpack_IQ2_XS(const uint8_t *block, int half, const Indices *indices) {
    UnsignedShorts both = (UnsignedShorts)in_lane_order(load(block + 2, 32, 32, half));
    Words signs = completed((Words)(both >> 9)), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_XS_GRID, indices->pairs, k) | lane_signs(signs, k);
    Words scales = load(block + 66, 4, 4, half) >> 4 * PLACE & 15;
    return look_up_runs(levels(IQ2_XS_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, scales));
}

INLINE WeightGroup unpack_IQ2_S(const uint8_t *block, int half, const Indices *indices) {
    Words signs = load(block + 34, 16, 16, half), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ2_S_GRID, indices->pairs, k) | signs_at(signs, RUN(k));
    Words scales = load(block + 74, 4, 4, half) >> 4 * PLACE & 15;
    return look_up_runs(levels(IQ2_S_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, scales));
}

// IQ3 has two points to a run.
INLINE Words gather_both(const uint32_t *grid, const Words *pairs) { return gather(grid, pairs, 0) | gather(grid, pairs, 1) << 4; }

INLINE WeightGroup unpack_IQ3_XXS(const uint8_t *block, int half, const Indices *indices) {
    Words words = load(block + 66, 16, 16, half), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather_both(IQ3_XXS_GRID, indices->pairs + k) | lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ3_XXS_LEVELS), nibbles, odd_multiples(splat_half(block) / 4, words >> 28));
}

INLINE WeightGroup unpack_IQ3_S(const uint8_t *block, int half, const Indices *indices) {
    Words signs = load(block + 74, 16, 16, half), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather_both(IQ3_S_GRID, indices->pairs + k) | signs_at(signs, RUN(k));
    Words scales = load(block + 106, 4, 0, half) >> (4 * PART + 16 * halves(half)) & 15;
    return look_up_runs(levels(IQ3_S_LEVELS), nibbles, odd_multiples(splat_half(block), scales));
}

// Bit `bit` of each word, as the sign of all its nibbles.
INLINE Words shared_sign(Words words, int bit) { return (Words)((Ints)(words << (31 - bit)) >> 31) & 0x88888888; }

INLINE WeightGroup unpack_IQ1_S(const uint8_t *block, int half, const Indices *indices) {
    Words rest = choose(load(block + 34, 8, 8, half), 0x80800100 + 0x0202 * PART), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ1_S_GRID, indices->pairs, k) | shared_sign(rest, 15);
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat_half(block) / 8, rest >> 12 & 7));
}

INLINE WeightGroup unpack_IQ1_M(const uint8_t *block, int half, const Indices *indices) {
    Words rest = byte_at(load(block + 32, 8, 8, half), PLACE), nibbles[2];
    for (int k = 0; k < 2; k++) nibbles[k] = gather(IQ1_S_GRID, indices->pairs, k) | shared_sign(rest, 3 + 4 * k);
    Words scales = load(block + 48, 4, 4, half) >> threes(PLACE) & 7;
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat_float(scattered_half(load_u64(block + 48, 8)) / 8), scales));
}
