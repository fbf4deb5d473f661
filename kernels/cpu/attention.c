// Causal attention over an fp16 cache, with a running softmax over fixed tiles of positions.
// A token's sums are the same in a prompt chunk and in a window.
//
//   keys    [kv_heads, capacity / KV_TILE, head_size, KV_TILE]: a tile's scores need no shuffle
//   values  [kv_heads, capacity, head_size]
#include <math.h>

#include "host.h"
#include "vectors.h"

enum { VECTORS = KV_TILE / 8, PAIR = 2 };

static void rotate_and_store(const void *args, int begin, int end) {
    const Attention *s = args;
    int size = s->head_size;
    for (int64_t t = begin; t < end; t++) {
        int position = *s->position + t;
        float key[MAX_HEAD_SIZE];
        Rotation rotation;
        set_rotation(&rotation, &s->rope, position);
        for (int64_t head = t * s->heads; head < (t + 1) * s->heads; head++)
            rotate(&rotation, s->q + head * size, s->rotated_q + head * size, size);
        for (int head = 0; head < s->kv_heads; head++) {
            int64_t source = (t * s->kv_heads + head) * size, cell = head * s->capacity + position;
            uint16_t *keys = s->keys + (cell - cell % KV_TILE) * size + cell % KV_TILE;
            rotate(&rotation, s->k + source, key, size);
            for (int i = 0; i < size; i++) keys[i * KV_TILE] = float_to_half(key[i]);
            for (int i = 0; i < size; i++) s->values[cell * size + i] = float_to_half(s->v[source + i]);
        }
    }
}

// One query head's softmax so far.
typedef struct {
    float largest, fade;  // `fade` rescales the earlier tiles' sums to the current `largest`
    f32x8 total;
    float weights[KV_TILE];
} Softmax;

INLINE void absorb(Softmax *softmax, f32x8 *scores, int visible) {
    const i32x8 lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    f32x8 top = splat(softmax->largest);
    for (int v = 0; v < VECTORS; v++) top = select8((lanes + 8 * v < visible) & (scores[v] > top), scores[v], top);
    float largest = top[0];
    for (int i = 1; i < 8; i++) largest = top[i] > largest ? top[i] : largest;

    softmax->fade = largest == softmax->largest ? 1 : expf(softmax->largest - largest);
    softmax->largest = largest;
    softmax->total *= softmax->fade;
    for (int v = 0; v < VECTORS; v++) {
        f32x8 weights = select8(lanes + 8 * v < visible, exp8(scores[v] - largest), splat(0));
        softmax->total += weights;
        store8(softmax->weights + 8 * v, weights);
    }
}

// Adds a tile's weighted values to 8 * vectors neighbouring dimensions of each head's y.
INLINE void mix(const Softmax *softmax, const uint16_t *values, int visible, float *y, int size, int heads, int vectors) {
    f32x8 sums[PAIR][VECTORS];
    for (int h = 0; h < heads; h++)
        for (int v = 0; v < vectors; v++) sums[h][v] = load8(y + h * size + 8 * v) * softmax[h].fade;
    for (int p = 0; p < visible; p++)
        for (int v = 0; v < vectors; v++) {
            f32x8 value = load8_halves(values + p * size + 8 * v);
            for (int h = 0; h < heads; h++) sums[h][v] = fmadd(splat(softmax[h].weights[p]), value, sums[h][v]);
        }
    for (int h = 0; h < heads; h++)
        for (int v = 0; v < vectors; v++) store8(y + h * size + 8 * v, sums[h][v]);
}

// One tile of selected positions, laid out as a tile of the cache is.
typedef struct {
    uint16_t keys[MAX_HEAD_SIZE * KV_TILE], values[KV_TILE * MAX_HEAD_SIZE];
} Tile;

