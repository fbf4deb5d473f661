// experts.cu for a prompt, on tensor cores, with the same grid.
#include "gemm.cuh"
// That sets how weights are loaded, so it comes first.
#include "expert_rows.cuh"
#include "tasks.cuh"

#ifdef GATE_WEIGHTS
// A warp's two strips are the same rows of gate and of up.
KERNEL __launch_bounds__(WARPS * WARP, 1) gate_and_up(Experts s, MoeArgs moe, TaskList list) {
    __shared__ Staged staged;
    Task task = task_of_block(list);
    if (blockIdx.z * TILE >= task.pair_count || task.pair_count <= list.exact_pairs) return;
    prepare_formats<GATE_WEIGHTS, UP_WEIGHTS>();
    int row = (blockIdx.x * WARPS * WARP + threadIdx.x) / 4 * 2, rows = s.parts[GATE].rows;
    for_each_tile<TILE>(moe, task, [&](const int32_t *pairs, int count) {
        Inputs inputs(s.x, [&](int t) { return pairs[t] / (int)s.top_k; }, count, s.parts[GATE].cols);
        Strip<GATE_WEIGHTS> gates(task.parts[GATE], s.parts[GATE], row);
        Strip<UP_WEIGHTS> ups(task.parts[UP], s.parts[UP], row);
        gemm(staged, gates, ups, inputs, __all_sync(ALL_LANES, row >= rows)).each(row < rows ? count : 0, [&](int t, float4 sums) {
            *(float2 *)(moe.hidden + (int64_t)__ldg(pairs + t) * rows + row) = {hidden_value(s, pairs, row, sums.x, sums.z),
                                                                                hidden_value(s, pairs, row + 1, sums.y, sums.w)};
        });
    });
}
#else
KERNEL __launch_bounds__(WARPS * WARP, 1) down(Experts s, MoeArgs moe, TaskList list) {
    __shared__ Staged staged;
    Task task = task_of_block(list);
    if (blockIdx.z * TILE >= task.pair_count || task.pair_count <= list.exact_pairs) return;
    prepare_formats<DOWN_WEIGHTS>();
    const Matrix &m = s.parts[DOWN];
    int row = (blockIdx.x * WARPS * WARP + threadIdx.x) / 4 * 4, rows = m.rows;
    for_each_tile<TILE>(moe, task, [&](const int32_t *pairs, int count) {
        Inputs inputs(moe.hidden, [&](int t) { return pairs[t]; }, count, m.cols);
        Strip<DOWN_WEIGHTS> first(task.parts[DOWN], m, row), second(task.parts[DOWN], m, row + 2);
        gemm(staged, first, second, inputs, __all_sync(ALL_LANES, row >= rows)).each(row < rows ? count : 0, [&](int t, float4 sums) {
            *(float4 *)(s.y + (int64_t)__ldg(pairs + t) * rows + row) = {biased(s, DOWN, pairs, row, sums.x), biased(s, DOWN, pairs, row + 1, sums.y),
                                                                         biased(s, DOWN, pairs, row + 2, sums.z), biased(s, DOWN, pairs, row + 3, sums.w)};
        });
    });
}
#endif
