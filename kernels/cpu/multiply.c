#include "multiply.h"

#include "unpack.h"

enum { L1_BUDGET = 24 << 10, PREFETCH_AHEAD = 2048, CACHE_LINE = 64, INDEXED_AHEAD = 32 };

typedef f32x8 Widen(const uint8_t *row, int column);

bool is_block_format(int64_t format) {
#define X(name, id, ...) format == id ||
    return BLOCK_FORMATS(X) false;
#undef X
}

static void quantize_lane(const float *x, InputGroup *group, int lane) {
    // Magnitudes compare as integers, so that a NaN wins and reaches the result through the scale.
    uint32_t largest_bits = 0;
    for (int i = 0; i < LANE; i++) {
        uint32_t bits = load_u32((const uint8_t *)(x + i)) & 0x7fffffff;
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    float inverse = largest > 1e-30f ? 127 / largest : 0;

    int8_t codes[LANE];
    int sum = 0;
    for (int i = 0; i < LANE; i++) {
        float rounded = x[i] * inverse + ROUNDER;
        codes[i] = (int8_t)load_u32((const uint8_t *)&rounded);
        sum += codes[i];
    }
    // Stores of single lanes: other threads may be filling the rest of the group.
    for (int j = 0; j < 4; j++) memcpy((int32_t *)&group->codes[j] + lane, codes + 4 * j, 4);
    ((float *)&group->scales)[lane] = largest / 127;
    ((int32_t *)&group->bias)[lane] = -128 * sum;
}

void quantize(const float *x, InputGroup *groups, int begin, int end, int cols) {
    static const float zeros[LANE];
    if (end == cols) end = ceil_div(cols, GROUP) * GROUP;
    for (int column = begin; column < end; column += LANE)
        quantize_lane(column < cols ? x + column : zeros, &groups[column / GROUP], lane_of(column));
}

int tile_tokens(const Matrix *m) {
    int bytes = is_block_format(m->format) ? ceil_div(m->cols, GROUP) * sizeof(InputGroup) : m->cols * sizeof(float);
    return max(8, min(MAX_TILE, L1_BUDGET / bytes));
}

INLINE void prefetch(const uint8_t *reading, int bytes) {
    for (int line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch(reading + PREFETCH_AHEAD + line, 0, 3);
}

INLINE void accumulate(WeightGroup w, Layout layout, int group, const Input *x, Floats *sums, int tokens) {
    for (int t = 0; t < tokens; t++) {
        const InputGroup *in = &x[t].groups[group];
        Floats dots = to_floats((Words)dot_lanes(&w, in, layout.bits, layout.zero));
        if (layout.zero) {
            sums[t] = fmadd_lanes(dots, w.scales * in->scales, sums[t]);
        } else {
            Floats from_offsets = w.offsets * (-1.0f / 128) * to_floats((Words)in->bias);
            sums[t] = fmadd_lanes(fmadd_lanes(dots, w.scales, from_offsets), in->scales, sums[t]);
        }
    }
}

// A row may end inside a group. The inputs there are zero, so the next row's blocks do as filling, or after the last, zeros.
static __attribute__((noinline, cold)) const uint8_t *padded(const uint8_t *blocks, const uint8_t *end, uint8_t *room, int bytes) {
    return memcpy(memset(room, 0, bytes), blocks, end - blocks);
}

// A group is unpacked once for all tokens. A stride is a group or a block, whichever is longer.
// Only formats with blocks of 256 have indices to find.
INLINE void multiply_blocks(int format, Unpack *unpack, Layout layout, const Matrix *m, const uint8_t *row, int rows,
                            const Input *x, float *const *y, int tokens) {
    int per_stride = max(1, layout.block / GROUP), stride_bytes = per_stride * GROUP / layout.block * layout.block_bytes;
    int groups = ceil_div(m->cols, GROUP);
    const uint8_t *end = m->data + m->rows * m->row_bytes;
    uint8_t room[2 * GROUP];
    for (int r = 0; r < rows; r++, row += m->row_bytes) {
        Floats sums[MAX_TILE];
        for (int t = 0; t < tokens; t++) sums[t] = (Floats){0};
        const uint8_t *block = row;
        for (int first = 0; first < groups; first += INDEXED_AHEAD) {
            Indices indices[INDEXED_AHEAD];
            int count = min(INDEXED_AHEAD, groups - first);
            for (int g = 0, at = 0; g < count; g += per_stride, at += stride_bytes)
                for (int half = 0; half < per_stride; half++) find_indices(format, block + at, half, &indices[g + half]);
            for (int g = 0; g < count; g += per_stride, block += stride_bytes) {
                if (layout.block < GROUP && end - block < stride_bytes) block = padded(block, end, room, stride_bytes);
                prefetch(block, stride_bytes);
                accumulate(unpack(block, 0, &indices[g]), layout, first + g, x, sums, tokens);
                if (per_stride > 1) accumulate(unpack(block, 1, &indices[g + 1]), layout, first + g + 1, x, sums, tokens);
            }
        }
        for (int t = 0; t < tokens; t++) y[t][r] = sum8(fold_lanes(sums[t]));
    }
}

// A function per format, so that no format's loop shares registers or a stack frame with another's.
#define X(name, id, ...)                                                                                 \
    static __attribute__((noinline)) void multiply_##name(const Matrix *m, const uint8_t *row, int rows, \
                                                          const Input *x, float *const *y, int tokens) { \
        if (tokens == 1)                                                                                 \
            multiply_blocks(id, unpack_##name, (Layout){__VA_ARGS__}, m, row, rows, x, y, 1);            \
        else                                                                                             \
            multiply_blocks(id, unpack_##name, (Layout){__VA_ARGS__}, m, row, rows, x, y, tokens);       \
    }
BLOCK_FORMATS(X)
#undef X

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
#define X(name, id, ...) case id: multiply_##name(m, row, rows, x, y, tokens); break;
        BLOCK_FORMATS(X)
#undef X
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
