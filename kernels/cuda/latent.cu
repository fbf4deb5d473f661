// Latent attention on tensor cores. HEAD_SIZE, VALUE_SIZE, INT8 and PROMPT are set at compile time.
// A block takes 16 heads of one token. Their queries and sums would not fit one warp's registers, so each warp has a
// quarter of the dimensions, and the warps add up their shares of each tile's scores.
//
// Outside a prompt, ATTENTION_SPLITS blocks share the tiles and `join_splits` joins their sums, as in attention.cu.
#include "../latent.h"
#include "softmax.cuh"

constexpr int WARPS = 4, SPLITS = PROMPT ? 1 : ATTENTION_SPLITS, TERMS = PROMPT ? 1 : 2;
constexpr int RUNS = HEAD_SIZE / RUN, VALUE_RUNS = VALUE_SIZE / RUN;
constexpr int KEY_STEPS = (RUNS + 4 * WARPS - 1) / (4 * WARPS), VALUE_STEPS = (VALUE_RUNS + 8 * WARPS - 1) / (8 * WARPS);

// A warp stores one group of numbers, a pair for each lane.
INLINE void store_cell(const LatentAttention &s, const Latents &latents) {
    Row row = s.batch.rows[blockIdx.x];
    if (!completes_cell(&latents, row.position)) return;
    int own = 2 * threadIdx.x, i = min(own, HEAD_SIZE - 2);
    float2 x = *(const float2 *)(latents.k + (int64_t)blockIdx.x * HEAD_SIZE + i);
    Pair key = turned(turn_at(&s.rope, HEAD_SIZE, i, row.position + 1 - (int)latents.ratio), x.x, x.y);
    uint8_t *cell = cell_of(&s, &latents, row.slot, row.position);
    if (!INT8) {
        if (own == i) *(uint32_t *)(cell + 2 * i) = pack_halves(key.first, key.second);
        return;
    }
    uint16_t scale = group_scale(warp_max(max(magnitude_bits(key.first), magnitude_bits(key.second))));
    if (own == i) cell[i] = int8_code(key.first, scale), cell[i + 1] = int8_code(key.second, scale);
    if (lane_id() == 0) ((uint16_t *)(cell + HEAD_SIZE))[warp_id()] = scale;
}

// Grid: tokens; a warp for each KV_GROUP dimensions.
KERNEL store(LatentAttention s) {
    await_inputs();
    store_cell(s, s.own);
    store_cell(s, s.compressed);
}

// A warp's part of a cell. Runs past the cell's end repeat its last.
struct CellReader {
    const uint8_t *cell;
    int start;

    __device__ __forceinline__ CellReader(const uint8_t *cell, Side side, int part) : cell(cell), start(part * (side == KEY ? 4 * KEY_STEPS : 8 * VALUE_STEPS)) {}

    __device__ __forceinline__ Run operator()(int first, int own) const {
        int run = min(start + first + own, RUNS - 1);
        return INT8 ? int8_run(cell + RUN * run, load_u16(cell + HEAD_SIZE + run / RUNS_PER_GROUP * 2)) : f16_run(cell, run);
    }
};

// Returns the head of a lane's upper or lower row, which may be past the last.
INLINE int head_of(int half) { return blockIdx.x * ROWS + 8 * half + quad_id(); }

// A warp's part of the block's rotated queries, with zeros past their end.
struct Queries {
    Run runs[TERMS][KEY_STEPS][2];

    __device__ __forceinline__ Queries(const LatentAttention &s, int64_t token, const Pair *turns) {
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++)
#pragma unroll
            for (int pair = 0; pair < RUN / 2; pair++) {
                int i = ((warp_id() * KEY_STEPS + step) * 4 + lane_id() % 4) * RUN + 2 * pair;
                Pair turn = turns[i < HEAD_SIZE ? i / 2 : 0];
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    float2 x = {};
                    if (i < HEAD_SIZE && head_of(half) < s.heads) x = *(const float2 *)(s.q + (token * s.heads + head_of(half)) * HEAD_SIZE + i);
                    Pair q = turned(turn, x.x, x.y);
#pragma unroll
                    for (int term = 0; term < TERMS; term++) runs[term][step][half].pairs[pair] = term_of(q.first, q.second, term);
                }
            }
    }

    __device__ __forceinline__ void score(float (&scores)[2][4], const uint8_t *own_cell) const {
        CellReader keys[2] = {{cell_at(own_cell, quad_id()), KEY, warp_id()}, {cell_at(own_cell, 8 + quad_id()), KEY, warp_id()}};
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++) {
            Run read[2] = {keys[0](4 * step, lane_id() % 4), keys[1](4 * step, lane_id() % 4)};
#pragma unroll
            for (int term = 0; term < TERMS; term++)
#pragma unroll
                for (int i = 0; i < RUN; i++) mma(scores[i % 2], runs[term][step][0].pairs[i / 2], runs[term][step][1].pairs[i / 2], read[i % 2].pairs[i / 2]);
        }
    }
};

