// The steps that treat each token's row on its own.
#include "../steps.h"
#include "warp.cuh"

// Grid: rows.
KERNEL norm_rows(Norm s) {
    const float4 *x = (const float4 *)(s.x + blockIdx.x * s.width);
    const float4 *weight = (const float4 *)(s.weight + blockIdx.x % (int)s.weight_rows * s.width);
    float4 *y = (float4 *)(s.y + blockIdx.x * s.width);
    int quads = s.width / 4;

    float squares = 0;
    for (int i = threadIdx.x; i < quads; i += blockDim.x) {
        float4 v = x[i];
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    float factor = rsqrtf(block_sum(squares) / (int)s.width + (float)s.eps);
    for (int i = threadIdx.x; i < quads; i += blockDim.x) {
        float4 v = x[i], w = weight[i];
        y[i] = make_float4(v.x * factor * w.x, v.y * factor * w.y, v.z * factor * w.z, v.w * factor * w.w);
    }
}

// A thread per value.
KERNEL add(Add s) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < s.values) s.y[i] = fmaf(s.update[i], (float)s.scale, s.x[i]);
}

// A thread per value.
KERNEL activate(Activate s) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < s.values) s.y[i] = (s.silu ? silu(s.x[i]) : sigmoid(s.x[i])) * (s.factor ? s.factor[i] : 1);
}

// Grid: (slices of the row, tokens, streams).
KERNEL spread(Spread s) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= s.width) return;
    int64_t row = blockIdx.y * s.streams + blockIdx.z, at = row * s.width + i;
    float weight = (float)s.gain * (s.logits ? sigmoid(s.logits[row]) : 1);
    s.y[at] = fmaf(weight, s.update[blockIdx.y * s.width + i], s.base ? s.base[at] : 0);
}

// Grid: (slices of the row, tokens).
KERNEL merge(Merge s) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= s.width) return;
    float sum = 0;
#pragma unroll 4
    for (int stream = 0; stream < (int)s.streams; stream++) {
        int64_t at = (blockIdx.y * s.streams + stream) * s.width + i;
        sum = fmaf(sigmoid(s.logits[at]), s.x[at], sum);
    }
    s.y[blockIdx.y * s.width + i] = sum;
}

// Grid: rows.
KERNEL affinity(Affinity s) {
    const float *a = s.a + blockIdx.x * s.width, *b = s.b + blockIdx.x * s.width;
    float dot = 0;
    for (int i = threadIdx.x; i < s.width; i += blockDim.x) dot = fmaf(a[i], b[i], dot);
    float g = block_sum(dot) * rsqrtf((int)s.width);
    if (threadIdx.x == 0) s.y[blockIdx.x] = g ? copysignf(sqrtf(fabsf(g) < 1e-6f ? 1e-6f : fabsf(g)), g) : 0;
}

// Orders experts by logit, then by lower id. The order is total, so ids are distinct even among NaNs.
INLINE unsigned long long rank_key(float logit, int id) {
    uint32_t bits = __float_as_uint(logit + 0.0f);
    return (unsigned long long)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~(uint32_t)id;
}

// Grid: tokens, one warp each. Lane k ends with rank k.
// Each lane has a best expert. An expert below `used` of those cannot win, which leaves few to sort.
KERNEL route(Route s) {
    __shared__ unsigned long long finalists[MAX_EXPERTS];
    __shared__ int count, ranked[WARP];
    const float *logits = s.logits + blockIdx.x * s.experts;
    unsigned long long best = 0;
    bool finite = true;
#pragma unroll 16
    for (int id = lane_id(); id < (int)s.experts; id += WARP) best = max(best, rank_key(logits[id], id)), finite &= isfinite(logits[id]);
    int ahead = 0;
    for (int lane = 0; lane < WARP; lane++) ahead += __shfl_sync(ALL_LANES, best, lane) > best;
    unsigned long long bar = warp_max(ahead == s.used - 1 ? best : 0);
    ranked[lane_id()] = 0;
    if (lane_id() == 0) count = 0;
    __syncthreads();
#pragma unroll 16
    for (int id = lane_id(); id < (int)s.experts; id += WARP)
        if (unsigned long long key = rank_key(logits[id], id); key >= bar) finalists[atomicAdd(&count, 1)] = key;
    __syncthreads();
    for (int i = lane_id(); i < count; i += WARP) {
        int rank = 0;
        for (int other = 0; other < count; other++) rank += finalists[other] > finalists[i];
        if (rank < s.used) ranked[rank] = ~(uint32_t)finalists[i];
    }
    __syncthreads();
    int mine = ranked[lane_id()];
    float logit = logits[mine], top = __shfl_sync(ALL_LANES, logit, 0);
    float weight = lane_id() < s.used ? expf(logit - top) : 0;
    float total = warp_sum(finite ? weight : INFINITE - INFINITE);
    if (lane_id() < s.used) {
        s.ids[blockIdx.x * s.used + lane_id()] = mine;
        s.weights[blockIdx.x * s.used + lane_id()] = weight / total;
    }
}

// Grid: (slices of the row, tokens).
KERNEL combine(Combine s) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * s.used;
    if (i >= s.width) return;
    float sum = s.shared ? s.shared[blockIdx.y * s.width + i] : 0;
#pragma unroll 8
    for (int rank = 0; rank < (int)s.used; rank++)
        sum = fmaf(s.weights[first + rank], s.outputs[(first + rank) * s.width + i], sum);
    s.y[blockIdx.y * s.width + i] = sum;
}

// Grid: (SUMMARY_BLOCKs of the row, tokens), one warp each. `Output.summary` in strata/backends/ops.py has the layout.
constexpr int SUMMARY_BLOCK = 256;
KERNEL summarise(const float *values, int64_t width, float *summary) {
    const float *row = values + blockIdx.y * width;
    float own[SUMMARY_BLOCK / WARP], peak = -INFINITE, sum = 0;
    bool finite = true;
    for (int i = 0, at = blockIdx.x * SUMMARY_BLOCK + lane_id(); i < SUMMARY_BLOCK / WARP; i++, at += WARP) {
        own[i] = at < width ? row[at] : -INFINITE;
        peak = max(peak, own[i]), finite &= at >= width || isfinite(own[i]);
    }
    peak = warp_max(peak);
    for (float value : own) sum += expf(value - peak);
    sum = warp_sum(sum), finite = __all_sync(ALL_LANES, finite);
    if (lane_id() < 2) summary[(blockIdx.y * 2 + lane_id()) * gridDim.x + blockIdx.x] = lane_id() ? sum : finite ? peak : INFINITE - INFINITE;
}
