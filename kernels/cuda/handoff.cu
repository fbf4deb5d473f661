// What crosses PCIe in a layer with misses, after `dispatch`: gathered experts, and the host's inputs and rows.
#include "split.cuh"
#include "warp.cuh"

enum Pieces { GATE_AND_UP = 1, DOWN_PART = 2 };  // of a slot

// By the whole grid, from pinned RAM. Its size sets the loads in flight: past what fills PCIe, they only delay other traffic.
KERNEL gather(TaskList list, int64_t slot_bytes, int64_t pieces) {
    await_inputs();
    for (int index = 0, count = *list.count; index < count; index++) {
        Task task = list.tasks[index];
        int middle = (task.parts[DOWN] - task.landing) / sizeof(uint4) / WARP * WARP;
        int first = pieces & GATE_AND_UP ? 0 : middle, end = pieces & DOWN_PART ? slot_bytes / sizeof(uint4) : middle;
        for (int i = first + blockIdx.x * blockDim.x + threadIdx.x; i < end; i += gridDim.x * blockDim.x)
            ((uint4 *)task.landing)[i] = __ldcv((const uint4 *)task.pinned + i);
    }
}

// Whether lookahead has work for the host: a prediction to make, or one of this thread's entry to read.
INLINE bool host_looks_ahead(const Experts &s, const Split &split) {
    if (!s.ahead.ids || s.ahead.router.data) return s.ahead.ids;
    if (threadIdx.x >= s.tokens * s.used || (s.skip_rank && threadIdx.x % s.used >= s.skip_rank)) return false;
    int64_t expert = (s.layer + 1) * s.experts + s.ahead.ids[threadIdx.x];
    return !split.vram[expert] && !split.pinned[expert];
}

// One block, with a thread for each entry of a window. Calls the host if it has work.
KERNEL ring(Experts s, Split split) {
    await_inputs();
    bool rings = split.task_counts[FOR_HOST] || __syncthreads_or(host_looks_ahead(s, split));
    if (threadIdx.x == 0) split.task_counts[RUNG] = rings;
    if (!rings) return;
    for (int entry = threadIdx.x; entry < s.tokens * s.used; entry += blockDim.x) split.host_ids[entry] = split.on_host[entry] ? s.ids[entry] : -1;
    for (int i = threadIdx.x; i < s.tokens * s.parts[GATE].cols / 4; i += blockDim.x) ((float4 *)split.host_x)[i] = ((const float4 *)s.x)[i];
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();  // which also covers the writes that the barrier has ordered before it
        split.bell->rung = split.ring;
    }
}

INLINE int64_t now_ns() {
    int64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Waits for the host's answer and copies its rows into y. After one time-out, no layer waits again.
KERNEL collect(Experts s, Split split) {
    await_inputs();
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

KERNEL finish(volatile Doorbell *bell) {
    await_inputs();
    bell->finished = 1;
}
