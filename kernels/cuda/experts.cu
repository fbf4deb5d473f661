// The experts that the GPU computes, in the arithmetic of arithmetic.h: gate and up in the formats GATE_WEIGHTS and
// UP_WEIGHTS, or else down in DOWN_WEIGHTS. A warp has ROWS rows of COLS columns, for up to TILE tokens.
// They are shared between teams of SUMS threads, in which each thread has one of a row's running sums.
// Grid: (bands of rows, the most tasks that the list can have, any number to share a task's tiles).
#include "expert_rows.cuh"
#include "tasks.cuh"
#include "warp.cuh"
#include "weights.cuh"
// The grids must be declared before this.
#include "../arithmetic.h"

constexpr int THREADS = WARPS * WARP, TEAM_ROWS = ROWS * SUMS / WARP, ROW_LANES = COLS / LANE;
static_assert(TILE <= SUMS, "each thread of a team stores one token's result");

INLINE int sum_id() { return threadIdx.x % SUMS; }
INLINE int team_row(int r) { return (blockIdx.x * (THREADS / SUMS) + threadIdx.x / SUMS) * TEAM_ROWS + r; }

// Every block quantises its inputs itself, which takes less time than a kernel before it would.
struct Inputs {
    uint4 codes[TILE][ROW_LANES];
    uint2 factors[TILE][ROW_LANES];

    // input(t) points to token t's floats. Every thread of the block must call it.
    template <class Input>
    __device__ __forceinline__ void fill(Input input, int tokens) {
        __syncthreads();
        for (int at = threadIdx.x; at < tokens * ROW_LANES; at += THREADS) {
            int t = at / ROW_LANES, l = at % ROW_LANES;
            float values[LANE];
            for (int j = 0; j < LANE / 4; j++) {
                float4 four = ((const float4 *)input(t))[l * (LANE / 4) + j];
                values[4 * j] = four.x, values[4 * j + 1] = four.y, values[4 * j + 2] = four.z, values[4 * j + 3] = four.w;
            }
            Lane lane = quantized(values);
            codes[t][l] = {lane.codes[0], lane.codes[1], lane.codes[2], lane.codes[3]};
            factors[t][l] = {bits_of_float(lane.scale), (uint32_t)lane.total};
        }
        __syncthreads();
    }

    __device__ __forceinline__ Lane at(int t, int l) const {
        uint4 words = codes[t][l];
        uint2 both = factors[t][l];
        return {{words.x, words.y, words.z, words.w}, float_of_bits(both.x), (int)both.y};
    }
};

// Returns the team's row r, and starts to fetch it while the inputs are made ready. Rows past the end repeat the last.
template <class Format>
INLINE const uint8_t *row_of(const uint8_t *data, const Matrix &m, int r) {
    constexpr int LINE = 128, BYTES = COLS / 8 / Format::BLOCK_RUNS * Format::BLOCK_BYTES;
    const uint8_t *row = data + min(team_row(r), (int)m.rows - 1) * m.row_bytes;
    for (int at = sum_id() * LINE; at < BYTES; at += SUMS * LINE) prefetch(row + at);
    return row;
}

// Returns the row's product with token sum_id(), if there is such a token.
template <class Format, class Input>
INLINE float multiply(const uint8_t *row, const Inputs &lanes, Input input, int tokens) {
    float sums[TILE] = {};
    if constexpr (Format::IS_FLOAT) {
        const float *x[TILE];
        for (int t = 0; t < TILE; t++) x[t] = input(min(t, tokens - 1));
#pragma unroll 8
        for (int column = sum_id(); column < COLS; column += SUMS) {
            float weight = Format::at(row, column);
            for (int t = 0; t < TILE; t++) sums[t] = fused(weight, x[t][column], sums[t]);
        }
    } else {
        // A thread keeps its place within a block, so a step only adds a constant to each address.
        constexpr int STEP_BYTES = 2 * SUMS / Format::BLOCK_RUNS * Format::BLOCK_BYTES, UNROLL = TILE == 1 ? 5 : 2;
        unsigned l = lane_for(sum_id()), run = 2 * l % Format::BLOCK_RUNS;
        const uint8_t *block = opaque(row + 2 * l / Format::BLOCK_RUNS * Format::BLOCK_BYTES);
#pragma unroll UNROLL
        for (int step = 0; step < (ROW_LANES + SUMS - 1) / SUMS; step++, block += STEP_BYTES) {
            if (step == ROW_LANES / SUMS && l >= ROW_LANES % SUMS) break;
            RunPair w = Format::decode(block, run);
#pragma unroll
            for (int t = 0; t < TILE; t++) {
                if (t > 0 && t >= tokens) break;
                sums[t] = add_lane(w.first, w.second, Format::ZERO, lanes.at(t, step * SUMS + l), sums[t]);
            }
        }
    }

    float result = 0;
#pragma unroll
    for (int t = 0; t < TILE; t++) {
        if (t > 0 && t >= tokens) break;
        for (int half = SUMS / 2; half; half /= 2) sums[t] = plus(sums[t], __shfl_xor_sync(ALL_LANES, sums[t], half));
        if (sum_id() == t) result = sums[t];
    }
    return result;
}

