// Vector twins of formats/grids.h. Each lane has two runs, k = 0 and 1, and each fills two words of codes.
#pragma once
#include "points.h"

#define RUN(k) (2 * PLACE + (k))

INLINE Words pair(Words first, Words second) { return first | second << 16; }

// Returns the byte at `index` and the next, as a pair.
INLINE Words pair_at(Words bytes, Words index) { return choose(bytes, pair(index, index + 1) | 0x80008000); }

// Returns a pair of fields of `bits`, above the low bytes of a pair of indices. They start at `first` and `second`
// in the `bytes` (4 or 8) that each half has at p.
INLINE Words top_bits(const uint8_t *p, int bytes, int half, Words first, Words second, int bits) {
#if LANES == 16
    Words tops = bytes == 4 ? each_64(load_u64(p, 1)) : load(p, 8, 8, half);
    Words positions = (pair(first, second) + (bytes == 4) * 0x00200020 * halves(half)) << 8;
    Words fields = (Words)_mm512_multishift_epi64_epi8((Raw)positions, (Raw)tops);
#else
    UnsignedShorts at = (UnsignedShorts)pair(first, second);
    Words fields = (Words)((UnsignedShorts)choose(load(p, bytes, bytes, half), (Words)(at / 8 * 0x0101 + 0x0100)) * (256 >> at % 8));
#endif
    return fields & ((1 << bits) - 1) * 0x01000100;
}

// Returns the low bytes of both runs' indices, from 16 for each half.
INLINE Words low_bytes(const uint8_t *p, int half) {
#if LANES == 16
    Words indices = pair(RUN(0), RUN(1)) + 0x00100010 * halves(half);
    return (Words)_mm512_maskz_permutexvar_epi8(0x5555555555555555, (Raw)indices, _mm512_castsi256_si512(repeated(p, 32)));
#else
    return pair_at(load(p, 16, 16, half), RUN(0));
#endif
}

// Returns where a field starts, if every 16 bits hold four fields of 3.
INLINE Words threes(Words index) { return index / 4 * 16 + index % 4 * 3; }

INLINE void find_indices(int format, const uint8_t *block, int half, Indices *found) {
    Words *pairs = found->pairs;
    if (format == ID_IQ2_XXS) *pairs = pair_at(word_at(load(block + 2, 32, 32, half), 2 * PART), 4 * PART + 2 * SIDE);
    if (format == ID_IQ2_XS) *pairs = in_lane_order(load(block + 2, 32, 32, half)) & 0x01ff01ff;
    if (format == ID_IQ2_S) *pairs = low_bytes(block + 2, half) | top_bits(block + 66, 4, half, 2 * RUN(0), 2 * RUN(1), 2);
    if (format == ID_IQ1_S) *pairs = low_bytes(block + 2, half) | top_bits(block + 34, 8, half, threes(RUN(0)), threes(RUN(1)), 3);
    if (format == ID_IQ1_M) *pairs = low_bytes(block, half) | top_bits(block + 32, 8, half, 4 * RUN(0), 4 * RUN(1), 3);
    if (format == ID_IQ3_XXS)
        for (int k = 0; k < 2; k++) pairs[k] = pair_at(in_lane_order(load(block + 2, 32, 32, half)), 4 * PART + 2 * k);
}

// Moves bit i of a byte that fills its word to bit 3 of weight i's nibble. Adding 7 carries any single bit there.
INLINE Words spread_signs(Words repeated) { return ((repeated & 0x88442211) + 0x77777777) & 0x88888888; }

// Returns the sign nibbles of run k, from a byte for each run.
INLINE Words run_signs(const uint8_t *p, int half, int k) { return spread_signs(choose_in(p, half, RUN(k) * 0x01010101)); }

// Adds the eighth sign to each byte's seven.
INLINE Words completed(Words sevens) { return sevens | level_at(levels(0x8000008000808000, 0x0080800080000080), sevens ^ sevens >> 4); }

// Returns the sign nibbles of run k, from bytes 0 and 2 of each lane's word.
INLINE Words lane_signs(Words signs, int k) { return spread_signs(byte_repeated(signs, 4 * PART + 2 * k)); }

