// Causal attention on tensor cores. A block takes 16 queries of one KV head, so that it reads each cell once for
// all of them, straight into an mma's operands. Its warps take tiles of 16 positions in turn, each with a
// running softmax. HEAD_SIZE, INT8, PAGE_SIZE, PROMPT and SLIDES are set at compile time.
// The sums of a head above HEAD_PART would not fit the registers, so each part of its values has a block.
//
// Outside a prompt, ATTENTION_SPLITS blocks share the tiles and `join_splits` joins their sums. Which warp sums what
// then depends on the token's position alone, so the width of the pass changes no bit.
#include "kv_cells.cuh"
#include "softmax.cuh"

constexpr int WARPS = 4, SPLITS = PROMPT ? 1 : ATTENTION_SPLITS;
constexpr int KEY_STEPS = (RUNS + 3) / 4, VALUE_STEPS = (RUNS / HEAD_PARTS + 7) / 8, STEP_WIDTH = 8 * RUN;

// A prompt rounds queries and weights to fp16. Other passes also multiply what that rounding left over.
constexpr int TERMS = PROMPT ? 1 : 2;
typedef Softmax<VALUE_STEPS, TERMS, SLIDES> Sums;

INLINE int head_part() { return blockIdx.x % HEAD_PARTS; }
INLINE int slid_out(const Attention &s, int token) { return SLIDES ? forgotten_by(&s, token) : 0; }

// Returns what a head's sink adds to the total of its weights.
INLINE float sink_of(const Attention &s, int query, float largest) { return s.sinks ? expf(s.sinks[query % (int)s.heads] - largest) : 0; }

// A KV head's queries are rows: `rows_per_token` for each token, of which those past its heads are idle.
struct Query {
    int token, index;  // `index` is in [tokens, heads]
    bool idle;

    __device__ __forceinline__ Query(const Attention &s, int rows_per_token, int row) {
        int group = (int)s.heads / (int)s.kv_heads, at = blockIdx.x / HEAD_PARTS * ROWS + row, member = at % rows_per_token;
        token = min(at / rows_per_token, (int)s.tokens - 1);
        index = token * s.heads + blockIdx.y * group + member;
        idle = member >= group || at / rows_per_token >= s.tokens;
    }
};

// Any order of dimensions gives the same product, so each lane of a quad takes a whole run.
typedef Run Queries[TERMS][KEY_STEPS][2][WARP];

INLINE void load_queries(Queries &queries, const Attention &s, int rows_per_token) {
    for (int at = warp_id(); at < 2 * KEY_STEPS; at += WARPS) {
        int step = at / 2, half = at % 2, run = 4 * step + lane_id() % 4;
        Query query(s, rows_per_token, 8 * half + quad_id());
        float4 q[2] = {};
        if (!query.idle && run < RUNS)
            for (int i = 0; i < 2; i++) q[i] = ((const float4 *)s.rotated_q)[((int64_t)query.index * RUNS + run) * 2 + i];
        for (int term = 0; term < TERMS; term++)
            queries[term][step][half][lane_id()] = {{term_of(q[0].x, q[0].y, term), term_of(q[0].z, q[0].w, term),
                                                     term_of(q[1].x, q[1].y, term), term_of(q[1].z, q[1].w, term)}};
    }
    __syncthreads();
}

INLINE void score_keys(float (&scores)[2][4], const Queries &queries, const uint8_t *own_cell) {
    CellReader keys[2] = {{cell_at(own_cell, quad_id()), KEY}, {cell_at(own_cell, 8 + quad_id()), KEY}};
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++) {
        Run runs[2] = {keys[0](4 * step, lane_id() % 4), keys[1](4 * step, lane_id() % 4)};
#pragma unroll
        for (int term = 0; term < TERMS; term++) {
            Run upper = queries[term][step][0][lane_id()], lower = queries[term][step][1][lane_id()];
#pragma unroll
            for (int i = 0; i < RUN; i++) mma(scores[i % 2], upper.pairs[i / 2], lower.pairs[i / 2], runs[i % 2].pairs[i / 2]);
        }
    }
}

typedef SplitSums<HEAD_SIZE> Partial;

typedef float Mixes[WARPS][ROWS][STEP_WIDTH + 1];

