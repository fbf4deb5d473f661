// The arguments of each step of an op list, for both C and CUDA.
//
// strata/backends/steps.py mirrors these, field for field. Every field is 8 bytes wide, so
// there is no padding to agree on. T is `tokens`; activations are row-major float32.
#pragma once
#include "foresight.h"
#include "scalars.h"

typedef struct {
    const uint8_t *data;
    int64_t format, rows, cols, row_bytes;  // cols is a multiple of 16
} Matrix;

// y[t] = scale * table[ids[t]], or table[t] without ids
typedef struct {
    Matrix table;
    const int32_t *ids;
    float *y;
    int64_t tokens;
    double scale;
} Embed;

// y = weight * x / sqrt(mean(x^2) + eps), row by row. Row r has the weights of row r % weight_rows.
typedef struct {
    const float *x, *weight;
    float *y;
    int64_t rows, width, weight_rows;
    double eps;
} Norm;

// y = x + scale * update
typedef struct {
    const float *x, *update;
    float *y;
    int64_t values;
    double scale;
} Add;

// y = factor * sigmoid(x), times x again for silu. `factor` may be null.
typedef struct {
    const float *x, *factor;
    float *y;
    int64_t values, silu;
} Activate;

// y[t, s] = base[t, s] + gain * sigmoid(logits[t, s]) * update[t] for each stream s.
// A null `base` counts as 0, and null `logits` as a sigmoid of 1.
typedef struct {
    const float *base, *update, *logits;
    float *y;  // [T, streams, width]
    int64_t tokens, streams, width;
    double gain;
} Spread;

// y[t] = the sum over streams s of sigmoid(logits[t, s]) * x[t, s], value by value
typedef struct {
    const float *x, *logits;  // [T, streams, width]
    float *y;
    int64_t tokens, streams, width;
} Merge;

// y[r] = sign(g) * sqrt(max(|g|, 1e-6)) with g = dot(a[r], b[r]) / sqrt(width)
typedef struct {
    const float *a, *b;
    float *y;
    int64_t rows, width;
} Affinity;

// y[i] = x times the transpose of weights[i]. The matrices share a format; unused ones have no rows.
enum { MATMUL_FANOUT = 4 };
typedef struct {
    Matrix weights[MATMUL_FANOUT];
    float *y[MATMUL_FANOUT];
    const float *x;
    int64_t tokens;
} Matmul;

// The widest pass whose tokens may yet be rejected. A wider one is always kept whole.
enum { MAX_WINDOW = 8 };

// y = silu of a causal depthwise convolution, whose last tap is on the token itself.
// `history` is a ring by position, long enough that a rejected window overwrites nothing still needed.
typedef struct {
    const float *x, *weights;  // [T, channels], [taps, channels]
    const int32_t *position;
    float *history;  // [ring, channels]
    float *y;
    int64_t tokens, channels, taps, dilation, ring;
} Convolve;

// The gated delta rule. Value head h uses q and k of head h % key_heads.
//
// A window leaves `state` alone and notes its updates in `pending`. The next pass applies as many of
// them as its position says were kept. Position 0 starts from zero.
enum { MAX_STATE_SIZE = 128 };
typedef struct {
    const float *qkv;           // [T, 2 * key_heads + value_heads, size]
    const float *beta, *alpha;  // [T, value_heads], before their activations
    const float *rates, *bias;  // [value_heads]: a token's decay is exp(rate * softplus(alpha + bias))
    const int32_t *position;
    float *state;      // [value_heads, size, size], in the backend's own order
    float *pending;    // [value_heads, MAX_WINDOW, 3, size]: k, the change along k, the decay
    int32_t *settled;  // [value_heads]: the position that `state` has reached
    float *y;          // [T, value_heads, size]
    int64_t tokens, key_heads, value_heads, size;
} DeltaNet;

// Turns the first `pairs` pairs of a head: neighbours, or else dimensions i and i + pairs.
typedef struct {
    const float *frequencies;
    int64_t pairs, neighbours;
} Rope;

// For each token, the blocks of positions that it attends to, in ascending order: up to `budget`
// complete ones, then the one that is still open. Null `blocks` means all positions, and so does a
// token with no more complete blocks than that, whose row is left unwritten.
typedef struct {
    int32_t *blocks;             // [T, budget + 1]
    int64_t block_size, budget;  // block_size divides KV_TILE
} Selection;

