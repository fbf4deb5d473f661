// Decides who computes each of a layer's routed experts, lists the GPU's, and rings if the host has any.
#include "cache.cuh"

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

// Where the GPU has an expert that the residency table does not place in VRAM, or null.
INLINE const uint8_t *copy_in_vram(const Experts &s, const Split &split, const CacheView &cache, int id, int entries) {
    if (cache.slot_of[id] >= 0) {
        atomicAdd(&split.served->from_cache, entries);
        return split.cache.slots + cache.slot_of[id] * split.slot_bytes;
    }
    Guest *guest = s.foresight ? find_guest(s.foresight, s.layer, id) : 0;
    if (!guest) return 0;
    guest->last_window = s.foresight->window;
    atomicAdd((unsigned long long *)&s.foresight->hits, entries);
    return guest->slot;
}

// An expert's place among those that could cross PCIe: the hottest first, then by id. No clock or race decides it.
INLINE int rank_among(const short *ids, int count, const float *heat, int id) {
    int rank = 0;
    for (int i = 0; i < count; i++) rank += heat[ids[i]] > heat[id] || (heat[ids[i]] == heat[id] && ids[i] < id);
    return rank;
}

// One block, with a thread for each entry of a window.
KERNEL dispatch(Experts s, Split split) {
    __shared__ int counts[MAX_EXPERTS], cursors[MAX_EXPERTS], task_counts[WORKERS], listed, in_ram;
    __shared__ const uint8_t *slots[MAX_EXPERTS];
    __shared__ short ram_ids[MAX_EXPERTS];
    __shared__ uint8_t workers[MAX_EXPERTS];
    __shared__ bool needed[MAX_EXPERTS];
    __shared__ CacheView cache;
    int experts = s.experts, used = s.used, entries = s.tokens * used;
    int64_t layer = s.layer * experts;
    bool rings = host_looks_ahead(s, split), stacked = s.parts[GATE].data;

    // Every slot is looked up, routed or not, so that these loads need not wait for the ids.
    for (int id = threadIdx.x; id < experts; id += blockDim.x)
        counts[id] = 0, needed[id] = false, slots[id] = stacked ? 0 : split.vram[layer + id];
    if (threadIdx.x < WORKERS) task_counts[threadIdx.x] = 0;
    if (threadIdx.x == 0) listed = in_ram = 0;
    if (threadIdx.x == 0 && s.foresight && s.layer == 0) foresight_start_window(s.foresight);
    cache.load(split.cache, experts);
    __syncthreads();

    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
        atomicAdd(&counts[s.ids[entry]], 1);
        if (!s.skip_rank || entry % used < s.skip_rank) needed[s.ids[entry]] = true;
    }
    cache.find_tenants(split.cache);
    __syncthreads();

    for (int id = threadIdx.x; id < experts; id += blockDim.x) {
        if (!counts[id]) continue;
        int worker = stacked || slots[id] ? IN_VRAM : !needed[id] ? SKIPPED : split.pinned[layer + id] > PAGEABLE ? OVER_PCIE : ON_HOST;
        if (worker == OVER_PCIE && (slots[id] = copy_in_vram(s, split, cache, id, counts[id]))) worker = IN_VRAM;
        if ((workers[id] = worker) == OVER_PCIE) ram_ids[atomicAdd(&in_ram, 1)] = id;
    }
    cache.note(split.cache, experts, counts);
    __syncthreads();

    if (in_ram) cache.rank_victims(split.cache);
    __syncthreads();

    // Atomics order the tasks and entries differently each time. No result depends on that order.
    int quota = min((int)split.staging_slots, (int)(in_ram * (float)split.pcie_share + 0.5f));
    for (int id = threadIdx.x; id < experts; id += blockDim.x) {
        if (!counts[id]) continue;
        int rank = workers[id] == OVER_PCIE ? rank_among(ram_ids, in_ram, cache.heat, id) : -1;
        if (rank >= quota) workers[id] = ON_HOST;
        int worker = workers[id], index = atomicAdd(&task_counts[worker], 1);
        cursors[id] = atomicAdd(&listed, counts[id]);
        rings |= worker == ON_HOST;
        if (worker >= ON_HOST) continue;
        Task *task = &split.tasks[worker * experts + index];
        task->first = cursors[id], task->count = counts[id];
        if (worker == OVER_PCIE) {
            int victim = cache.victims[rank];
            if (victim >= 0) split.cache.tenants[victim] = id;
            slots[id] = task->landing = victim >= 0 ? split.cache.slots + victim * split.slot_bytes : split.staging + rank * split.slot_bytes;
            task->pinned = split.pinned[layer + id];
            atomicAdd(&split.served->over_pcie, counts[id]);
        }
        if (!stacked) find_parts(task, split, layer + id, slots[id]);
        for (int part = 0; part < PARTS && stacked; part++) task->parts[part] = stacked_part(&s, part, id);
    }
    rings = __syncthreads_or(rings);

    if (rings) publish(s, split, workers);
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) split.entries[atomicAdd(&cursors[s.ids[entry]], 1)] = entry;
    if (threadIdx.x <= WORKERS) split.task_counts[threadIdx.x] = threadIdx.x == RUNG ? rings : task_counts[threadIdx.x];
    for (int entry = warp_id(), quads = s.parts[DOWN].rows / 4; task_counts[SKIPPED] && entry < entries; entry += blockDim.x / WARP)
        if (workers[s.ids[entry]] == SKIPPED)
            for (int i = lane_id(); i < quads; i += WARP) ((float4 *)s.y)[entry * quads + i] = {};
}