// Tiles take the two sets of shares in turn, so one barrier for each is enough.
INLINE void sum_over_warps(float (&scores)[2][4], int turn) {
    __shared__ float4 shares[2][WARPS][2][WARP];
#pragma unroll
    for (int octet = 0; octet < 2; octet++) shares[turn][warp_id()][octet][lane_id()] = {scores[octet][0], scores[octet][1], scores[octet][2], scores[octet][3]};
    __syncthreads();
#pragma unroll
    for (int octet = 0; octet < 2; octet++) {
        float4 sum = {};
#pragma unroll
        for (int w = 0; w < WARPS; w++) sum = fma4(shares[turn][w][octet][lane_id()], splat(1), sum);
        scores[octet][0] = sum.x, scores[octet][1] = sum.y, scores[octet][2] = sum.z, scores[octet][3] = sum.w;
    }
}

typedef SplitSums<VALUE_SIZE> Partial;

INLINE float sink_of(const LatentAttention &s, int head, float largest) { return s.sinks ? expf(s.sinks[head] - largest) : 0; }

// Returns a pair of the output, given its sums and the turn of its query.
INLINE float2 finished(float2 sums, float total, Pair turn) {
    Pair pair = turned({turn.first, -turn.second}, sums.x / total, sums.y / total);
    return {pair.first, pair.second};
}

// Grid: (heads / ROWS, tokens, SPLITS).
KERNEL __launch_bounds__(WARPS * WARP) attend(LatentAttention s) {
    __shared__ Pair turns[HEAD_SIZE / 2];
    await_inputs();
    int64_t token = blockIdx.y;
    Attended attended = attended_cells(&s, token);
    int first = blockIdx.z * TILE;
    if (first >= attended.count) return;

    // A lane past the end repeats the last cell with a weight of 0, which keeps the loops free of branches.
    auto find_cell = [&](int first) { return attended_cell(&s, &attended, min(first + lane_id() % TILE, attended.count - 1)); };
    const uint8_t *cell = find_cell(first);
    for (int i = threadIdx.x; i < HEAD_SIZE / 2; i += WARPS * WARP) turns[i] = turn_at(&s.rope, HEAD_SIZE, 2 * i, s.batch.rows[token].position);
    __syncthreads();
    Queries queries(s, token, turns);
    Softmax<VALUE_STEPS, TERMS, false> softmax;
    for (int turn = 0; first < attended.count; first += SPLITS * TILE, turn ^= 1) {
        const uint8_t *next = find_cell(first + SPLITS * TILE);
        for (int at = threadIdx.x / TILE * 128; !PROMPT && at < s.cell_bytes; at += WARPS * WARP / TILE * 128) prefetch(next + at);
        float scores[2][4] = {};
        queries.score(scores, cell);
        sum_over_warps(scores, turn);
        softmax.absorb(scores, s.scale, {0, 0}, {attended.count - first, attended.count - first});
        softmax.add_values<CellReader>(scores, cell, warp_id());
        cell = next;
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float total = softmax.row_total(half), largest = softmax.largest[half];
        if (head_of(half) >= s.heads) continue;
        int64_t query = token * s.heads + head_of(half);
        Partial *partial = (Partial *)s.partials + query * SPLITS + blockIdx.z;
        if (!PROMPT && warp_id() == 0 && lane_id() % 4 == 0) partial->largest = largest, partial->total = total;
        if (PROMPT) total += sink_of(s, head_of(half), largest);
#pragma unroll
        for (int at = 0; at < VALUE_STEPS * RUN; at++) {
            int step = at / RUN, j = at % RUN / 4, number = at % 4 * 2;
            int i = ((warp_id() * VALUE_STEPS + step) * 8 + lane_id() % 4 * 2 + j) * RUN + number;
            float2 sums = {softmax.mix[step][number][2 * half + j], softmax.mix[step][number + 1][2 * half + j]};
            if (i < VALUE_SIZE) *(float2 *)((PROMPT ? s.y + query * VALUE_SIZE : partial->mix) + i) = PROMPT ? finished(sums, total, turns[i / 2]) : sums;
        }
    }
}

// Grid: (heads, tokens), a thread per pair of dimensions.
KERNEL join_splits(LatentAttention s) {
    await_inputs();
    int64_t query = blockIdx.y * s.heads + blockIdx.x;
    const Partial *partials = (const Partial *)s.partials + query * SPLITS;
    int count = attended_cells(&s, blockIdx.y).count, i = 2 * threadIdx.x;
    SplitSums<2> all = joined<SPLITS, 2>(partials, TILE, count, i);
    Pair turn = turn_at(&s.rope, HEAD_SIZE, i, s.batch.rows[blockIdx.y].position);
    *(float2 *)(s.y + query * VALUE_SIZE + i) = finished({all.mix[0], all.mix[1]}, all.total + sink_of(s, blockIdx.x, all.largest), turn);
}
