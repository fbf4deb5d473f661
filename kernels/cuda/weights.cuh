// Each format has a struct, named as in formats.h. Its `load` gives a run of 8 weights of a row as floats. A row has
// BLOCK_RUNS runs in each BLOCK_BYTES. Below a prompt's size, products take a block format's weights with `decode`,
// and a float format's with `at` or `quad`.
#pragma once
#include "../scalars.h"

// The decoders find the grids in shared memory: in the L1 cache, a warp's scattered look-ups would take turns.
namespace books {
#include "codebooks.h"
}
#define GRIDS(X) X(IQ3_S) X(IQ3_XXS) X(IQ2_S) X(IQ2_XS) X(IQ2_XXS) X(IQ1_S)
#define X(name) __shared__ uint32_t name##_GRID[sizeof books::name##_GRID / sizeof(uint32_t)];
GRIDS(X)
#undef X

#include "../formats.h"

// Weight i is scale * values[i].
struct Weights {
    float values[8];
    float scale;
};

// The weights of one lane of arithmetic.h.
struct RunPair {
    Run first, second;
};

struct F32 {
    static constexpr int BLOCK_RUNS = 1, BLOCK_BYTES = 8 * 4, IS_FLOAT = true;
    INLINE float at(const uint8_t *row, int column) { return __ldg((const float *)row + column); }
    INLINE float4 quad(const uint8_t *row, int index) { return __ldg((const float4 *)row + index); }

    // Loads are 8 bytes wide: GGUF promises no more alignment than that.
    INLINE Weights load(const uint8_t *row, int run) {
        Weights w;
        w.scale = 1;
        for (int i = 0; i < 4; i++) {
            float2 pair = __ldg((const float2 *)row + 4 * run + i);
            w.values[2 * i] = pair.x, w.values[2 * i + 1] = pair.y;
        }
        return w;
    }
};

template <bool IS_HALF>
struct SixteenBits {
    static constexpr int BLOCK_RUNS = 1, BLOCK_BYTES = 8 * 2, IS_FLOAT = true;
    INLINE float widen(uint16_t bits) { return IS_HALF ? half_to_float(bits) : float_of_bits((uint32_t)bits << 16); }
    INLINE float at(const uint8_t *row, int column) { return widen(load_u16(row + 2 * column)); }

    INLINE float4 quad(const uint8_t *row, int index) {
        ushort4 four = __ldg((const ushort4 *)row + index);
        return {widen(four.x), widen(four.y), widen(four.z), widen(four.w)};
    }

    INLINE Weights load(const uint8_t *row, int run) {
        float4 a = quad(row, 2 * run), b = quad(row, 2 * run + 1);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, 1};
    }
};
typedef SixteenBits<true> F16;
typedef SixteenBits<false> BF16;

// Each code goes into the mantissa of 2^23: the conversion instruction has an eighth of the rate.
INLINE Weights widen_run(Run run, int zero) {
    Weights w;
    w.scale = zero ? run.scale : 1;
    for (int i = 0; i < 8; i++) {
        uint32_t four = (uint32_t)(run.codes >> i / 4 * 32);
        float value = __uint_as_float(__byte_perm(four, 0x4b000000, 0x7650 + i % 4)) - (0x1p23f + zero);
        w.values[i] = zero ? value : fmaf(run.scale, value, run.offset);
    }
    return w;
}

// `decode` takes an even run.
#define X(name, id, block, block_bytes, bits, zero)                                                                               \
    struct name {                                                                                                                 \
        static constexpr int BLOCK_RUNS = block / 8, BLOCK_BYTES = block_bytes, ZERO = zero, IS_FLOAT = false;                    \
        INLINE RunPair decode(const uint8_t *own, unsigned run) { return {decode_##name(own, run), decode_##name(own, run | 1)}; } \
        INLINE Weights load(const uint8_t *row, unsigned run) {                                                                   \
            return widen_run(decode_##name(row + run / BLOCK_RUNS * BLOCK_BYTES, run % BLOCK_RUNS), zero);                        \
        }                                                                                                                         \
    };
BLOCK_FORMATS(X)
#undef X

// N blocks of Q8_0 with their scales first, which aligns the codes: with eight, a lane takes two loads instead of nine.
template <int N>
struct Repacked {
    static constexpr int BLOCK_RUNS = N * Q8_0::BLOCK_RUNS, BLOCK_BYTES = N * Q8_0::BLOCK_BYTES, ZERO = Q8_0::ZERO, IS_FLOAT = false;
    INLINE uint64_t codes(const uint8_t *own, unsigned run) { return load_u64(own + 2 * N + run * 8, min(2 * N, 8)); }
    INLINE Run run_of(const uint8_t *own, unsigned run, uint64_t codes) { return scaled_run(codes ^ EACH_BYTE(128), load_half(own + run / 4 * 2)); }

    INLINE RunPair decode(const uint8_t *own, unsigned run) {
        if (N < 8) return {run_of(own, run, codes(own, run)), run_of(own, run, codes(own, run | 1))};
        uint4 both = __ldg((const uint4 *)own + 1 + run / 2);
        return {run_of(own, run, join(both.x, both.y)), run_of(own, run, join(both.z, both.w))};
    }

    INLINE Weights load(const uint8_t *row, unsigned run) {
        const uint8_t *own = row + run / BLOCK_RUNS * BLOCK_BYTES;
        return widen_run(run_of(own, run % BLOCK_RUNS, codes(own, run % BLOCK_RUNS)), ZERO);
    }
};
typedef Repacked<2> Q8_0_BY_2;
typedef Repacked<4> Q8_0_BY_4;
typedef Repacked<8> Q8_0_BY_8;

template <class Format>
__device__ __forceinline__ void copy_grid(Format) {}

#define X(name)                                                                                                     \
    INLINE void copy_grid(name) {                                                                                   \
        _Pragma("unroll 4") for (int i = threadIdx.x; i < sizeof name##_GRID / sizeof(uint32_t); i += blockDim.x)   \
            name##_GRID[i] = books::name##_GRID[i];                                                                 \
        __syncthreads();                                                                                            \
    }
GRIDS(X)
#undef X
INLINE void copy_grid(IQ1_M) { copy_grid(IQ1_S()); }

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// Every thread of the block must call it, before any `load` of these formats.
template <class Format, class Other = Format>
INLINE void prepare_formats() {
    copy_grid(Format());
    if (!SAME<Format, Other>) copy_grid(Other());
}
