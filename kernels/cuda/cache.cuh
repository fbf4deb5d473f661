// The cache's rule: what crosses PCIe lands in the slot of the coldest tenant, and stays.
// Weights never change, so a copy is good for as long as it stays, and none is ever written back.
#pragma once
#include "split.cuh"
#include "warp.cuh"

// Per token. Logits also tell which experts were nearly chosen, and those are the likeliest to be next.
constexpr float COOLING = 0.8f;

INLINE float finite_or_zero(float value) { return isfinite(value) ? value : 0; }

INLINE float warmed(float heat, const Route &route, int id) {
    for (int t = max((int)route.tokens - MAX_WINDOW, 0); t < (int)route.tokens; t++) heat = fmaf(heat, COOLING, route.logits[t * route.experts + id]);
    return finite_or_zero(heat);
}

// A block's view of one layer's cache, in shared memory. Thread i looks after expert i and slot i.
// Each method is for all threads, with a barrier after it.
struct CacheView {
    float heat[MAX_EXPERTS];
    short slot_of[MAX_EXPERTS];  // by id, or -1
    float worth[MAX_EXPERTS];    // by slot
    short victims[MAX_EXPERTS];  // slots, coldest first; -1 from where their tenants are at work

    __device__ __forceinline__ void clear(float own_heat) { heat[threadIdx.x] = own_heat, slot_of[threadIdx.x] = victims[threadIdx.x] = -1; }

    __device__ __forceinline__ void seat(int tenant) {
        if (tenant >= 0) slot_of[tenant] = threadIdx.x;
    }

    __device__ __forceinline__ void appraise(int tenant, bool at_work) {
        worth[threadIdx.x] = tenant < 0 ? -INFINITE : at_work ? INFINITE : heat[tenant];
    }

    __device__ __forceinline__ void rank_victims(const Cache &cache) {
        int slot = threadIdx.x, count = cache.count, rank = 0;
        if (slot >= count || worth[slot] == INFINITE) return;
#pragma unroll 8
        for (int other = 0; other < count; other++) rank += worth[other] < worth[slot] || (worth[other] == worth[slot] && other < slot);
        victims[rank] = slot;
    }
};

INLINE float heat_of_thread(const Cache &cache, int experts) { return cache.count && threadIdx.x < experts ? cache.heat[threadIdx.x] : 0; }
INLINE int tenant_of_thread(const Cache &cache) { return threadIdx.x < cache.count ? cache.tenants[threadIdx.x] : -1; }

// Returns the slot's address.
INLINE uint8_t *admit(const Cache &cache, int slot, int id) {
    cache.tenants[slot] = id;
    return cache.slots + slot * cache.slot_bytes;
}
