// Latent attention. All heads read the same cells, so a vector's lanes are heads, and a cell's numbers are broadcast.
// A token's cells are summed in SPLITS ranges, which threads can share. Its bits are the same in every kind of pass.
#include "../latent.h"

#include "host.h"
#include "simd.h"

enum { HEADS = 8, TOGETHER = 4, TILE = 16, SPLITS = 4, TOKENS_PER_JOB = 8 };

// It is finite, so that a range without cells fades without a NaN.
#define LOWEST -1e30f

static void store_cell(const LatentAttention *s, const Latents *latents, int64_t token) {
    Row row = s->batch.rows[token];
    if (!completes_cell(latents, row.position)) return;
    int size = s->head_size;
    uint8_t *cell = cell_of(s, latents, row.slot, row.position);
    float key[MAX_LATENT_SIZE];
    rotate_ends(&s->rope, latents->k + token * size, key, 1, size, row.position + 1 - latents->ratio);
    for (int i = 0; i < size && !s->int8; i++) ((uint16_t *)cell)[i] = float_to_half(key[i]);
    for (int begin = 0; begin < size && s->int8; begin += KV_GROUP) {
        int end = min(begin + KV_GROUP, size), largest = 0;
        for (int i = begin; i < end; i++) largest = max(largest, magnitude_bits(key[i]));
        uint16_t scale = ((uint16_t *)(cell + size))[begin / KV_GROUP] = group_scale(largest);
        for (int i = begin; i < end; i++) cell[i] = int8_code(key[i], scale);
    }
}

static void store(const void *args, int begin, int end) {
    const LatentAttention *s = args;
    for (int t = begin; t < end; t++) store_cell(s, &s->own, t), store_cell(s, &s->compressed, t);
}

INLINE void read_cell(const LatentAttention *s, const uint8_t *cell, float *key) {
    int size = s->head_size;
    uint16_t halves[8];
    for (int i = 0; i < size && !s->int8; i += 8) store8(key + i, load8_halves(cell + 2 * i));
    for (int i = 0; i < size && s->int8; i += 8) {
        dequantise8(halves, (const int8_t *)cell + i, splat(half_to_float(load_u16(cell + size + i / KV_GROUP * 2))));
        store8(key + i, load8_halves(halves));
    }
}

// One range's sums for HEADS heads, before the division. It takes 2 + value_size vectors.
typedef struct {
    f32x8 largest, total, mix[];
} Partial;

INLINE Partial *partial_at(const LatentAttention *s, void *partials, int64_t index) { return (Partial *)((f32x8 *)partials + index * (2 + s->value_size)); }

typedef f32x8 Query[MAX_LATENT_SIZE];

// Turns scores into weights. Returns what rescales the earlier tiles' sums.
INLINE f32x8 weigh(f32x8 *scores, int count, Partial *partial) {
    f32x8 top = partial->largest;
    for (int c = 0; c < count; c++) top = max8(scores[c], top);
    f32x8 fade = exp8(partial->largest - top);
    partial->largest = top, partial->total *= fade;
    for (int c = 0; c < count; c++) partial->total += scores[c] = exp8(scores[c] - top);
    return fade;
}

// Adds `count` keys, which are filled up to a multiple of 8, for one group of heads or two. Two share each broadcast.
INLINE void absorb(const LatentAttention *s, Query *q, int groups, float (*keys)[MAX_LATENT_SIZE], int count, Partial **partials) {
    int width = 8 / groups;  // Eight sums fit the registers.
    f32x8 weights[2][TILE], fades[2];
    for (int first = 0; first < count; first += width) {
        f32x8 scores[8] = {0};
        for (int i = 0; i < s->head_size; i++)
            for (int n = 0; n < 8; n++) scores[n] = fmadd(splat(keys[first + n % width][i]), q[n / width][i], scores[n]);
        for (int n = 0; n < 8; n++) weights[n / width][first + n % width] = scores[n] * (float)s->scale;
    }
    for (int g = 0; g < groups; g++) fades[g] = weigh(weights[g], count, partials[g]);
    for (int i = 0; i < s->value_size; i += width) {
        f32x8 sums[8];
        for (int n = 0; n < 8; n++) sums[n] = partials[n / width]->mix[i + n % width] * fades[n / width];
        for (int c = 0; c < count; c++)
            for (int n = 0; n < 8; n++) sums[n] = fmadd(splat(keys[c][i + n % width]), weights[n / width][c], sums[n]);
        for (int n = 0; n < 8; n++) partials[n / width]->mix[i + n % width] = sums[n];
    }
}

// A group is HEADS heads of one token. Lanes past the last head repeat it.
typedef struct {
    int64_t token;
    int first_head, heads, position;
} Group;

static int groups_per_token(const LatentAttention *s) { return ceil_div(s->heads, HEADS); }

static Group group_at(const LatentAttention *s, int index) {
    int token = index / groups_per_token(s), first_head = index % groups_per_token(s) * HEADS;
    return (Group){token, first_head, min(HEADS, s->heads - first_head), s->batch.rows[token].position};
}

static void read_query(const LatentAttention *s, Group group, Query q) {
    int size = s->head_size;
    for (int i = 0; i < size; i += 2) {
        Pair turn = turn_at(&s->rope, size, i, group.position);
        for (int h = 0; h < HEADS; h++) {
            const float *head = s->q + (group.token * s->heads + group.first_head + min(h, group.heads - 1)) * size;
            Pair pair = turned(turn, head[i], head[i + 1]);
            q[i][h] = pair.first, q[i + 1][h] = pair.second;
        }
    }
}

