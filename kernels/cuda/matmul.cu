// Dense matrices of the format WEIGHTS.
#include "bands.cuh"
#include "multiply.cuh"

// Grid: (the bands of rows of one matrix after another, tiles of tokens).
KERNEL __launch_bounds__(WARPS * WARP) matmul(Matmul s) {
    Band band(s, WARPS / TEAM * ROWS);
    int first_row = band.row + row_of_team(), row = first_row + row_of_lane();
    int first = blockIdx.y * TILE, tokens = min(TILE, (int)s.tokens - first);
    auto input = [&](int t) { return s.x + (first + t) * band.m.cols; };
    prepare_formats<WEIGHTS>();
    float sum = team_sum(multiply<WEIGHTS>(band.m.data, band.m, first_row, input, tokens));
    if (leads_team() && token_of_lane() < tokens && row < band.m.rows) band.y[(first + token_of_lane()) * band.m.rows + row] = sum;
}
