// Enough of CUDA to run the kernels as C++. Blocks run in turn, and each thread of a block is a coroutine.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <type_traits>
#include <utility>

#define __CUDACC__
#define __CUDA_ARCH__ 750
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) ushort4 { uint16_t x, y, z, w; };
struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
enum State { RUNS, AWAITS_WARP, AWAITS_BLOCK, ENDED };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
struct Thread {
    void *stack;
    State state;
    unsigned exchanges;
};
static Thread threads[MOST_THREADS];
static void *scheduler, **arguments;
static void (*kernel)();

extern "C" __attribute__((visibility("hidden"))) void switch_stack(void **saved, void *next);
asm(".text; switch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

static void pause(State state) {
    threads[threadIdx.x].state = state;
    switch_stack(&threads[threadIdx.x].stack, scheduler);
}

static void run_thread() { kernel(), pause(ENDED); }

// Each warp runs as far as it can before the next starts, so a missing barrier shows.
static void run_warp(unsigned first, unsigned end) {
    for (int exchanging = 1; exchanging;) {
        int stuck = exchanging = 0;
        for (unsigned i = first; i < end; i++) {
            if (threads[i].state <= AWAITS_WARP) threadIdx.x = i, switch_stack(&scheduler, threads[i].stack);
            exchanging += threads[i].state == AWAITS_WARP, stuck += threads[i].state == AWAITS_BLOCK;
        }
        if (exchanging && stuck) fprintf(stderr, "A warp is split between a shuffle and a barrier.\n"), abort();
    }
}

static void run_block() {
    alignas(16) static char stacks[MOST_THREADS][STACK_BYTES];
    for (unsigned i = 0; i < blockDim.x; i++) {
        void **top = (void **)(stacks[i] + STACK_BYTES - i % 64 * 64) - 2;
        *top = (void *)run_thread, threads[i] = {top - 6, RUNS, 0};
    }
    for (bool waiting = true; waiting;) {
        for (unsigned first = 0; first < blockDim.x; first += 32) run_warp(first, first + 32 < blockDim.x ? first + 32 : blockDim.x);
        waiting = false;
        for (unsigned i = 0; i < blockDim.x; i++)
            if (threads[i].state == AWAITS_BLOCK) threads[i].state = RUNS, waiting = true;
    }
}

template <class... Argument, size_t... i>
static void call(void (*function)(Argument...), std::index_sequence<i...>) { function(*(Argument *)arguments[i]...); }

template <class... Argument>
static void call(void (*function)(Argument...)) { call(function, std::index_sequence_for<Argument...>()); }

static void launch(void (*body)(), const unsigned *shape, void **given) {
    kernel = body, arguments = given, gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
}

// Returns every lane's value. Two sets take turns, since a lane may be one exchange ahead of another.
template <class Value>
static const Value *exchange(Value value) {
    static Value values[2][MOST_THREADS];
    Value *set = values[threads[threadIdx.x].exchanges++ % 2];
    set[threadIdx.x] = value, pause(AWAITS_WARP);
    return set + threadIdx.x / 32 * 32;
}

static float half_at(uint32_t pair, int which) { return __builtin_bit_cast(_Float16, (uint16_t)(pair >> 16 * which)); }
static uint32_t half_of(float value) { return __builtin_bit_cast(uint16_t, (_Float16)value); }

// These are the PTX instructions, by name, with the operands in the order of their constraints.
static void arithmetic(const char *name, float &a, float b) { a = *name == 'a' ? a + b : *name == 'm' ? a * b : a / b; }
static void fma_rn_f32(float &c, float a, float b) { c = fmaf(a, b, c); }
static void cvt_f32_f16(float &value, uint16_t half) { value = half_at(half, 0); }
static void cvt_rn_f16_f32(uint16_t &half, float value) { half = half_of(value); }
static void sub_rn_f16x2(uint32_t &a, uint32_t b) { a = half_of(half_at(a, 0) - half_at(b, 0)) | half_of(half_at(a, 1) - half_at(b, 1)) << 16; }
static void mul_rn_f16x2(uint32_t &a, uint32_t b) { a = half_of(half_at(a, 0) * half_at(b, 0)) | half_of(half_at(a, 1) * half_at(b, 1)) << 16; }
static void prefetch_global_L2(const void *) {}
static void ld_acquire_sys_b32(int &value, const volatile int32_t *flag) { value = __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
static void nothing(const void *) {}

static void dp4a_u32_s32(int &sum, uint32_t a, uint32_t b) {
    for (int i = 0; i < 32; i += 8) sum += (uint8_t)(a >> i) * (int8_t)(b >> i);
}

static void mov_u64(int64_t &nanoseconds) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now), nanoseconds = now.tv_sec * 1000000000 + now.tv_nsec;
}

static void mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(float &s0, float &s1, float &s2, float &s3, uint32_t upper, uint32_t lower, uint32_t b) {
    struct Pairs { float a[2][2], b[2]; };
    const Pairs *lanes = exchange(Pairs{{{half_at(upper, 0), half_at(upper, 1)}, {half_at(lower, 0), half_at(lower, 1)}}, {half_at(b, 0), half_at(b, 1)}});
    float *sums[] = {&s0, &s1, &s2, &s3};
    for (int i = 0, lane = threadIdx.x % 32; i < 4; i++)
        for (int k = 0; k < 8; k++) *sums[i] += lanes[lane / 4 * 4 + k / 2].a[i / 2][k % 2] * lanes[(lane % 4 * 2 + i % 2) * 4 + k / 2].b[k % 2];
}
}  // namespace emulator

#define EXPORT(name) \
    extern "C" void launch_##name(const unsigned *shape, void **arguments) { emulator::launch([] { emulator::call(name); }, shape, arguments); }

static void __syncthreads() { emulator::pause(emulator::AWAITS_BLOCK); }
static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static int __syncthreads_or(int own) {
    static int any;
    __syncthreads(), any = 0, __syncthreads(), any |= !!own, __syncthreads();
    return any;
}

template <class Value> static Value __shfl_sync(unsigned, Value value, int lane) { return emulator::exchange(value)[lane & 31]; }
template <class Value> static Value __shfl_xor_sync(unsigned, Value value, int mask) { return __shfl_sync(0, value, threadIdx.x ^ mask); }

template <class Value> static Value __shfl_up_sync(unsigned, Value value, unsigned distance) {
    return __shfl_sync(0, value, threadIdx.x % 32 < distance ? threadIdx.x : threadIdx.x - distance);
}

static unsigned __ballot_sync(unsigned, bool own) {
    const bool *lanes = emulator::exchange(own);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (unsigned)lanes[lane] << lane;
    return bits;
}

static bool __all_sync(unsigned, bool own) { return !__ballot_sync(0, !own); }

static uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= (((uint64_t)high << 32 | low) >> (choice >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}

template <class Value> static Value __ldg(const Value *p) { return *p; }
template <class Value> static Value __ldcv(const Value *p) { return *p; }
template <class A, class B> static std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> static std::common_type_t<A, B> max(A a, B b) { return b > a || a != a ? b : a; }
template <class A, class B> static A atomicExch(A *p, B value) { return std::exchange(*p, value); }
template <class A, class B> static A atomicAdd(A *p, B value) { return std::exchange(*p, *p + value); }
template <class A, class B> static A atomicMax(A *p, B value) { return std::exchange(*p, max(*p, value)); }
static int __popc(uint32_t bits) { return __builtin_popcount(bits); }
static float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