// It writes `mixes` only after a barrier, so they may take the queries' place.
INLINE void join_warps(const Sums &softmax, Mixes &mixes, const Attention &s, int rows_per_token) {
    __shared__ float largests[WARPS][ROWS], totals[WARPS][ROWS];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float total = softmax.row_total(half);
        if (lane_id() % 4 == 0) largests[warp_id()][8 * half + quad_id()] = softmax.largest[half], totals[warp_id()][8 * half + quad_id()] = total;
    }
    __syncthreads();

    constexpr int PER_ROW = WARPS * WARP / ROWS;
    int row = threadIdx.x / PER_ROW;
    Query query(s, rows_per_token, row);
    float top = LOWEST, total = 0, fades[WARPS];
    for (int w = 0; w < WARPS; w++) top = max(top, largests[w][row]);
    for (int w = 0; w < WARPS; w++) fades[w] = expf(largests[w][row] - top), total = fmaf(fades[w], totals[w][row], total);
    Partial *partial = (Partial *)s.partials + (int64_t)query.index * SPLITS + blockIdx.z;
    if (!PROMPT && !query.idle && threadIdx.x % PER_ROW == 0) partial->largest = top, partial->total = total;
    if (PROMPT) total += sink_of(s, query.index, top);
    float *y = (PROMPT ? s.y + (int64_t)query.index * HEAD_SIZE : partial->mix) + head_part() * HEAD_PART;

#pragma unroll
    for (int step = 0; step < VALUE_STEPS; step++) {
#pragma unroll
        for (int i = 0; i < RUN * 4; i++)
            mixes[warp_id()][i % 4 / 2 * 8 + quad_id()][(lane_id() % 4 * 2 + i % 2) * RUN + i / 4] = softmax.mix[step][i / 4][i % 4];
        __syncthreads();
        for (int i = threadIdx.x % PER_ROW; i < min(STEP_WIDTH, HEAD_SIZE - step * STEP_WIDTH) && !query.idle; i += PER_ROW) {
            float sum = 0;
            for (int w = 0; w < WARPS; w++) sum = fmaf(fades[w], mixes[w][row][i], sum);
            y[step * STEP_WIDTH + i] = PROMPT ? sum / total : sum;
        }
        __syncthreads();
    }
}

// Grid: (rows / ROWS * HEAD_PARTS, kv_heads, SPLITS). A block's rows belong to several tokens only if those select nothing.
KERNEL __launch_bounds__(WARPS * WARP) attend(Attention s, int64_t rows_per_token) {
    __shared__ union { Queries queries; Mixes mixes; } room;
    await_inputs();
    // Positions count from the first that any of the block's rows attends to.
    auto token_of = [&](int row) { return Query(s, rows_per_token, row).token; };
    int origin = slid_out(s, token_of(0)), token = token_of(ROWS - 1), length = attended_by(&s, token) - origin;
    int starts[2], lengths[2], first = (blockIdx.z * WARPS + warp_id()) * TILE;
    for (int half = 0; half < 2; half++) {
        int own = token_of(8 * half + quad_id());
        starts[half] = slid_out(s, own) - origin, lengths[half] = attended_by(&s, own) - origin;
    }
    if (blockIdx.z * WARPS * TILE >= length) return;

    // A lane past the end repeats the last position with a weight of 0, which keeps the loops free of branches.
    auto find_cell = [&](int first) {
        int n = origin + min(first + lane_id() % TILE, length - 1);
        return nearest_page(&s, blockIdx.y, attended_page(&s, token, n / PAGE_SIZE, PAGE_SIZE)) + n % PAGE_SIZE * CELL_BYTES;
    };
    const uint8_t *cell = find_cell(first);
    load_queries(room.queries, s, rows_per_token);

    Sums softmax;
    for (; first < length; first += SPLITS * WARPS * TILE) {
        const uint8_t *next = find_cell(first + SPLITS * WARPS * TILE);
        float scores[2][4] = {};
        score_keys(scores, room.queries, cell);
        softmax.absorb(scores, s.scale, {starts[0] - first, starts[1] - first}, {lengths[0] - first, lengths[1] - first});
        softmax.add_values<CellReader>(scores, cell, head_part());
        cell = next;
    }
    join_warps(softmax, room.mixes, s, rows_per_token);
}

// Grid: (heads, tokens), a thread per dimension.
KERNEL join_splits(Attention s) {
    await_inputs();
    int64_t query = blockIdx.y * s.heads + blockIdx.x;
    const Partial *partials = (const Partial *)s.partials + query * SPLITS;
    int length = attended_by(&s, blockIdx.y) - slid_out(s, blockIdx.y);
    SplitSums<1> all = joined<SPLITS, 1>(partials, WARPS * TILE, length, threadIdx.x);
    s.y[query * HEAD_SIZE + threadIdx.x] = all.mix[0] / (all.total + sink_of(s, query, all.largest));
}
