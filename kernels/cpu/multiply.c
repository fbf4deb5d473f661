#include "multiply.h"

#include "unpack.h"

enum { L1_BUDGET = 24 << 10, PREFETCH_AHEAD = 2048, CACHE_LINE = 64 };

typedef f32x8 Widen(const uint8_t *row, int column);
typedef WeightGroup Unpack(const uint8_t *row, int group);

bool is_block_format(int64_t format) {
#define X(name, id) format == id ||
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
    for (int line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch(reading + PREFETCH_AHEAD + line);
}

INLINE void accumulate(WeightGroup w, int group, const Input *x, f32x8 *sums, int tokens) {
    for (int t = 0; t < tokens; t++) {
        const InputGroup *in = &x[t].groups[group];
        sums[t] = fmadd(__builtin_convertvector(dot_lanes(&w, in), f32x8), w.scales * in->scales, sums[t]);
    }
}

// A group is unpacked once for all tokens.
INLINE void multiply_blocks(Unpack *unpack, Decode *decode, const Matrix *m, const uint8_t *row, int rows,
                            const Input *x, float *const *y, int tokens) {
    int groups = m->cols / GROUP, rest = m->cols % GROUP;
    int group_bytes = m->row_bytes * GROUP / m->cols;
    for (int r = 0; r < rows; r++, row += m->row_bytes) {
        f32x8 sums[MAX_TILE];
        for (int t = 0; t < tokens; t++) sums[t] = splat(0);
        for (int g = 0; g < groups; g++) {
            prefetch(row + g * group_bytes, 3 * CACHE_LINE);
            accumulate(unpack(row, g), g, x, sums, tokens);
        }
        if (rest) accumulate(unpack_runs(decode, row, groups, rest), groups, x, sums, tokens);
        for (int t = 0; t < tokens; t++) y[t][r] = sum8(sums[t]);
    }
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
#define X(name, id)                                                                    \
    case id:                                                                           \
        if (tokens == 1)                                                               \
            multiply_blocks(unpack_##name, decode_##name, m, row, rows, x, y, 1);      \
        else                                                                           \
            multiply_blocks(unpack_##name, decode_##name, m, row, rows, x, y, tokens); \
        break;
        BLOCK_FORMATS(X)
#undef X
    }
}

INLINE f32x8 widen_run(Run run) {
    f32x8 weights;
    for (int i = 0; i < 8; i++) weights[i] = run.scale * (int8_t)(run.codes[i / 4] >> i % 4 * 8);
    return weights;
}

void dequantize_row(const Matrix *m, int index, float *y) {
    const uint8_t *row = m->data + index * m->row_bytes;
    for (int column = 0; column < m->cols; column += 8) switch (m->format) {
#define X(name, id) case id: store8(y + column, widen_##name(row, column)); break;
            FLOAT_FORMATS(X)
#undef X
#define X(name, id) case id: store8(y + column, widen_run(decode_##name(row, column / 8))); break;
            BLOCK_FORMATS(X)
#undef X
        }
}
