// The cache's rule: what crosses PCIe anyway lands in the slot of the coldest tenant, and stays.
// Weights never change, so a copy is good for as long as it stays, and none is ever written back.
#pragma once
#include "split.cuh"
#include "warp.cuh"

// Per pass. On recorded routing, 0.7 to 0.93 hit about equally often, and a little more than least recently used.
constexpr float COOLING = 0.85f;

// A block's view of one layer's cache, in shared memory. Each method is for all threads, with a barrier after it.
struct CacheView {
    float heat[MAX_EXPERTS];
    short slot_of[MAX_EXPERTS];  // by id, or -1
    float worth[MAX_EXPERTS];    // by slot
    short victims[MAX_EXPERTS];  // slots, coldest first; -1 from where their tenants are at work

    __device__ __forceinline__ void load(const Cache &cache, int experts) {
        for (int id = threadIdx.x; id < experts; id += blockDim.x)
            heat[id] = cache.count ? cache.heat[id] * COOLING : 0, slot_of[id] = victims[id] = -1;
    }

    __device__ __forceinline__ void find_tenants(const Cache &cache) {
        for (int slot = threadIdx.x; slot < cache.count; slot += blockDim.x)
            if (cache.tenants[slot] >= 0) slot_of[cache.tenants[slot]] = slot;
    }

    __device__ __forceinline__ void note(const Cache &cache, int experts, const int *counts) {
        for (int id = threadIdx.x; id < experts && cache.count; id += blockDim.x) cache.heat[id] = heat[id] + (counts[id] > 0);
        for (int slot = threadIdx.x; slot < cache.count; slot += blockDim.x) {
            int id = cache.tenants[slot];
            worth[slot] = id < 0 ? -1 : counts[id] ? INFINITE : heat[id];
        }
    }

    __device__ __forceinline__ void rank_victims(const Cache &cache) {
        for (int slot = threadIdx.x, count = cache.count; slot < count; slot += blockDim.x) {
            int rank = 0;
            for (int other = 0; other < count; other++) rank += worth[other] < worth[slot] || (worth[other] == worth[slot] && other < slot);
            if (worth[slot] < INFINITE) victims[rank] = slot;
        }
    }
};
