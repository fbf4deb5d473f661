// experts.cu for a prompt, on tensor cores, with the same grid.
#include "expert_rows.cuh"
#include "gemm.cuh"
#include "tasks.cuh"

INLINE int first_row() { return blockIdx.x * GEMM_ROWS; }

template <class Format, class Input>
INLINE Products multiply_band(Staged &staged, const uint8_t *data, const Matrix &m, Input input, int count) {
    return gemm<Format>(staged, data + first_row() * m.row_bytes, m, m.rows - first_row(), input, count);
}

#ifdef GATE_WEIGHTS
KERNEL __launch_bounds__(WARPS * WARP) gate_and_up(Experts s, MoeArgs moe, TaskList list) {
    __shared__ Staged staged;
    Task task = task_of_block(list);
    if (blockIdx.z * TILE >= task.pair_count || task.pair_count <= list.exact_pairs) return;
    prepare_formats<GATE_WEIGHTS, UP_WEIGHTS>();
    for_each_tile<TILE>(moe, task, [&](const int32_t *pairs, int count) {
        auto input = [&](int t) { return s.x + pairs[t] / (int)s.top_k * s.parts[GATE].cols; };
        Products gate = multiply_band<GATE_WEIGHTS>(staged, task.parts[GATE], s.parts[GATE], input, count);
        Products up = multiply_band<UP_WEIGHTS>(staged, task.parts[UP], s.parts[UP], input, count);
        Products::each(s.parts[GATE].rows - first_row(), count, [&](int row, int t, int octet, int i) {
            moe.hidden[pairs[t] * s.parts[GATE].rows + first_row() + row] = hidden_value(s, pairs, first_row() + row, gate.sums[octet][i], up.sums[octet][i]);
        });
    });
}
#else
KERNEL __launch_bounds__(WARPS * WARP) down(Experts s, MoeArgs moe, TaskList list) {
    __shared__ Staged staged;
    Task task = task_of_block(list);
    if (blockIdx.z * TILE >= task.pair_count || task.pair_count <= list.exact_pairs) return;
    prepare_formats<DOWN_WEIGHTS>();
    for_each_tile<TILE>(moe, task, [&](const int32_t *pairs, int count) {
        auto input = [&](int t) { return moe.hidden + pairs[t] * s.parts[DOWN].cols; };
        Products y = multiply_band<DOWN_WEIGHTS>(staged, task.parts[DOWN], s.parts[DOWN], input, count);
        Products::each(s.parts[DOWN].rows - first_row(), count, [&](int row, int t, int octet, int i) {
            s.y[pairs[t] * s.parts[DOWN].rows + first_row() + row] = biased(s, DOWN, pairs, first_row() + row, y.sums[octet][i]);
        });
    });
}
#endif
