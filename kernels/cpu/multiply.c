#include "multiply.h"

#include "dot.h"
#include "unpack.h"

enum { PANEL_GROUPS = 512 };
enum { L1_BUDGET = 24 << 10, L2_BUDGET = 256 << 10, PREFETCH_AHEAD = 4096, CACHE_LINE = 64, INDEXED_AHEAD = 32 };

typedef f32x8 Widen(const uint8_t *row, int column);

bool is_block_format(int64_t format) {
#define X(name, id, ...) format == id ||
    return BLOCK_FORMATS(X) false;
#undef X
}

int batch_tokens(const Matrix *m) {
    if (!is_block_format(m->format)) return max(2, min(MAX_BATCH / 4, L1_BUDGET / 4 / (m->cols * sizeof(float)))) * 4;
    return max(2, min(MAX_BATCH / TILE, L2_BUDGET / TILE / (ceil_div(m->cols, GROUP) * sizeof(InputGroup)))) * TILE;
}

INLINE void prefetch(const uint8_t *reading, int bytes) {
    for (int line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch(reading + PREFETCH_AHEAD + line, 0, 3);
}

// Unpacks a row into `ready`, or with none, returns the lanes of its product with x.
// A stride is a group or a block, whichever is longer. Only formats with blocks of 256 have indices to find.
INLINE Floats pass_over_row(int format, Unpack *unpack, Layout layout, const uint8_t *block, int groups, const InputGroup *x, ReadyGroup *ready) {
    int per_stride = max(1, layout.block / GROUP), stride_bytes = per_stride * GROUP / layout.block * layout.block_bytes;
    int ahead = has_indices(format) ? INDEXED_AHEAD : groups;
    Floats sums = {0};
    for (int first = 0; first < groups; first += ahead) {
        Indices indices[INDEXED_AHEAD];
        int count = min(ahead, groups - first);
        for (int g = 0, at = 0; has_indices(format) && g < count; g += per_stride, at += stride_bytes)
            for (int half = 0; half < per_stride; half++) find_indices(format, block + at, half, &indices[g + half]);
        for (int g = 0; g < count; g += per_stride, block += stride_bytes) {
            prefetch(block, stride_bytes);
#pragma GCC unroll 2
            for (int half = 0; half < per_stride; half++) {
                ReadyGroup own;
                make_ready(x ? &own : ready++, unpack(block, half, has_indices(format) ? &indices[g + half] : NULL), layout.zero);
                if (x) accumulate(&own, &x, 1, layout.bits, layout.zero, &sums), x++;
            }
        }
    }
    return sums;
}

// Rows of a block format. Where a row ends inside a group, the inputs are zero, and the blocks that follow are read as filling.
typedef struct {
    const uint8_t *first;
    int64_t row_bytes;
    int count, groups;
} Rows;

typedef struct {
    void (*multiply_one)(Rows rows, const InputGroup *x, f32x8 *sums);
    void (*unpack_row)(const uint8_t *row, int groups, ReadyGroup *ready);
    Layout layout;
} Kernels;

INLINE void store_sums(float *y, const f32x8 *lanes, int count) {
    int r = 0;
    for (; r + 8 <= count; r += 8) store8(y + r, sum8_each(lanes + r));
    for (; r < count; r++) y[r] = sum8(lanes[r]);
}

INLINE void multiply_one(int format, Unpack *unpack, Layout layout, Rows rows, const InputGroup *x, f32x8 *sums) {
    for (int r = 0; r < rows.count; r++, rows.first += rows.row_bytes)
        sums[r] = fold_lanes(pass_over_row(format, unpack, layout, rows.first, rows.groups, x, NULL));
}

#define X(name, id, ...)                                                                                 \
    static __attribute__((nonnull)) void multiply_one_##name(Rows rows, const InputGroup *x, f32x8 *sums) { \
        multiply_one(id, unpack_##name, (Layout){__VA_ARGS__}, rows, x, sums);                              \
    }                                                                                                    \
    static void unpack_row_##name(const uint8_t *row, int groups, ReadyGroup *ready) {                   \
        pass_over_row(id, unpack_##name, (Layout){__VA_ARGS__}, row, groups, NULL, ready);               \
    }
BLOCK_FORMATS(X)
#undef X

#define X(name, id, ...) [id] = {multiply_one_##name, unpack_row_##name, {__VA_ARGS__}},
static const Kernels KERNELS[] = {BLOCK_FORMATS(X)};
#undef X

// Unpacked rows, and where the lanes of their products with a tile of tokens go.
typedef struct {
    const ReadyGroup *groups;
    int rows, row_groups, zero;
    f32x8 *sums;  // [TILE, MAX_BAND]
} Panel;

INLINE void multiply_tile(const Panel *panel, int bits, bool offsets, const Input *x, int first, int tokens) {
    const ReadyGroup *ready = panel->groups;
    int rows = panel->rows, groups = panel->row_groups, zero = offsets ? 0 : panel->zero;
    if (!offsets && !zero) __builtin_unreachable();
    f32x8 *sums = panel->sums + first * MAX_BAND;
    for (int r = 0; r < rows; r++) {
        Floats lanes[TILE];
        const InputGroup *inputs[TILE];
        for (int t = 0; t < tokens; t++) lanes[t] = (Floats){0}, inputs[t] = x[first + t].groups;
        for (int g = 0; g < groups; g++) {
            accumulate(ready++, inputs, tokens, bits, zero, lanes);
            for (int t = 0; t < tokens; t++) inputs[t]++;
        }
        for (int t = 0; t < tokens; t++) sums[t * MAX_BAND + r] = fold_lanes(lanes[t]);
    }
}

// Formats with the same kind of codes share these. A constant count of tokens keeps the sums in registers.
typedef void MultiplyTile(const Panel *panel, const Input *x, int tokens);

#define TILES(name, bits, offsets)                                                  \
    static void name(const Panel *panel, const Input *x, int tokens) {              \
        if (tokens == TILE) return multiply_tile(panel, bits, offsets, x, 0, TILE); \
        if (tokens & 4) multiply_tile(panel, bits, offsets, x, 0, 4);               \
        if (tokens & 2) multiply_tile(panel, bits, offsets, x, tokens & 4, 2);      \
        if (tokens & 1) multiply_tile(panel, bits, offsets, x, tokens - 1, 1);      \
    }
TILES(tile_with_offsets, 5, true)
TILES(tile_of_5_bits, 5, false)
TILES(tile_of_6_bits, 6, false)
TILES(tile_of_7_bits, 7, false)
TILES(tile_of_8_bits, 8, false)
#if FLIPPED
TILES(tile_of_split_signs, SPLIT, false)
#endif

// A panel of rows is unpacked once, and all tiles of tokens pass over it.
// A lone tile takes each row as it is unpacked, so that reading never pauses for long.
static void multiply_many(const Kernels *kernels, Rows rows, const Input *x, float *const *y, int column, int tokens) {
    static MultiplyTile *const by_bits[] = {tile_of_5_bits, tile_of_6_bits, tile_of_7_bits, tile_of_8_bits};
    Layout layout = kernels->layout;
    MultiplyTile *tile = layout.zero ? by_bits[max(0, layout.bits - 5)] : tile_with_offsets;
    ReadyGroup ready[PANEL_GROUPS];
    f32x8 sums[TILE * MAX_BAND];
    for (int first = 0, panel_rows = PANEL_GROUPS / rows.groups / 8 * 8; first < rows.count; first += panel_rows) {
        int count = min(panel_rows, rows.count - first);
        for (int r = 0; r < count; r++) {
            kernels->unpack_row(rows.first + (first + r) * rows.row_bytes, rows.groups, ready + (tokens > TILE ? r * rows.groups : 0));
            if (tokens <= TILE) tile(&(Panel){ready, 1, rows.groups, layout.zero, sums + r}, x, tokens);
        }
#if FLIPPED
        for (int g = 0; layout.bits == 8 && tokens > TILE && g < count * rows.groups; g++) split_signs(&ready[g]), tile = tile_of_split_signs;
#endif
        for (int t = 0; t < tokens; t += TILE) {
            int width = min(TILE, tokens - t);
            if (tokens > TILE) tile(&(Panel){ready, count, rows.groups, layout.zero, sums}, x + t, width);
            for (int i = 0; i < width; i++) store_sums(y[t + i] + column + first, sums + i * MAX_BAND, count);
        }
    }
}

static void multiply_rows(const Kernels *kernels, Rows rows, const Input *x, float *const *y, int column, int tokens) {
    if (tokens > 1 && 8 * rows.groups <= PANEL_GROUPS) return multiply_many(kernels, rows, x, y, column, tokens);
    for (int t = 0; t < tokens; t++) {
        f32x8 sums[MAX_BAND];
        kernels->multiply_one(rows, x[t].groups, sums);
        store_sums(y[t] + column, sums, rows.count);
    }
}

// The matrix's last rows, whose filling would lie past its end, are multiplied from a copy.
static void multiply_blocks(const Matrix *m, int first_row, int count, const Input *x, float *const *y, int tokens) {
    const Kernels *kernels = &KERNELS[m->format];
    Rows rows = {m->data + first_row * m->row_bytes, m->row_bytes, count, ceil_div(m->cols, GROUP)};
    int filling = (rows.groups * GROUP - m->cols) / kernels->layout.block * kernels->layout.block_bytes;
    if (filling) rows.count = max(0, min(count, m->rows - ceil_div(filling, m->row_bytes) - first_row));
    multiply_rows(kernels, rows, x, y, 0, tokens);
    if (rows.count == count) return;

    int done = rows.count, bytes = (count - done) * m->row_bytes;
    uint8_t copy[bytes + filling];
    memcpy(copy, rows.first + done * m->row_bytes, bytes);
    memset(copy + bytes, 0, filling);
    multiply_rows(kernels, (Rows){copy, m->row_bytes, count - done, rows.groups}, x, y, done, tokens);
}

INLINE void multiply_floats(Widen *widen, const Matrix *m, const uint8_t *row, int rows, const Input *x,
                            float *const *y, int tokens) {
    int weight_bytes = m->row_bytes / m->cols;
    for (int r = 0; r < rows; r++, row += m->row_bytes) {
        f32x8 even[4] = {0}, odd[4] = {0};
        for (int column = 0; column < m->cols; column += 16) {
            prefetch(row + column * weight_bytes, CACHE_LINE);
            f32x8 first = widen(row, column), second = widen(row, column + 8);
            for (int t = 0; t < tokens; t++) {
                even[t] = fmadd(first, load8(x[t].values + column), even[t]);
                odd[t] = fmadd(second, load8(x[t].values + column + 8), odd[t]);
            }
        }
        for (int t = 0; t < tokens; t++) y[t][r] = sum8(even[t] + odd[t]);
    }
}

// A constant token count keeps the sums in registers.
void multiply(const Matrix *m, int first_row, int rows, const Input *x, float *const *y, int tokens) {
    const uint8_t *row = m->data + first_row * m->row_bytes;
    int t = 0;
    switch (m->format) {
#define X(name, id)                                                                                \
    case id:                                                                                       \
        for (; t + 4 <= tokens; t += 4) multiply_floats(widen_##name, m, row, rows, x + t, y + t, 4); \
        for (; t < tokens; t++) multiply_floats(widen_##name, m, row, rows, x + t, y + t, 1);      \
        break;
        FLOAT_FORMATS(X)
#undef X
    default:
        multiply_blocks(m, first_row, rows, x, y, tokens);
    }
}

INLINE void dequantize_blocks(Decode *decode, Layout layout, const uint8_t *row, int cols, float *y) {
    for (unsigned index = 0; index < cols / 8; index++) {
        Run run = DECODE_RUN(decode, layout, row, index);
        u32x8 codes;
        for (int i = 0; i < 8; i++) codes[i] = (uint8_t)(run.codes >> 8 * i);
        store8(y + 8 * index, run.scale * __builtin_convertvector((i32x8)codes - layout.zero, f32x8) + run.offset);
    }
}

void dequantize_row(const Matrix *m, int index, float *y) {
    const uint8_t *row = m->data + index * m->row_bytes;
    switch (m->format) {
#define X(name, id) case id: for (int c = 0; c < m->cols; c += 8) store8(y + c, widen_##name(row, c)); break;
        FLOAT_FORMATS(X)
#undef X
#define X(name, id, ...) case id: dequantize_blocks(decode_##name, (Layout){__VA_ARGS__}, row, m->cols, y); break;
        BLOCK_FORMATS(X)
#undef X
    }
}
