// matmul.cu for a prompt, on tensor cores.
#include "gemm.cuh"
// That sets how weights are loaded, so it comes first.
#include "bands.cuh"

// Grid: (the bands of rows of one matrix after another, tiles of tokens). A lane has four neighbouring rows.
KERNEL __launch_bounds__(WARPS * WARP, 1) matmul(Matmul s) {
    __shared__ Staged staged;
    prepare_formats<WEIGHTS>();
    Band band(s, WARPS * WARP, blockIdx.x);
    const Matrix &m = band.m;
    int first = blockIdx.y * TILE, tokens = min(TILE, (int)s.tokens - first), row = band.row + threadIdx.x / 4 * 4, left = m.rows - row;
    Inputs inputs(s.x + grouped_row(first) * m.cols, [](int t) { return t * GROUPS; }, tokens, m.cols);
    Products products = gemm(staged, Strip<WEIGHTS>(m.data, m, row), Strip<WEIGHTS>(m.data, m, row + 2), inputs, __all_sync(ALL_LANES, left <= 0));
    if (left <= 0) return;
    float bias[4];
    for (int i = 0; i < 4; i++) bias[i] = m.bias && i < left ? m.bias[row + i] : 0;
    float *start = band.y + grouped_row(first) * m.rows + row;
    products.each(tokens, [&](int t, float4 sums) {
        float *y = start + t * GROUPS * m.rows, values[4] = {sums.x + bias[0], sums.y + bias[1], sums.z + bias[2], sums.w + bias[3]};
        if (m.rows % 4 == 0) *(float4 *)y = {values[0], values[1], values[2], values[3]};
        for (int i = 0; i < 4; i++)
            if (m.rows % 4 && i < left) y[i] = values[i];
    });
}
