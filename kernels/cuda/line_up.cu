// A streamed layer's tasks: one for each expert, in the order in which the host will launch them.
#include "split.cuh"
#include "warp.cuh"

struct Place {
    int64_t id;
    const uint8_t *slot;  // where the expert will be by its turn
};

// One block. `places` is [experts], in mapped host memory.
KERNEL __launch_bounds__(MAX_EXPERTS) line_up(Experts s, Split split, const Place *places) {
    __shared__ int cursors[MAX_EXPERTS], listed;
    int entries = s.tokens * s.used;
    for (int id = threadIdx.x; id < s.experts; id += blockDim.x) cursors[id] = 0;
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();

    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) atomicAdd(&cursors[s.ids[entry]], 1);
    __syncthreads();

    for (int index = threadIdx.x; index < s.experts; index += blockDim.x) {
        Place place = places[index];
        Task *task = &split.tasks[index];
        task->count = cursors[place.id];
        task->first = cursors[place.id] = atomicAdd(&listed, task->count);
        find_parts(task, split, s.layer * s.experts + place.id, place.slot);
    }
    __syncthreads();

    for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) split.entries[atomicAdd(&cursors[s.ids[entry]], 1)] = entry;
}
