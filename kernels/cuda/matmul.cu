// Dense matrices of the format WEIGHTS.
#include "bands.cuh"
#include "multiply.cuh"

// Grid: (the bands of rows of one matrix after another, tiles of tokens).
KERNEL __launch_bounds__(WARPS * WARP) matmul(Matmul s) {
    Band band(s, WARPS * ROWS);
    int first_row = band.row + warp_id() * ROWS, row = first_row + row_of_lane();
    if (first_row >= band.m.rows) return;

    int first = blockIdx.y * TILE, tokens = min(TILE, (int)s.tokens - first);
    auto input = [&](int t) { return s.x + (first + t) * band.m.cols; };
    float sum = multiply<WEIGHTS>(band.m.data, band.m, first_row, input, tokens);
    if (token_of_lane() < tokens && row < band.m.rows) band.y[(first + token_of_lane()) * band.m.rows + row] = sum;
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
