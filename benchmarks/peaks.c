// What one core can do at most, with none of strata's kernels. benchmarks/rates.py runs these on several at once.

#include <stdint.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef uint64_t Line __attribute__((vector_size(64)));

// Reads `bytes` as so many streams. Some processors keep more loads in flight with several, and some with prefetch.
uint64_t read_all(const Line *data, int64_t bytes, int64_t streams, int64_t lines_ahead) {
    int64_t each = bytes / sizeof(Line) / streams;
    uint64_t seen = 0;
    for (int64_t line = 0; line < each; line++)
        for (const Line *at = data + line; at < data + each * streams; at += each) {
            if (lines_ahead) __builtin_prefetch(at + lines_ahead);
            seen |= (*at)[0];  // the whole line comes with it
        }
    return seen;
}

#if defined(__AVX512VNNI__)
typedef __m512i Sums;
#define ADD_PRODUCTS(sums, x) _mm512_dpbusd_epi32(sums, x, x)
#elif defined(__AVXVNNI__)
typedef __m256i Sums;
#define ADD_PRODUCTS(sums, x) _mm256_dpbusd_avx_epi32(sums, x, x)
#elif defined(__AVX2__)
typedef __m256i Sums;
#define ADD_PRODUCTS(sums, x) _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(x, x), x))
#endif

// Multiplies int8 in registers, into int32 sums. Returns the number of products, or 0 on another processor.
int64_t multiply(int64_t turns) {
#ifdef ADD_PRODUCTS
    enum { CHAINS = 12 };
    Sums x = {1}, sums[CHAINS] = {0};
    for (int64_t turn = 0; turn < turns; turn++)
#pragma GCC unroll CHAINS
        for (int chain = 0; chain < CHAINS; chain++) {
            __asm__ volatile("" : "+v"(x));  // or the compiler would multiply once
            sums[chain] = ADD_PRODUCTS(sums[chain], x);
            __asm__ volatile("" : "+v"(sums[chain]));
        }
    return turns * CHAINS * sizeof(Sums);
#else
    return 0;
#endif
}
