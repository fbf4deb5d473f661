// The GPU's side of a layer with misses, as one chain:
// dispatch, [VRAM experts], gather, [gathered experts], collect.
#include "split.cuh"
#include "warp.cuh"

// Leaves the first `quota` routed experts of pinned RAM to PCIe and gives the rest to the host.
// By id, so that the same routing always gives the same split. One warp.
INLINE void share_out(uint8_t *workers, const int *counts, int experts, int quota) {
    for (int first = 0, seen = 0; first < experts; first += WARP) {
        int id = first + lane_id();
        bool candidate = id < experts && counts[id] && workers[id] == OVER_PCIE;
        unsigned candidates = __ballot_sync(ALL_LANES, candidate);
        if (candidate && seen + __popc(candidates & ((1u << lane_id()) - 1)) >= quota) workers[id] = ON_HOST;
        seen += __popc(candidates);
    }
}

INLINE void write_task(const Split &split, int64_t expert, int worker, int index, Task *task) {
    const uint8_t *slot = worker == IN_VRAM ? split.vram[expert] : split.staging + index * split.slot_bytes;
    for (int part = 0; part < PARTS; part++) task->parts[part] = slot + split.extents[expert * PARTS + part].place;
    task->pinned = split.pinned[expert];
}

INLINE void publish(const Experts &s, const Split &split, const uint8_t *workers) {
    for (int entry = threadIdx.x; entry < s.tokens * s.used; entry += blockDim.x) {
        int id = s.ids[entry];
        split.on_host[entry] = workers[id] == ON_HOST;
        split.host_ids[entry] = workers[id] == ON_HOST ? id : -1;
    }
    for (int i = threadIdx.x; i < s.tokens * s.parts[GATE].cols / 4; i += blockDim.x)
        ((float4 *)split.host_x)[i] = ((const float4 *)s.x)[i];
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        split.bell->rung = split.ring;
    }
}

// One block. Lists each worker's tasks, and rings the doorbell if the host has any.
KERNEL dispatch(Experts s, Split split) {
    __shared__ int counts[MAX_EXPERTS], cursors[MAX_EXPERTS], task_counts[WORKERS], listed, in_ram;
    __shared__ uint8_t workers[MAX_EXPERTS];
    int experts = s.experts, entries = s.tokens * s.used;
    int64_t layer = s.layer * experts;

    for (int id = threadIdx.x; id < experts; id += blockDim.x) {
        counts[id] = 0;
        workers[id] = split.vram[layer + id] ? IN_VRAM : split.pinned[layer + id] ? OVER_PCIE : ON_HOST;
    }
    if (threadIdx.x < WORKERS) task_counts[threadIdx.x] = 0;
    if (threadIdx.x == 0) listed = in_ram = 0;
    __syncthreads();

    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
        int id = s.ids[entry];
        if (atomicAdd(&counts[id], 1) == 0 && workers[id] == OVER_PCIE) atomicAdd(&in_ram, 1);
    }
    __syncthreads();

    if (warp_id() == 0 && in_ram)
        share_out(workers, counts, experts, min((int)split.staging_slots, (int)(in_ram * (float)split.pcie_share + 0.5f)));
    __syncthreads();

    // Atomics order the tasks and entries differently each time. No result depends on that order.
    for (int id = threadIdx.x; id < experts; id += blockDim.x) {
        if (!counts[id]) continue;
        int worker = workers[id], index = atomicAdd(&task_counts[worker], 1);
        cursors[id] = atomicAdd(&listed, counts[id]);
        if (worker == ON_HOST) continue;
        Task *task = &split.tasks[worker * experts + index];
        task->first = cursors[id], task->count = counts[id];
        write_task(split, layer + id, worker, index, task);
    }
    __syncthreads();

    if (task_counts[ON_HOST]) publish(s, split, workers);
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) split.entries[atomicAdd(&cursors[s.ids[entry]], 1)] = entry;
    if (threadIdx.x < WORKERS) split.task_counts[threadIdx.x] = task_counts[threadIdx.x];
}

// Copies whole slots from pinned RAM to staging. Many wide loads in flight hide PCIe's latency.
KERNEL gather(Experts s, Split split) {
    int words = split.slot_bytes / sizeof(uint4);
    for (int index = 0; index < split.task_counts[OVER_PCIE]; index++) {
        const uint4 *source = (const uint4 *)split.tasks[OVER_PCIE * s.experts + index].pinned;
        uint4 *target = (uint4 *)split.staging + (int64_t)index * words;
        for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) target[i] = __ldcv(source + i);
    }
}

INLINE int64_t now_ns() {
    int64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Waits for the host's answer and copies its rows into y. After one time-out, no layer waits again.
KERNEL collect(Experts s, Split split) {
    if (!split.task_counts[ON_HOST]) return;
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