INLINE void store(float *y, int rows, int r, const int32_t *pairs, int count, float value) {
    if (sum_id() < count && team_row(r) < rows) y[(int64_t)pairs[sum_id()] * rows + team_row(r)] = value;
}

#ifdef GATE_WEIGHTS
KERNEL __launch_bounds__(THREADS) gate_and_up(Experts s, MoeArgs moe, TaskList list) {
    __shared__ Inputs lanes;
    prepare_formats<GATE_WEIGHTS, UP_WEIGHTS>();
    await_inputs();
    Task task = task_of_block(list);
    if (blockIdx.z * TILE >= task.pair_count || task.pair_count > list.exact_pairs) return;
    const uint8_t *gates[TEAM_ROWS], *ups[TEAM_ROWS];
    for (int r = 0; r < TEAM_ROWS; r++)
        gates[r] = row_of<GATE_WEIGHTS>(task.parts[GATE], s.parts[GATE], r), ups[r] = row_of<UP_WEIGHTS>(task.parts[UP], s.parts[UP], r);
    for_each_tile<TILE>(moe, task, [&](const int32_t *pairs, int count) {
        auto input = [&](int t) { return s.x + pairs[t] / (int)s.top_k * COLS; };
        if (!GATE_WEIGHTS::IS_FLOAT || !UP_WEIGHTS::IS_FLOAT) lanes.fill(input, count);
        float hidden[TEAM_ROWS];
#pragma unroll
        for (int r = 0; r < TEAM_ROWS; r++)
            hidden[r] = hidden_value(s, pairs, team_row(r), multiply<GATE_WEIGHTS>(gates[r], lanes, input, count), multiply<UP_WEIGHTS>(ups[r], lanes, input, count));
        for (int r = 0; r < TEAM_ROWS; r++) store(moe.hidden, s.parts[GATE].rows, r, pairs, count, hidden[r]);
    });
}
#else
KERNEL __launch_bounds__(THREADS) down(Experts s, MoeArgs moe, TaskList list) {
    __shared__ Inputs lanes;
    prepare_formats<DOWN_WEIGHTS>();
    await_inputs();
    Task task = task_of_block(list);
    if (blockIdx.z * TILE >= task.pair_count || task.pair_count > list.exact_pairs) return;
    const uint8_t *rows[TEAM_ROWS];
    for (int r = 0; r < TEAM_ROWS; r++) rows[r] = row_of<DOWN_WEIGHTS>(task.parts[DOWN], s.parts[DOWN], r);
    for_each_tile<TILE>(moe, task, [&](const int32_t *pairs, int count) {
        auto input = [&](int t) { return moe.hidden + (int64_t)pairs[t] * COLS; };
        if (!DOWN_WEIGHTS::IS_FLOAT) lanes.fill(input, count);
        float y[TEAM_ROWS];
#pragma unroll
        for (int r = 0; r < TEAM_ROWS; r++) y[r] = multiply<DOWN_WEIGHTS>(rows[r], lanes, input, count);
        for (int r = 0; r < TEAM_ROWS; r++) store(s.y, s.parts[DOWN].rows, r, pairs, count, biased(s, DOWN, pairs, team_row(r), y[r]));
    });
}
#endif