INLINE Words xxs_signs(Words words) {
    Words own = words >> 14 * SIDE;
    return completed((own & 127) | (own << 9 & 127 << 16));
}

// Returns d * unit * (2n + 1), where n is the low `bits` of each word.
INLINE Floats odd_multiples(Floats d, float unit, Words n, int bits) {
#if LANES == 16
    Words counting = COUNTING % (1 << bits);
    return d * (Floats)_mm512_permutexvar_epi32((Raw)n, (Raw)(to_floats(2 * counting + 1) * unit));
#else
    return d * fmadd(to_floats(n % (1 << bits)), splat(2 * unit), splat(unit));
#endif
}

INLINE WeightGroup look_up_runs(Words levels, const Words nibbles[2], Floats scales) {
    WeightGroup w = {.scales = scales};
    for (int j = 0; j < 4; j++) w.codes[j] = level_at(levels, nibbles[j / 2] >> j % 2 * 4);
    return w;
}

INLINE WeightGroup unpack_IQ2_XXS(const uint8_t *block, int half, const Indices *indices) {
    Words words = word_at(load(block + 2, 32, 32, half), 2 * PART + 1), nibbles[2];
    IQ2_XXS_points(indices->pairs, nibbles);
    for (int k = 0; k < 2; k++) nibbles[k] |= lane_signs(xxs_signs(words), k);
    return look_up_runs(levels(IQ2_XXS_LEVELS), nibbles, odd_multiples(splat_half(block), 0.125f, words >> 28, 4));
}

INLINE WeightGroup unpack_IQ2_XS(const uint8_t *block, int half, const Indices *indices) {
    UnsignedShorts both = (UnsignedShorts)in_lane_order(load(block + 2, 32, 32, half));
    Words signs = completed((Words)(both >> 9)), nibbles[2];
    IQ2_XS_points(indices->pairs, nibbles);
    for (int k = 0; k < 2; k++) nibbles[k] |= lane_signs(signs, k);
    Words scales = field_at(block + 66, half, 4 * PLACE);
    return look_up_runs(levels(IQ2_XS_LEVELS), nibbles, odd_multiples(splat_half(block), 0.125f, scales, 4));
}

INLINE WeightGroup unpack_IQ2_S(const uint8_t *block, int half, const Indices *indices) {
    Words nibbles[2];
    gather(IQ2_S_GRID, indices->pairs, nibbles);
    for (int k = 0; k < 2; k++) nibbles[k] |= run_signs(block + 34, half, k);
    Words scales = field_at(block + 74, half, 4 * PLACE);
    return look_up_runs(levels(IQ2_S_LEVELS), nibbles, odd_multiples(splat_half(block), 0.125f, scales, 4));
}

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

// Makes bit `bit` of each word the sign of all its nibbles.
INLINE Words shared_sign(Words words, int bit) { return (Words)((Ints)(words << (31 - bit)) >> 31) & 0x88888888; }

INLINE WeightGroup unpack_IQ1_S(const uint8_t *block, int half, const Indices *indices) {
    Words rest = choose(load(block + 34, 8, 8, half), 0x80800100 + 0x0202 * PART), nibbles[2];
    gather(IQ1_S_GRID, indices->pairs, nibbles);
    for (int k = 0; k < 2; k++) nibbles[k] |= shared_sign(rest, 15);
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat_half(block), 0.125f, rest >> 12, 3));
}

INLINE WeightGroup unpack_IQ1_M(const uint8_t *block, int half, const Indices *indices) {
    Words rest = byte_at(load(block + 32, 8, 8, half), PLACE), nibbles[2];
    gather(IQ1_S_GRID, indices->pairs, nibbles);
    for (int k = 0; k < 2; k++) nibbles[k] |= shared_sign(rest, 3 + 4 * k);
    Words scales = field_at(block + 48, half, threes(PLACE));
    return look_up_runs(levels(IQ1_S_LEVELS), nibbles, odd_multiples(splat_float(scattered_half(load_u64(block + 48, 8))), 0.125f, scales, 3));
}
