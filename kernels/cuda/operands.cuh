// Sixteen neighbouring weights of a row, on their way to tensor cores: `load` takes an even run, and `rounded` gives fp16.
#pragma once
#include "halves.cuh"
#include "weights.cuh"

struct Halves {
    uint32_t pairs[8];
};

// Where a weight is an integer times an fp16, one multiplication of halves rounds it as floats would.
template <class Format>
constexpr bool HAS_HALF_SCALE = SAME<Format, Q8_0> || SAME<Format, Q4_0> || SAME<Format, Q5_0> || SAME<Format, Q2_0> || SAME<Format, IQ4_NL>;
template <int N>
constexpr bool HAS_HALF_SCALE<Repacked<N>> = true;

template <class Format, bool = Format::IS_FLOAT>
struct Operand {
    RunPair runs;

    __device__ __forceinline__ void load(const uint8_t *row, unsigned run) {
        runs = Format::decode(row + run / Format::BLOCK_RUNS * Format::BLOCK_BYTES, run % Format::BLOCK_RUNS);
    }

    __device__ __forceinline__ Halves rounded() const {
        Halves halves;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            Run run = {i ? runs.second.codes : runs.first.codes, runs.first.scale, runs.first.offset};
            Weights w = widen_run(run, Format::ZERO);
#pragma unroll
            for (int j = 0; j < 4; j++)
                halves.pairs[4 * i + j] = HAS_HALF_SCALE<Format> ? scaled_codes(run.codes, j, Format::ZERO, pack_halves(run.scale, run.scale))
                                                                 : pack_halves(w.scale * w.values[2 * j], w.scale * w.values[2 * j + 1]);
        }
        return halves;
    }
};

template <class Format>
struct Operand<Format, true> {
    uint2 quads[4];

    __device__ __forceinline__ void load(const uint8_t *row, unsigned run) {
        for (int i = 0; i < 4; i++) quads[i] = __ldg((const uint2 *)row + 2 * run + i);
    }

    __device__ __forceinline__ Halves rounded() const {
        Halves halves;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t pair = i % 2 ? quads[i / 2].y : quads[i / 2].x;
            halves.pairs[i] = SAME<Format, F16> ? pair : pack_halves(Format::widen(pair), Format::widen(pair >> 16));
        }
        return halves;
    }
};
