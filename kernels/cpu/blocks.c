// `multiply` for the block formats. One token meets each group as it is unpacked; more meet whole unpacked rows.
#include "tiles.h"
#include "unpack.h"

enum { PANEL_GROUPS = 512, INDEXED_AHEAD = 32 };  // a panel fits the second-level cache

// Where a row ends inside a group, the inputs are zero, and the blocks that follow are read as filling.
typedef struct {
    const uint8_t *first;
    int64_t row_bytes;
    int count, groups;
} Rows;

// Unpacks a row into `ready`, or with none, returns the lanes of its product with x.
// A stride is a group or a block, whichever is longer.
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

INLINE void multiply_one(int format, Unpack *unpack, Layout layout, Rows rows, const InputGroup *x, f32x8 *sums) {
    for (int r = 0; r < rows.count; r++, rows.first += rows.row_bytes)
        sums[r] = fold_lanes(pass_over_row(format, unpack, layout, rows.first, rows.groups, x, NULL));
}

typedef struct {
    void (*multiply_one)(Rows rows, const InputGroup *x, f32x8 *sums);
    void (*unpack_row)(const uint8_t *row, int groups, ReadyGroup *ready);
    Layout layout;
} Kernels;

#define X(name, id, ...)                                                                                    \
    static __attribute__((nonnull)) void multiply_one_##name(Rows rows, const InputGroup *x, f32x8 *sums) { \
        multiply_one(id, unpack_##name, (Layout){__VA_ARGS__}, rows, x, sums);                              \
    }                                                                                                       \
    static void unpack_row_##name(const uint8_t *row, int groups, ReadyGroup *ready) {                      \
        pass_over_row(id, unpack_##name, (Layout){__VA_ARGS__}, row, groups, NULL, ready);                  \
    }
BLOCK_FORMATS(X)
#undef X

#define X(name, id, ...) [id] = {multiply_one_##name, unpack_row_##name, {__VA_ARGS__}},
static const Kernels KERNELS[] = {BLOCK_FORMATS(X)};
#undef X

INLINE void store_sums(float *y, const f32x8 *lanes, int count) {
    int r = 0;
    for (; r + 8 <= count; r += 8) store8(y + r, sum8_each(lanes + r));
    for (; r < count; r++) y[r] = sum8(lanes[r]);
}

// Takes each row as it is unpacked, so that reading never pauses for long.
static void multiply_window(const Kernels *kernels, Rows rows, const Input *x, float *const *y, int column, int tokens) {
    MultiplyTile *tile = tile_for(kernels->layout.bits, kernels->layout.zero);
    ReadyGroup ready[PANEL_GROUPS];
    f32x8 sums[TILE * MAX_BAND];
    for (int r = 0; r < rows.count; r++) {
        kernels->unpack_row(rows.first + r * rows.row_bytes, rows.groups, ready);
        tile(&(Panel){ready, 1, rows.groups, kernels->layout.zero, sums + r}, x, tokens);
    }
    for (int t = 0; t < tokens; t++) store_sums(y[t] + column, sums + t * MAX_BAND, rows.count);
}

// Unpacks a panel of rows once, and passes every tile of tokens over it.
static void multiply_prompt(const Kernels *kernels, Rows rows, const Input *x, float *const *y, int column, int tokens) {
    ReadyGroup ready[PANEL_GROUPS];
    f32x8 sums[TILE * MAX_BAND];
    int fitting = PANEL_GROUPS / rows.groups, panel_rows = fitting < 8 ? fitting : fitting / 8 * 8;
    for (int first = 0; first < rows.count; first += panel_rows) {
        Panel panel = {ready, min(panel_rows, rows.count - first), rows.groups, kernels->layout.zero, sums};
        for (int r = 0; r < panel.rows; r++) kernels->unpack_row(rows.first + (first + r) * rows.row_bytes, rows.groups, ready + r * rows.groups);
        MultiplyTile *tile = prepare_for_tiles(ready, panel.rows * rows.groups, kernels->layout.bits, panel.zero);
        for (int t = 0; t < tokens; t += TILE) {
            int width = min(TILE, tokens - t);
            for (int i = 0; i < width; i++)
                for (int r = 0; r < panel.rows; r += CACHE_LINE / sizeof(float)) __builtin_prefetch(y[t + i] + column + first + r, 1);
            tile(&panel, x + t, width);
            for (int i = 0; i < width; i++) store_sums(y[t + i] + column + first, sums + i * MAX_BAND, panel.rows);
        }
    }
}

static void multiply_rows(const Kernels *kernels, Rows rows, const Input *x, float *const *y, int column, int tokens) {
    if (tokens > 1 && rows.groups <= PANEL_GROUPS)
        return (tokens <= TILE ? multiply_window : multiply_prompt)(kernels, rows, x, y, column, tokens);
    for (int t = 0; t < tokens; t++) {
        f32x8 sums[MAX_BAND];
        kernels->multiply_one(rows, x[t].groups, sums);
        store_sums(y[t] + column, sums, rows.count);
    }
}

// The matrix's last rows, whose filling would lie past its end, are multiplied from a copy.
void multiply_blocks(const Matrix *m, int first_row, int count, const Input *x, float *const *y, int tokens) {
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