INLINE void gather(const Attention *s, int64_t cache, const int32_t *blocks, int visible, int block_size, Tile *tile) {
    int size = s->head_size;
    for (int at = 0; at < visible; at += block_size) {
        int64_t position = *blocks++ * block_size;
        const uint16_t *keys = s->keys + cache + (position - position % KV_TILE) * size + position % KV_TILE;
        for (int i = 0; i < size; i++) memcpy(tile->keys + i * KV_TILE + at, keys + i * KV_TILE, 2 * block_size);
        memcpy(tile->values + at * size, s->values + cache + position * size, 2 * block_size * size);
    }
}

static void gather_tile(const Attention *s, int64_t cache, int64_t token, int first, int visible, Tile *tile) {
    int block_size = s->selection.block_size;
    const int32_t *blocks = s->selection.blocks + token * (s->selection.budget + 1) + first / block_size;
    if (block_size == 4)  // the usual size: a constant makes each copy one move
        gather(s, cache, blocks, visible, 4, tile);
    else
        gather(s, cache, blocks, visible, block_size, tile);
}

// One or two query heads of one KV head; two share the conversion from fp16.
INLINE void attend_heads(const Attention *s, int64_t token, int first_head, int heads) {
    int size = s->head_size, position = *s->position + token, length = attended_positions(&s->selection, position);
    int64_t cache = first_head / (s->heads / s->kv_heads) * s->capacity * size;
    const float *q = s->rotated_q + (token * s->heads + first_head) * size;
    float *y = s->y + (token * s->heads + first_head) * size;
    Softmax softmax[PAIR] = {{.largest = -INFINITY}, {.largest = -INFINITY}};
    memset(y, 0, heads * size * sizeof *y);

    for (int64_t first = 0; first < length; first += KV_TILE) {
        const uint16_t *keys = s->keys + cache + first * size, *values = s->values + cache + first * size;
        int visible = min(KV_TILE, length - first), i;
        Tile selected;
        if (length <= position) {
            gather_tile(s, cache, token, first, visible, &selected);
            keys = selected.keys, values = selected.values;
        }
        f32x8 scores[PAIR][VECTORS] = {0};
        for (i = 0; i < size; i++) {
            __builtin_prefetch(values + i * KV_TILE);
            __builtin_prefetch(keys + (size + i) * KV_TILE);
            for (int v = 0; v < VECTORS; v++) {
                f32x8 key = load8_halves(keys + i * KV_TILE + 8 * v);
                for (int h = 0; h < heads; h++) scores[h][v] = fmadd(splat(q[h * size + i]), key, scores[h][v]);
            }
        }
        for (int h = 0; h < heads; h++) {
            for (int v = 0; v < VECTORS; v++) scores[h][v] *= (float)s->scale;
            absorb(&softmax[h], scores[h], visible);
        }
        for (i = 0; i + 8 * VECTORS <= size; i += 8 * VECTORS) mix(softmax, values + i, visible, y + i, size, heads, VECTORS);
        for (; i < size; i += 8) mix(softmax, values + i, visible, y + i, size, heads, 1);
    }
    for (int h = 0; h < heads; h++) {
        float total = sum8(softmax[h].total);
        for (int i = 0; i < size; i++) y[h * size + i] /= total;
    }
}

static int heads_per_job(const Attention *s) { return s->heads / s->kv_heads % PAIR ? 1 : PAIR; }

// Jobs are in head order, so that one head's cache serves many tokens in a row.
static void attend(const void *args, int begin, int end) {
    const Attention *s = args;
    for (int job = begin; job < end; job++)
        if (heads_per_job(s) == PAIR)
            attend_heads(s, job % s->tokens, job / s->tokens * PAIR, PAIR);
        else
            attend_heads(s, job % s->tokens, job / s->tokens, 1);
}

int step_attention(Host *host, const Attention *step) {
    pool_for(host->pool, rotate_and_store, step, step->tokens, KV_TILE);
    pool_for(host->pool, attend, step, step->heads / heads_per_job(step) * step->tokens, min(step->tokens, 8));
    return 0;
}
