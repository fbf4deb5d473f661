// Multiplies unpacked rows by a tile of tokens. Formats with the same kind of codes share these loops.
#pragma once
#include "dot.h"
#include "multiply.h"

// A tile's inputs for this many groups stay in the first-level cache while a panel's rows pass over them.
enum { SPAN = 2048 / GROUP };

// Unpacked rows, and where the lanes of their products with a tile of tokens go.
typedef struct {
    const WeightGroup *groups;
    int rows, row_groups, zero;
    f32x8 *sums;  // [TILE, MAX_BAND]
} Panel;

#if LANES == 16
// A single row is limited by its loads. With 32 registers, two rows can share the loads of the inputs.
INLINE void multiply_two_rows(const WeightGroup *ready, int groups, int bits, int zero, const Input *x, int tokens, f32x8 *sums) {
    Floats lanes[2][TILE];
    for (int t = 0; t < tokens; t++) lanes[0][t] = lanes[1][t] = (Floats){0};
    for (int g = 0; g < groups; g++)
#pragma GCC unroll 8
        for (int t = 0; t < tokens; t++) {
            InputGroup held = x[t].groups[g];
            // Otherwise the compiler loads them for each row.
            __asm__("" : "+v"(held.codes[0]), "+v"(held.codes[1]), "+v"(held.codes[2]), "+v"(held.codes[3]));
            for (int r = 0; r < 2; r++) accumulate(&ready[r * groups + g], &held, bits, zero, &lanes[r][t]);
        }
    for (int t = 0; t < tokens; t++)
        for (int r = 0; r < 2; r++) sums[t * MAX_BAND + r] = fold_lanes(&lanes[r][t]);
}
#endif

// Adds the products of a row's groups [begin, end) to `running`, which holds those of the groups before them.
INLINE void multiply_span(const WeightGroup *row, int begin, int end, int bits, int zero, const Input *x, int tokens,
                          Floats running[][TURNS]) {
#pragma GCC unroll 2
    for (int turn = 0; turn < TURNS; turn++) {  // The registers hold only one turn's sums.
        Floats lanes[TILE];
        const InputGroup *inputs[TILE];
        for (int t = 0; t < tokens; t++) lanes[t] = begin ? running[t][turn] : (Floats){0}, inputs[t] = x[t].groups + begin + turn;
        for (const WeightGroup *w = row + begin + turn; w < row + end; w += TURNS)
#pragma GCC unroll 8
            for (int t = 0; t < tokens; t++) {
                accumulate(w, inputs[t], bits, zero, &lanes[t]);
                inputs[t] = opaque(inputs[t] + TURNS);
            }
        for (int t = 0; t < tokens; t++) running[t][turn] = lanes[t];
    }
}

INLINE void multiply_tile(const Panel *panel, int bits, bool offsets, const Input *x, int first, int tokens) {
    const WeightGroup *ready = panel->groups;
    int rows = panel->rows, groups = panel->row_groups, zero = offsets ? 0 : bits == 8 ? 128 : panel->zero;
    if (!offsets && !zero) __builtin_unreachable();
    f32x8 *sums = panel->sums + first * MAX_BAND;
#if LANES == 16
    for (; rows >= 2; rows -= 2, sums += 2, ready += 2 * groups) multiply_two_rows(ready, groups, bits, zero, x + first, tokens, sums);
#endif
    Floats running[MAX_BAND][TILE][TURNS];
    for (int begin = 0; begin < groups; begin += SPAN)
        for (int r = 0, end = min(begin + SPAN, groups); r < rows; r++) {
            Floats(*own)[TURNS] = running[groups > SPAN ? r : 0];  // Short rows leave the cache to the inputs.
            multiply_span(ready + r * groups, begin, end, bits, zero, x + first, tokens, own);
            for (int t = 0; end == groups && t < tokens; t++) sums[t * MAX_BAND + r] = fold_lanes(own[t]);
        }
}

// A constant count of tokens keeps the sums in registers.
typedef void MultiplyTile(const Panel *panel, const Input *x, int tokens);

#define TILES(name, bits, offsets)                                                  \
    static void name(const Panel *panel, const Input *x, int tokens) {              \
        if (tokens == TILE) return multiply_tile(panel, bits, offsets, x, 0, TILE); \
        if (tokens & 4) multiply_tile(panel, bits, offsets, x, 0, 4);               \
        if (tokens & 2) multiply_tile(panel, bits, offsets, x, tokens & 4, 2);      \
        if (tokens & 1) multiply_tile(panel, bits, offsets, x, tokens - 1, 1);      \
    }
TILES(tile_with_offsets, 6, true)
TILES(tile_of_6_bits, 6, false)
TILES(tile_of_7_bits, 7, false)
TILES(tile_of_8_bits, 8, false)

INLINE MultiplyTile *tile_for(int bits, int zero) {
    if (!zero) return tile_with_offsets;
    return bits <= 6 ? tile_of_6_bits : bits == 7 ? tile_of_7_bits : tile_of_8_bits;
}
