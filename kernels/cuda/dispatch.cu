// Decides who computes each of a layer's routed experts, and lists the GPU's.
#include "cache.cuh"
#include "route.cuh"

// Where the GPU has an expert that the residency table does not place in VRAM, or null.
INLINE const uint8_t *copy_in_vram(const Experts &s, const Split &split, const CacheView &cache, int id, int entries) {
    if (cache.slot_of[id] >= 0) {
        atomicAdd(&split.served->from_cache, entries);
        return split.cache.slots + cache.slot_of[id] * split.cache.slot_bytes;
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

// One block, with a thread for each expert. With `routes`, the pass has one token, and this kernel does `route` too.
KERNEL __launch_bounds__(MAX_EXPERTS) dispatch(Experts s, Split split, Route route, int64_t routes) {
    __shared__ int counts[MAX_EXPERTS], cursors[MAX_EXPERTS], task_counts[WORKERS], listed, in_ram;
    __shared__ short ram_ids[MAX_EXPERTS];
    __shared__ uint8_t workers[MAX_EXPERTS];
    __shared__ bool needed[MAX_EXPERTS];
    __shared__ CacheView cache;
    int id = threadIdx.x, experts = s.experts, used = s.used, entries = s.tokens * used;

    // Every expert is looked up, routed or not, so that these loads need not wait for the ids.
    bool stacked = s.parts[GATE].data, tiered = !stacked && id < experts;
    int64_t expert = s.layer * experts + id, places[PARTS];
    const uint8_t *slot = tiered ? split.vram[expert] : 0, *pinned = tiered ? split.pinned[expert] : 0;
    for (int part = 0; part < PARTS; part++) places[part] = tiered ? split.extents[expert * PARTS + part].place : 0;
    counts[id] = 0, needed[id] = false;
    if (id < WORKERS) task_counts[id] = listed = in_ram = 0;
    if (id < split.cache.count) prefetch(split.cache.tenants + id);
    float heat = heat_of_thread(split.cache, experts);
    await_inputs();

    int tenant = tenant_of_thread(split.cache);
    if (split.cache.count && id < experts) heat = warmed(heat, route, id);
    if (routes) route_token(route, 0);
    if (split.cache.count && id < experts) split.cache.heat[id] = heat;
    if (id == 0 && s.foresight && s.layer == 0) foresight_start_window(s.foresight);
    cache.clear(heat);
    __syncthreads();

    for (int entry = id; entry < entries; entry += blockDim.x) {
        atomicAdd(&counts[s.ids[entry]], 1);
        if (!s.skip_rank || entry % used < s.skip_rank) needed[s.ids[entry]] = true;
    }
    cache.seat(tenant);
    __syncthreads();

    int count = counts[id], worker = stacked || slot ? IN_VRAM : !needed[id] ? SKIPPED : pinned > PAGEABLE ? OVER_PCIE : ON_HOST;
    if (count && worker == OVER_PCIE && (slot = copy_in_vram(s, split, cache, id, count))) worker = IN_VRAM;
    if (count && worker == OVER_PCIE) ram_ids[atomicAdd(&in_ram, 1)] = id;
    cache.appraise(tenant, tenant >= 0 && counts[tenant]);
    __syncthreads();

    if (in_ram) cache.rank_victims(split.cache);
    // Of the two whole numbers around the share, this is the one with which the slower side ends sooner.
    int quota = min((int)split.staging_slots, (int)((in_ram + 1) * (float)split.pcie_share));
    int rank = count && worker == OVER_PCIE ? rank_among(ram_ids, in_ram, cache.heat, id) : -1;
    workers[id] = worker = rank < quota ? worker : ON_HOST;
    // Atomics order the tasks and entries differently each time. No result depends on that order.
    int index = count ? atomicAdd(&task_counts[worker], 1) : 0, first = cursors[id] = count ? atomicAdd(&listed, count) : 0;
    __syncthreads();

    if (count && worker < ON_HOST) {
        Task task = {{}, pinned, 0, first, count};
        if (worker == OVER_PCIE) {
            int victim = cache.victims[rank];
            slot = task.landing = victim >= 0 ? admit(split.cache, victim, id) : split.staging + rank * split.cache.slot_bytes;
            atomicAdd(&split.served->over_pcie, count);
        }
        for (int part = 0; part < PARTS; part++) task.parts[part] = stacked ? stacked_part(&s, part, id) : slot + places[part];
        split.tasks[worker * experts + index] = task;
    }
    for (int entry = id; entry < entries; entry += blockDim.x) {
        split.entries[atomicAdd(&cursors[s.ids[entry]], 1)] = entry;
        split.on_host[entry] = workers[s.ids[entry]] == ON_HOST;
    }
    if (id <= ON_HOST) split.task_counts[id == ON_HOST ? FOR_HOST : id] = task_counts[id];
    for (int entry = warp_id(), quads = s.parts[DOWN].rows / 4; task_counts[SKIPPED] && entry < entries; entry += blockDim.x / WARP)
        if (workers[s.ids[entry]] == SKIPPED)
            for (int i = lane_id(); i < quads; i += WARP) ((float4 *)s.y)[entry * quads + i] = {};
}