// Scores each complete block by the sum over heads of relu(q . its key), and selects the best, the
// earliest on ties. A block's key is the mean of its tokens' k, normed, and rotated to its start.
typedef struct {
    const float *q, *k, *key_norm;  // [T, heads, size], [T, size], [size]
    Rope rope;
    const int32_t *position;
    float *recent;      // [ring, size]: k by position
    float *block_keys;  // [max_blocks, size], in the backend's own order
    float *rotated_q;   // as q
    float *scores;      // [batch, max_blocks]: the tokens take turns
    Selection selection;
    int64_t tokens, heads, size, ring, max_blocks, batch;
    double eps;
} Select;

typedef struct {
    int32_t page;  // 1 + the page that a slot holds, or 0
    int32_t pass;  // 1 + the position of the last pass that asked for the slot
} SlotTag;

// One layer's keys and values, in pages of positions. The order inside a page is the backend's own.
typedef struct {
    uint8_t *pages;  // [kv_heads, page_count, page_bytes]: in mapped RAM if there are slots, or else in VRAM
    uint8_t *slots;  // [kv_heads, slot_count, page_bytes] in VRAM, or null
    SlotTag *tags;   // [slot_count]
    int64_t page_size, page_bytes, page_count, slot_count, int8;  // page_size divides KV_TILE
} KvCache;

// Rotates q and k, writes k and v to the cache from *position on, and attends causally.
// A selection's blocks are the cache's pages.
enum { MAX_HEAD_SIZE = 256, KV_TILE = 32, ATTENTION_SPLITS = 16 };
typedef struct {
    const float *q, *k, *v;  // [T, heads, head_size], and [T, kv_heads, head_size] twice
    Rope rope;
    Selection selection;
    const int32_t *position;
    KvCache cache;
    uint8_t *staging;      // room in VRAM for all pages, if a prompt is to read them from there
    float *partials;       // [T, heads, ATTENTION_SPLITS, head_size + 2], unless the pass is a prompt
    float *rotated_q, *y;  // [T, heads, head_size]
    int64_t tokens, heads, kv_heads, head_size;
    double scale;
} Attention;

// How many positions a token at `position` attends to.
INLINE int attended_positions(const Selection *selection, int position) {
    int length = position + 1, size = selection->block_size;
    return selection->blocks && length / size > selection->budget ? selection->budget * size + length % size : length;
}

// The `used` best experts of each token, best first and lowest id on ties, and their softmax.
enum { MAX_EXPERTS = 1024, MAX_USED = 32 };
typedef struct {
    const float *logits;  // [T, experts]
    int32_t *ids;         // [T, used]
    float *weights;       // [T, used]
    int64_t tokens, experts, used;
} Route;

// Where one of an expert's three matrices is: in the file, and inside whichever slot holds it.
enum { GATE, UP, DOWN, PARTS };
typedef struct {
    int64_t file, offset, bytes, place;
} Extent;

// Router lookahead. If `router` has data, a host thread applies it to make `ids`; else an earlier step has.
typedef struct {
    int32_t *ids;  // [T, used] in host memory: the next layer's predicted experts. Null without lookahead.
    Matrix router;
} Ahead;

// y[t, rank] = down(silu(gate x[t]) * up x[t]) of expert ids[t, rank]. An id below 0 is left out.
// With a `skip_rank`, y is 0 for an expert outside VRAM that no token ranks better than that.
typedef struct {
    Matrix parts[PARTS];  // one expert's shapes. With data, all experts are stacked there, outside the tiers.
    const float *x;
    const int32_t *ids;
    float *y;  // [T, used, width]
    int64_t tokens, experts, used, layer, skip_rank;
    Ahead ahead;
    Foresight *foresight;  // or null
} Experts;

INLINE const uint8_t *stacked_part(const Experts *s, int part, int id) {
    return s->parts[part].data + id * s->parts[part].rows * s->parts[part].row_bytes;
}

// y[t] = shared[t], if not null, plus the sum over ranks, in rank order, of weights[t, rank] * outputs[t, rank]
typedef struct {
    const float *outputs, *weights, *shared;
    float *y;
    int64_t tokens, used, width;
} Combine;

// Mapped host memory through which the GPU hands experts to the CPU pool.
// The host zeroes it before each window. The two sides write different cache lines.
typedef struct {
    int32_t rung;       // GPU: 1 + the index of the Experts step whose inputs it has published
    int32_t finished;   // GPU: the window is over
    int32_t timed_out;  // GPU: an answer did not come
    int32_t padding[29];
    int32_t answered;  // host: the value of `rung` whose outputs it has written
} Doorbell;
