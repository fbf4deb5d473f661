// Lists the predicted experts that `gather` is to copy into VRAM before the next layer runs.
#include "cache.cuh"

constexpr int MOST_ENTRIES = MAX_WINDOW * MAX_USED;

// A source is null for an expert that is not in pinned RAM.
struct Prediction {
    int32_t ids[MOST_ENTRIES];
    const uint8_t *sources[MOST_ENTRIES];

    __device__ __forceinline__ void load(const Experts &s, const Split &split) {
        for (int entry = threadIdx.x; entry < s.tokens * s.used; entry += blockDim.x) {
            int64_t expert = (s.layer + 1) * s.experts + (ids[entry] = s.ahead.ids[entry]);
            const uint8_t *pinned = split.pinned[expert];
            sources[entry] = pinned > PAGEABLE && !split.vram[expert] ? pinned : 0;
        }
    }
};

INLINE void list_copy(const Experts &s, const Split &split, int index, uint8_t *target, const uint8_t *source) {
    Task *task = &split.tasks[AHEAD * s.experts + index];
    task->pinned = source, task->landing = target;
}

// Into Foresight's slots. One block.
KERNEL invite(Experts s, Split split) {
    __shared__ Prediction predicted;
    await_inputs();
    predicted.load(s, split);
    __syncthreads();
    if (threadIdx.x) return;
    invite_guests(s.foresight, s.layer + 1, predicted.ids, predicted.sources, s.tokens, s.used);
    const Guest *guests = guests_of(s.foresight, s.layer + 1);
    int count = 0;
    for (int i = 0; i < s.foresight->slots; i++)
        if (guests[i].source) list_copy(s, split, count++, guests[i].slot, guests[i].source);
    split.task_counts[AHEAD] = count;
}

// Into the cache, best rank first, in place of tenants that are not predicted. One block, with a thread for each expert.
KERNEL preload(Experts s, Split split) {
    __shared__ Prediction predicted;
    __shared__ CacheView cache;
    __shared__ bool wanted[MAX_EXPERTS];
    await_inputs();
    int tenant = tenant_of_thread(split.next_cache), tokens = s.tokens, entries = tokens * s.used;
    cache.clear(heat_of_thread(split.next_cache, s.experts));
    predicted.load(s, split);
    wanted[threadIdx.x] = false;
    __syncthreads();
    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) wanted[predicted.ids[entry]] = true;
    cache.seat(tenant);
    __syncthreads();
    cache.appraise(tenant, wanted);
    __syncthreads();
    cache.rank_victims(split.next_cache);
    __syncthreads();
    if (threadIdx.x) return;

    int count = 0;
    for (int order = 0; order < entries && count < min(split.preloads, s.experts) && cache.victims[count] >= 0; order++) {
        int entry = order % tokens * s.used + order / tokens, id = predicted.ids[entry];
        if (!predicted.sources[entry] || cache.slot_of[id] >= 0) continue;
        cache.slot_of[id] = cache.victims[count];
        list_copy(s, split, count++, admit(split.next_cache, cache.slot_of[id], id), predicted.sources[entry]);
    }
    split.task_counts[AHEAD] = count;
    atomicAdd(&split.served->preloads, count);
}
