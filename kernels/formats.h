// The weight formats, for both C and CUDA.
//
// To add a block format, give it a line in BLOCK_FORMATS and a decode_<NAME> here, an
// unpack_<NAME> in cpu/unpack.h, and a line in strata/pack/formats.py.
#pragma once
#include "scalars.h"

// X(name, GGUF type id)
#define FLOAT_FORMATS(X) X(F32, 0) X(F16, 1) X(BF16, 30)
#define BLOCK_FORMATS(X) X(Q8_0, 8)

// Eight neighbouring weights: weight i is scale * (signed byte i of codes).
// Runs 2n and 2n + 1 of a row have the same scale.
typedef struct {
    uint32_t codes[2];
    float scale;
} Run;

// 32 weights in 34 bytes: an fp16 scale, then 32 int8.
INLINE Run decode_Q8_0(const uint8_t *row, int run) {
    const uint8_t *block = row + run / 4 * 34;
    const uint8_t *codes = block + 2 + run % 4 * 8;
    Run weights = {{load_u32(codes), load_u32(codes + 4)}, half_to_float(load_u16(block))};
    return weights;
}
