// Dense matrices of the format WEIGHTS.
#include "multiply.cuh"

// Grid: (the bands of rows of one matrix after another, tiles of tokens).
KERNEL __launch_bounds__(WARPS * WARP) matmul(Matmul s) {
    // Constant indices: a variable one would copy the arguments to local memory.
    Matrix m = s.weights[0];
    float *y = s.y[0];
    int band = blockIdx.x;
#pragma unroll
    for (int i = 1; i < MATMUL_FANOUT; i++) {
        int bands = ((int)m.rows + WARPS * ROWS - 1) / (WARPS * ROWS);
        if (band >= bands) band -= bands, m = s.weights[i], y = s.y[i];
    }
    // `multiply` counts rows from block 0, so the matrix is made to start that many rows early.
    int skipped = (blockIdx.x - band) * WARPS * ROWS, rows = m.rows;
    m.rows += skipped;
    if (first_row_of_warp() >= m.rows) return;

    int first = blockIdx.y * TILE, tokens = min(TILE, (int)s.tokens - first);
    float sum = multiply<WEIGHTS>(m.data - skipped * m.row_bytes, m, [&](int t) { return s.x + (first + t) * m.cols; }, tokens);
    int row = first_row_of_warp() + row_of_lane() - skipped;
    if (token_of_lane() < tokens && row < rows) y[(int64_t)(first + token_of_lane()) * rows + row] = sum;
}

// Grid: tokens.
KERNEL embed(Embed s) {
    const uint8_t *row = s.table.data + (s.ids ? s.ids[blockIdx.x] : blockIdx.x) * s.table.row_bytes;
    float *y = s.y + blockIdx.x * s.table.cols;
    for (int run = threadIdx.x; run < s.table.cols / 8; run += blockDim.x) {
        Weights w = WEIGHTS::load(row, run);
        for (int i = 0; i < 8; i++) y[8 * run + i] = w.scale * w.values[i] * (float)s.scale;
    }
}