// A bundle is up to TOGETHER neighbouring groups of one token, which share the reading of each cell.
typedef struct {
    int first, groups;
} Bundle;

static void attend_splits(const LatentAttention *s, Bundle bundle, int first_split, int end_split, void *partials) {
    Query q[TOGETHER];
    for (int g = 0; g < bundle.groups; g++) read_query(s, group_at(s, bundle.first + g), q[g]);
    Attended attended = attended_cells(s, group_at(s, bundle.first).token);
    int range = ceil_div(attended.count, SPLITS * TILE) * TILE;
    for (int split = first_split; split < end_split; split++) {
        Partial *own[TOGETHER];
        for (int g = 0; g < bundle.groups; g++) {
            own[g] = memset(partial_at(s, partials, g * SPLITS + split), 0, (2 + s->value_size) * sizeof(f32x8));
            own[g]->largest = splat(LOWEST);
        }
        for (int first = split * range, end = min(first + range, attended.count); first < end; first += TILE) {
            float keys[TILE][MAX_LATENT_SIZE];
            int count = min(TILE, end - first), g;
            for (int c = 0; c < ceil_div(count, 8) * 8; c++) read_cell(s, attended_cell(s, &attended, first + min(c, count - 1)), keys[c]);
            for (g = 0; g + 2 <= bundle.groups; g += 2) absorb(s, q + g, 2, keys, count, own + g);
            if (g < bundle.groups) absorb(s, q + g, 1, keys, count, own + g);
        }
    }
}

static void join_splits(const LatentAttention *s, Group group, void *partials) {
    f32x8 sinks = splat(LOWEST), fades[SPLITS];
    for (int h = 0; s->sinks && h < group.heads; h++) sinks[h] = s->sinks[group.first_head + h];
    f32x8 top = sinks;
    for (int split = 0; split < SPLITS; split++) top = max8(partial_at(s, partials, split)->largest, top);
    f32x8 total = s->sinks ? exp8(sinks - top) : splat(0);
    for (int split = 0; split < SPLITS; split++) {
        const Partial *partial = partial_at(s, partials, split);
        total = fmadd(fades[split] = exp8(partial->largest - top), partial->total, total);
    }
    for (int i = 0; i < s->value_size; i += 2) {
        f32x8 sums[2] = {0};
        for (int split = 0; split < SPLITS; split++)
            for (int j = 0; j < 2; j++) sums[j] = fmadd(fades[split], partial_at(s, partials, split)->mix[i + j], sums[j]);
        sums[0] /= total, sums[1] /= total;
        Pair back = turn_at(&s->rope, s->head_size, i, -group.position);
        for (int h = 0; h < group.heads; h++)
            *(Pair *)(s->y + (group.token * s->heads + group.first_head + h) * s->value_size + i) = turned(back, sums[0][h], sums[1][h]);
    }
}

typedef struct {
    const LatentAttention *step;
    int together;  // A bundle has at most this many groups.
} Work;

static int bundles_per_token(const Work *work) { return ceil_div(groups_per_token(work->step), work->together); }

static Bundle bundle_at(const Work *work, int index) {
    int groups = groups_per_token(work->step), first = index % bundles_per_token(work) * work->together;
    return (Bundle){index / bundles_per_token(work) * groups + first, min(work->together, groups - first)};
}

static void attend_whole(const void *args, int job, int end) {
    const LatentAttention *s = ((const Work *)args)->step;
    Bundle bundle = bundle_at(args, job);
    f32x8 partials[TOGETHER * SPLITS * (2 + MAX_LATENT_SIZE)];
    attend_splits(s, bundle, 0, SPLITS, partials);
    for (int g = 0; g < bundle.groups; g++) join_splits(s, group_at(s, bundle.first + g), partial_at(s, partials, g * SPLITS));
}

static void attend_split(const void *args, int job, int end) {
    const LatentAttention *s = ((const Work *)args)->step;
    Bundle bundle = bundle_at(args, job / SPLITS);
    attend_splits(s, bundle, job % SPLITS, job % SPLITS + 1, partial_at(s, s->partials, bundle.first * SPLITS));
}

static void join_group(const void *args, int group, int end) {
    const LatentAttention *s = args;
    join_splits(s, group_at(s, group), partial_at(s, s->partials, group * SPLITS));
}

int step_latent_attention(Host *host, const LatentAttention *step) {
    Work work = {step, TOGETHER};
    pool_for(host->pool, store, step, step->tokens, TOKENS_PER_JOB);
    if (step->tokens > MAX_WINDOW) {
        pool_for(host->pool, attend_whole, &work, step->tokens * bundles_per_token(&work), 1);
    } else {
        // Smaller bundles do more work in all, but threads finish together only with two jobs each.
        while (work.together > 1 && step->tokens * bundles_per_token(&work) * SPLITS < 2 * pool_threads(host->pool)) work.together--;
        pool_for(host->pool, attend_split, &work, step->tokens * bundles_per_token(&work) * SPLITS, 1);
        pool_for(host->pool, join_group, step, step->tokens * groups_per_token(step), 1);
    }
    return 0;
}
