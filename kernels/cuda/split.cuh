// How one layer's experts are split between three workers. An entry is one (token, rank).
#pragma once
#include "../steps.h"

enum Worker { IN_VRAM, OVER_PCIE, ON_HOST, SKIPPED, WORKERS };

// The lists of tasks: the GPU's two workers', and then the copies for the next layer.
enum { AHEAD = OVER_PCIE + 1, LISTS };
enum { FOR_HOST = LISTS, RUNG, COUNTS };  // after the lists' lengths: whether the host has experts, and has been called

// In the table of pinned slots: in RAM, but out of the GPU's reach.
#define PAGEABLE ((const uint8_t *)1)

// One expert for the GPU, and the entries that route to it.
struct Task {
    const uint8_t *parts[PARTS];
    const uint8_t *pinned;  // OVER_PCIE and AHEAD: the slot to gather,
    uint8_t *landing;       // and where to
    int32_t first, count;   // a range of `entries`
};

// One layer's cache of experts from pinned RAM, of no slots if it is off. Mirrored in strata/backends/cuda/cache.py.
struct Cache {
    uint8_t *slots;    // [count, slot_bytes]
    int32_t *tenants;  // [count]: an expert's id, or -1
    float *heat;       // [experts]: a decayed sum of the router's logits
    int64_t count, slot_bytes;
};

// Running totals: of entries, and of experts copied ahead into the cache.
struct Served {
    unsigned long long over_pcie, from_cache, preloads;
};

// Mirrored in strata/backends/cuda/experts.py.
struct Split {
    const uint8_t *const *vram, *const *pinned;  // [layers * experts] slots; null where the expert is not
    const Extent *extents;                       // [layers * experts, PARTS]
    Task *tasks;                                 // [LISTS, experts]
    int32_t *task_counts;                        // [COUNTS]
    int32_t *entries;                            // [T * used], sorted by expert
    int32_t *on_host;                            // [T * used] flags
    float *hidden;                               // [T * used, expert width]
    uint8_t *staging;                            // [staging_slots, cache.slot_bytes]
    int64_t staging_slots;
    double pcie_share;  // of the routed experts that are only in pinned RAM
    Cache cache, next_cache;
    int64_t preloads;  // the most predicted experts to copy into `next_cache`
    Served *served;
    // Mapped host memory:
    volatile Doorbell *bell;
    float *host_x;
    int32_t *host_ids;
    const float *host_y;
    int64_t ring, timeout_ns;
};

// The tasks of one launch, one for each y of its grid. Mirrored in strata/backends/cuda/experts.py.
struct TaskList {
    const Task *tasks;
    const int32_t *count;  // null if the grid is no larger than the list
};

INLINE void find_parts(Task *task, const Split &split, int64_t expert, const uint8_t *slot) {
    for (int part = 0; part < PARTS; part++) task->parts[part] = slot + split.extents[expert * PARTS + part].place;
}

// This block's task, with no entries if the list is shorter than the grid.
INLINE Task task_of_block(const TaskList &list) {
    Task task = list.tasks[blockIdx.y];
    if (list.count && blockIdx.y >= *list.count) task.count = 0;
    return task;
}

// Calls tile(entries, count) for this block's tiles of its task's entries. The grid's z shares them out.
template <int TOKENS, class Tile>
INLINE void for_each_tile(const Split &split, const Task &task, Tile tile) {
    if (TOKENS == 1) return tile(split.entries + task.first, 1);  // a pass of one token
    for (int first = blockIdx.z * TOKENS; first < task.count; first += gridDim.z * TOKENS)
        tile(split.entries + task.first + first, min(TOKENS, task.count - first));
}
