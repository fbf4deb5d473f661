// Integer types, packed loads and fp16, for both C and CUDA.
// The CUDA side includes no header, so NVRTC needs no toolkit beside it.
#pragma once

#ifdef __CUDACC__

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef decltype(sizeof 0) uint64_t;  // These two are `long` on Linux, and `long long` on Windows.
typedef decltype((char *)0 - (char *)0) int64_t;
typedef int int32_t;
#define INLINE static __device__ __forceinline__
#define TABLE static __device__ const

// A misaligned load faults, and most blocks are only 2-byte aligned.
INLINE uint8_t load_u8(const uint8_t *p) { return __ldg(p); }
INLINE uint16_t load_u16(const uint8_t *p) { return __ldg((const uint16_t *)p); }
INLINE uint32_t load_u32(const uint8_t *p) { return load_u16(p) | (uint32_t)load_u16(p + 2) << 16; }
INLINE uint32_t load_aligned_u32(const uint8_t *p) { return __ldg((const uint32_t *)p); }

INLINE uint64_t load_u64(const uint8_t *p, int alignment) {
    if (alignment == 8) return __ldg((const unsigned long long *)p);
#ifdef SCATTERED_LOADS
    if (alignment < 4) {
        // Each load takes a turn for every row that the warp touches, so the two aligned words around the bytes cost least.
        unsigned early = (uint64_t)p % 8, late = -early % 8;
        return __ldg((const unsigned long long *)(p - early)) >> 8 * early | __ldg((const unsigned long long *)(p + late)) << 8 * late;
    }
#endif
    uint32_t words[2];
    for (int i = 0; i < 2; i++, p += 4)
        words[i] = alignment == 4   ? load_aligned_u32(p)
                   : alignment == 2 ? load_u32(p)
                                    : load_u8(p) | load_u8(p + 1) << 8 | load_u8(p + 2) << 16 | (uint32_t)load_u8(p + 3) << 24;
    return words[0] | (uint64_t)words[1] << 32;
}

INLINE uint32_t parity(uint32_t bits) { return __popc(bits) & 1; }
INLINE float float_of_bits(uint32_t bits) { return __uint_as_float(bits); }
INLINE uint32_t bits_of_float(float value) { return __float_as_uint(value); }

INLINE float half_to_float(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE uint16_t float_to_half(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

#else

#include <stdint.h>
#include <string.h>
#define INLINE static inline __attribute__((always_inline))
#define TABLE static const

INLINE uint8_t load_u8(const uint8_t *p) { return *p; }

INLINE uint16_t load_u16(const uint8_t *p) {
    uint16_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

INLINE uint32_t load_u32(const uint8_t *p) {
    uint32_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

INLINE uint32_t load_aligned_u32(const uint8_t *p) { return load_u32(p); }

INLINE uint64_t load_u64(const uint8_t *p, int alignment) {
    uint64_t value;
    memcpy(&value, p, sizeof value);
    return value;
}

INLINE uint32_t parity(uint32_t bits) { return __builtin_parity(bits); }

INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

#ifdef __F16C__
#include <immintrin.h>

INLINE float half_to_float(uint16_t half) { return _cvtsh_ss(half); }
INLINE uint16_t float_to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

#else
#include <math.h>

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

INLINE float half_to_float(uint16_t half) {
    FloatBits f = {.bits = (uint32_t)(half & 0x7fff) << 13};
    if ((half & 0x7c00) == 0x7c00)
        f.bits |= 0x7f800000;
    else
        f.value *= 0x1p112f;  // This is the difference of the exponent biases, and is right for subnormals too.
    f.bits |= (uint32_t)(half & 0x8000) << 16;
    return f.value;
}

INLINE uint16_t float_to_half(float value) {
    FloatBits f = {.value = value};
    uint16_t sign = f.bits >> 16 & 0x8000;
    f.bits &= 0x7fffffff;
    if (isnan(value)) return sign | 0x7e00;
    if (f.value >= 65520.0f) return sign | 0x7c00;
    if (f.value < 0x1p-14f) return sign | (uint16_t)lrintf(f.value * 0x1p24f);
    uint32_t to_nearest_even = 0xfff + (f.bits >> 13 & 1);
    return sign | (uint16_t)((f.bits + to_nearest_even - (112u << 23)) >> 13);
}

#endif
#endif
