// What crosses PCIe in a layer with misses, after `dispatch`: the gathered experts, Foresight's, and the host's rows.
#include "split.cuh"
#include "warp.cuh"

// By the whole grid, from pinned RAM. Many wide loads in flight hide PCIe's latency.
INLINE void copy_slot(uint8_t *target, const uint8_t *source, int64_t bytes) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x, words = bytes / sizeof(uint4); i < words; i += gridDim.x * blockDim.x)
        ((uint4 *)target)[i] = __ldcv((const uint4 *)source + i);
}

KERNEL gather(Experts s, Split split) {
    const Task *tasks = split.tasks + OVER_PCIE * s.experts;
    for (int i = 0; i < split.task_counts[OVER_PCIE]; i++) copy_slot(tasks[i].landing, tasks[i].pinned, split.slot_bytes);
}

// One block, with a thread for each entry.
KERNEL invite(Experts s, Split split) {
    __shared__ int32_t ids[MAX_WINDOW * MAX_USED];
    __shared__ const uint8_t *sources[MAX_WINDOW * MAX_USED];
    if (threadIdx.x < s.tokens * s.used) {
        const uint8_t *pinned = split.pinned[(s.layer + 1) * s.experts + (ids[threadIdx.x] = s.ahead.ids[threadIdx.x])];
        sources[threadIdx.x] = pinned > PAGEABLE ? pinned : 0;
    }
    __syncthreads();
    if (threadIdx.x == 0) invite_guests(s.foresight, s.layer + 1, ids, sources, s.tokens, s.used);
}

KERNEL copy_guests(Experts s, Split split) {
    const Guest *guests = guests_of(s.foresight, s.layer + 1);
    for (int i = 0; i < s.foresight->slots; i++)
        if (guests[i].source) copy_slot(guests[i].slot, guests[i].source, guests[i].bytes);
}

INLINE int64_t now_ns() {
    int64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Waits for the host's answer and copies its rows into y. After one time-out, no layer waits again.
KERNEL collect(Experts s, Split split) {
    if (!split.task_counts[RUNG]) return;
    if (threadIdx.x == 0) {
        int64_t deadline = now_ns() + split.timeout_ns;
        while (split.bell->answered != split.ring && !split.bell->timed_out)
            if (now_ns() > deadline) split.bell->timed_out = 1;
        __threadfence_system();
    }
    __syncthreads();
    int quads = s.parts[DOWN].rows / 4;
    for (int64_t entry = blockIdx.x; entry < s.tokens * s.used; entry += gridDim.x)
        if (split.on_host[entry])
            for (int i = threadIdx.x; i < quads; i += blockDim.x)
                ((float4 *)s.y)[entry * quads + i] = __ldcv((const float4 *)split.host_y + entry * quads + i);
}

KERNEL finish(volatile Doorbell *bell) { bell->finished = 1; }
