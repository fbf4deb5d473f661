// Lists the predicted experts that `gather` is to copy into VRAM before the next layer runs.
#include "cache.cuh"
#include "route.cuh"

// Null unless the next layer's expert is in pinned RAM.
INLINE const uint8_t *source_of(const Experts &s, const Split &split, int id) {
    const uint8_t *pinned = split.pinned[(s.layer + 1) * s.experts + id];
    return pinned > PAGEABLE ? pinned : 0;
}

INLINE void list_copy(const Experts &s, const Split &split, int index, uint8_t *target, const uint8_t *source) {
    split.tasks[AHEAD * s.experts + index] = {{}, source, target};
}

// Into Foresight's slots. One block, with a thread for each entry.
KERNEL invite(Experts s, Split split, Route predicted) {
    __shared__ int32_t ids[MAX_WINDOW * MAX_USED];
    __shared__ const uint8_t *sources[MAX_WINDOW * MAX_USED];
    await_inputs();
    if (threadIdx.x < s.tokens * s.used) sources[threadIdx.x] = source_of(s, split, ids[threadIdx.x] = predicted.ids[threadIdx.x]);
    __syncthreads();
    if (threadIdx.x) return;
    invite_guests(s.foresight, s.layer + 1, ids, sources, s.tokens, s.used);
    const Guest *guests = guests_of(s.foresight, s.layer + 1);
    int count = 0;
    for (int i = 0; i < s.foresight->slots; i++)
        if (guests[i].source) list_copy(s, split, count++, guests[i].slot, guests[i].source);
    split.task_counts[AHEAD] = count;
}

// Into the cache: the most promising experts outside it replace the least promising tenants, if they promise more.
// The mean of an expert's recent logits and its best predicted one count equally. One block, with a thread for each expert.
KERNEL __launch_bounds__(MAX_EXPERTS) preload(Experts s, Split split, Route predicted) {
    __shared__ CacheView cache;
    __shared__ uint32_t best;
    const Cache &next = split.next_cache;
    await_inputs();
    int id = threadIdx.x, tenant = tenant_of_thread(next);
    const uint8_t *source = id < s.experts ? source_of(s, split, id) : 0;
    float logit = -INFINITE;
    for (int t = 0; t < s.tokens && id < s.experts; t++) logit = max(logit, predicted.logits[t * s.experts + id]);
    float promise = finite_or_zero(fmaf(heat_of_thread(next, s.experts), 1 - COOLING, logit));
    cache.clear(promise);
    if (id == 0) best = 0;
    __syncthreads();
    cache.seat(tenant);
    cache.appraise(tenant, false);
    __syncthreads();
    cache.rank_victims(next);

    // The id takes the place of the key's last bits, so no two are equal.
    uint32_t key = source && cache.slot_of[id] < 0 ? rank_key(promise) / MAX_EXPERTS * MAX_EXPERTS + MAX_EXPERTS - 1 - id : 0;
    int count = 0;
    for (; count < min(split.preloads, next.count); count++) {
        if (uint32_t top = warp_max(key); lane_id() == 0) atomicMax(&best, top);
        __syncthreads();
        bool chosen = key && key == best && promise > cache.worth[cache.victims[count]];
        if (!__syncthreads_or(chosen)) break;
        if (chosen) list_copy(s, split, count, admit(next, cache.victims[count], id), source), key = best = 0;
        __syncthreads();
    }
    if (id) return;
    split.task_counts[AHEAD] = count;
    atomicAdd(&split.served->preloads, count);
}
