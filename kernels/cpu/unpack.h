// Unpacks each format's bytes into vectors.
#pragma once
#include <stdbool.h>

#include "../formats.h"
#include "group.h"

// Each of these returns weights column..column+7 of a row in a float format.

INLINE f32x8 widen_F32(const uint8_t *row, int column) { return load8(row + 4 * column); }
INLINE f32x8 widen_F16(const uint8_t *row, int column) { return load8_halves(row + 2 * column); }

INLINE f32x8 widen_BF16(const uint8_t *row, int column) {
    uint16_t __attribute__((vector_size(16))) tops;
    memcpy(&tops, row + 2 * column, sizeof tops);
    return (f32x8)(__builtin_convertvector(tops, u32x8) << 16);
}

#define X(name, id, ...) ID_##name = id,
enum { BLOCK_FORMATS(X) };
#undef X

// A group's grid indices, in pairs of 16 bits. find_indices assembles them well ahead of
// the unpacker: reading them straight back would stall it.
typedef struct {
    Words pairs[2];
} Indices;

INLINE bool has_indices(int format) {
    return format == ID_IQ1_S || format == ID_IQ1_M || format == ID_IQ2_XXS || format == ID_IQ2_XS || format == ID_IQ2_S ||
           (format == ID_IQ3_XXS && LANES != 16);
}

// An unpacker returns the group that starts a block, or with `half` = 1 the second one of a block of 256.
typedef WeightGroup Unpack(const uint8_t *block, int half, const Indices *indices);

#ifdef __AVX2__

#include "unpack/grids.h"
#include "unpack/k_quants.h"
#include "unpack/small_blocks.h"

#else

INLINE void find_indices(int format, const uint8_t *block, int half, Indices *found) {}

INLINE WeightGroup unpack_runs(Decode *decode, Layout layout, const uint8_t *block, int half) {
    // Plain arrays take a lane at a time, where clang would store and load a whole vector for each.
    union {
        struct {
            uint32_t codes[4][LANES];
            float scales[LANES], offsets[LANES];
        };
        WeightGroup whole;
    } w;
    for (int column = 0; column < GROUP; column += LANE)
#pragma GCC unroll 2
        for (int j = 0; j < 4; j += 2) {
            Run run = DECODE_RUN(decode, layout, block, (unsigned)(half * GROUP + column) / 8 + j / 2);
            int lane = lane_of(column);
            w.codes[j][lane] = (uint32_t)run.codes;
            w.codes[j + 1][lane] = (uint32_t)(run.codes >> 32);
            if (j == 0) w.scales[lane] = run.scale, w.offsets[lane] = run.offset;
        }
    return w.whole;
}

#define X(name, id, ...)                                                                       \
    INLINE WeightGroup unpack_##name(const uint8_t *block, int half, const Indices *indices) { \
        return unpack_runs(decode_##name, (Layout){__VA_ARGS__}, block, half);                 \
    }
BLOCK_FORMATS(X)
#undef X

#endif
