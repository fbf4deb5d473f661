// What a block decodes to, and the steps that decoders share.
#pragma once
#include "../scalars.h"
// strata/backends/codebooks.py generates this header.
#include "codebooks.h"

// Eight neighbouring weights: weight i is scale * (byte i of codes - the format's zero) + offset.
// Runs 2n and 2n + 1 have the same scale and offset.
typedef struct {
    uint64_t codes;
    float scale, offset;
} Run;

#define EACH_BYTE(value) (0x0101010101010101ul * (value))

INLINE Run offset_run(uint64_t codes, float scale, float offset) {
    Run run = {codes, scale, offset};
    return run;
}

INLINE Run scaled_run(uint64_t codes, float scale) { return offset_run(codes, scale, 0); }
INLINE uint64_t join(uint32_t low, uint32_t high) { return low | (uint64_t)high << 32; }
INLINE float load_half(const uint8_t *p) { return half_to_float(load_u16(p)); }

// Returns one of an array of fields of 1, 2 or 4 bits, which start at the lowest bit.
INLINE int load_field(const uint8_t *p, int bits, unsigned index) {
    return load_u8(p + index * bits / 8) >> index * bits % 8 & ((1 << bits) - 1);
}

// Returns field `index` of each of eight bytes.
INLINE uint64_t field_of_each(uint64_t bytes, int bits, unsigned index) {
    return bytes >> index * bits & EACH_BYTE((1 << bits) - 1);
}

// Returns eight codes, chosen from the sixteen bytes of `low` and `high`.
// The low nibbles of `nibbles` choose codes 0 to 3, and its high nibbles codes 4 to 7.
INLINE uint64_t look_up(uint64_t low, uint64_t high, uint32_t nibbles) {
#ifdef __CUDACC__
    uint32_t found[2], within = nibbles & 0x77777777, which = (nibbles >> 1 & 0x44444444) | 0x32103210;
    for (int i = 0; i < 2; i++)
        found[i] = __byte_perm(__byte_perm((uint32_t)low, (uint32_t)(low >> 32), within >> 16 * i),
                               __byte_perm((uint32_t)high, (uint32_t)(high >> 32), within >> 16 * i), which >> 16 * i);
    return join(__byte_perm(found[0], found[1], 0x6420), __byte_perm(found[0], found[1], 0x7531));
#else
    const uint64_t levels[2] = {low, high};
    uint64_t codes = 0;
    for (int i = 0; i < 8; i++) codes |= (uint64_t)((const uint8_t *)levels)[nibbles >> (i % 4 * 8 + i / 4 * 4) & 15] << 8 * i;
    return codes;
#endif
}

// Does the same for nibbles below 8.
INLINE uint64_t look_up_eight(uint64_t levels, uint32_t nibbles) {
#ifdef __CUDACC__
    uint32_t found[2];
    for (int i = 0; i < 2; i++) found[i] = __byte_perm((uint32_t)levels, (uint32_t)(levels >> 32), nibbles >> 16 * i);
    return join(__byte_perm(found[0], found[1], 0x6420), __byte_perm(found[0], found[1], 0x7531));
#else
    return look_up(levels, 0, nibbles);
#endif
}
