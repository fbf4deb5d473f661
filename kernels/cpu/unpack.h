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

#define X(name, id, ...) ID_##name = id,
enum { BLOCK_FORMATS(X) };
#undef X

// A group's grid indices, where they need assembling. find_indices does that well ahead of
// the unpacker: reading them straight back would stall it.
typedef struct {
    u16x16 sixteens[2];
} Indices;

// Block formats: the group that starts a block, or with `half` = 1 the second one of a block of 256.
// The row's end may cut it to `columns`. The inputs there are zero, so any finite weights will do.
typedef WeightGroup Unpack(const uint8_t *block, int half, int columns, const Indices *indices);

#ifdef __AVX2__

#include "unpack/grids.h"
#include "unpack/k_quants.h"
#include "unpack/small_blocks.h"

#else

INLINE void find_indices(int format, const uint8_t *block, int half, Indices *found) {}

INLINE WeightGroup unpack_runs(Decode *decode, Layout layout, const uint8_t *block, int half, int columns) {
    WeightGroup w = {0};
    for (int column = 0; column < columns; column += LANE)
        for (int j = 0; j < 4; j += 2) {
            Run run = DECODE_RUN(decode, layout, block, (unsigned)(half * GROUP + column) / 8 + j / 2);
            int lane = lane_of(column);
            w.codes[j][lane] = (uint32_t)run.codes;
            w.codes[j + 1][lane] = (uint32_t)(run.codes >> 32);
            if (j == 0) w.scales[lane] = run.scale, w.offsets[lane] = run.offset;
        }
    return w;
}

#define X(name, id, ...)                                                                                    \
    INLINE WeightGroup unpack_##name(const uint8_t *block, int half, int columns, const Indices *indices) { \
        return unpack_runs(decode_##name, (Layout){__VA_ARGS__}, block, half, columns);                     \
    }
BLOCK_FORMATS(X)
#undef X

#endif
