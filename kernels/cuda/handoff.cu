// The GPU's side of a layer with misses, as one chain:
// dispatch, [VRAM experts], gather, [gathered experts], Foresight's invite and copy_guests, collect.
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

INLINE void write_task(const Experts &s, const Split &split, int id, int worker, int index, Task *task) {
    if (s.parts[GATE].data) {
        for (int part = 0; part < PARTS; part++) task->parts[part] = stacked_part(&s, part, id);
        return;
    }
    int64_t expert = s.layer * s.experts + id;
    const uint8_t *slot = worker == IN_VRAM ? split.vram[expert] : split.staging + index * split.slot_bytes;
    if (!slot) slot = find_guest(s.foresight, s.layer, id)->slot;
    find_parts(task, split, expert, slot);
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

// Whether lookahead has work for the host: a prediction to make, or one of this thread's entry to read.
INLINE bool host_looks_ahead(const Experts &s, const Split &split) {
    if (!s.ahead.ids || s.ahead.router.data) return s.ahead.ids;
    if (threadIdx.x >= s.tokens * s.used || (s.skip_rank && threadIdx.x % s.used >= s.skip_rank)) return false;
    int64_t expert = (s.layer + 1) * s.experts + s.ahead.ids[threadIdx.x];
    return !split.vram[expert] && !split.pinned[expert];
}

// One block, with a thread for each entry of a window. Lists each worker's tasks, and rings if the host has any.
KERNEL dispatch(Experts s, Split split) {
    __shared__ int counts[MAX_EXPERTS], cursors[MAX_EXPERTS], task_counts[WORKERS], listed, in_ram;
    __shared__ uint8_t workers[MAX_EXPERTS];
    __shared__ bool needed[MAX_EXPERTS];
    int experts = s.experts, used = s.used, entries = s.tokens * used;
    int64_t layer = s.layer * experts;
    bool rings = host_looks_ahead(s, split);

    for (int id = threadIdx.x; id < experts; id += blockDim.x) counts[id] = 0, needed[id] = false;
    if (threadIdx.x < WORKERS) task_counts[threadIdx.x] = 0;
    if (threadIdx.x == 0) listed = in_ram = 0;
    if (threadIdx.x == 0 && s.foresight && s.layer == 0) foresight_start_window(s.foresight);
    __syncthreads();

    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
        atomicAdd(&counts[s.ids[entry]], 1);
        if (!s.skip_rank || entry % used < s.skip_rank) needed[s.ids[entry]] = true;
    }
    __syncthreads();

    for (int id = threadIdx.x; id < experts; id += blockDim.x) {
        if (!counts[id]) continue;
        bool in_vram = s.parts[GATE].data || split.vram[layer + id];
        const uint8_t *pinned = in_vram ? 0 : split.pinned[layer + id];
        int worker = in_vram ? IN_VRAM : !needed[id] ? SKIPPED : pinned > PAGEABLE ? OVER_PCIE : ON_HOST;
        if (Guest *guest = s.foresight && worker == OVER_PCIE ? find_guest(s.foresight, s.layer, id) : 0) {
            worker = IN_VRAM;
            guest->last_window = s.foresight->window;
            atomicAdd((unsigned long long *)&s.foresight->hits, counts[id]);
        }
        if ((workers[id] = worker) == OVER_PCIE) atomicAdd(&in_ram, 1);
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
        rings |= worker == ON_HOST;
        if (worker >= ON_HOST) continue;
        if (worker == OVER_PCIE) atomicAdd(split.pcie_entries, counts[id]);
        Task *task = &split.tasks[worker * experts + index];
        task->first = cursors[id], task->count = counts[id];
        write_task(s, split, id, worker, index, task);
    }
    rings = __syncthreads_or(rings);

    if (rings) publish(s, split, workers);
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) split.entries[atomicAdd(&cursors[s.ids[entry]], 1)] = entry;
    if (threadIdx.x <= WORKERS) split.task_counts[threadIdx.x] = threadIdx.x == RUNG ? rings : task_counts[threadIdx.x];
    for (int entry = warp_id(), quads = s.parts[DOWN].rows / 4; task_counts[SKIPPED] && entry < entries; entry += blockDim.x / WARP)
        if (workers[s.ids[entry]] == SKIPPED)
            for (int i = lane_id(); i < quads; i += WARP) ((float4 *)s.y)[entry * quads + i] = {};
}

// By the whole grid, from pinned RAM. Many wide loads in flight hide PCIe's latency.
INLINE void copy_slot(uint8_t *target, const uint8_t *source, int64_t bytes) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x, words = bytes / sizeof(uint4); i < words; i += gridDim.x * blockDim.x)
        ((uint4 *)target)[i] = __ldcv((const uint4 *)source + i);
}

KERNEL gather(Experts s, Split split) {
    for (int index = 0; index < split.task_counts[OVER_PCIE]; index++)
        copy_slot(split.staging + index * split.slot_bytes, split.tasks[OVER_PCIE * s.experts + index].pinned, split.slot_bytes);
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
