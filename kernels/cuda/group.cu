// Lists a streamed layer's tasks: one for each expert, in the order in which the host will launch them.
#include "tasks.cuh"
#include "warp.cuh"

// It runs as one block. `places` is [experts], in mapped host memory.
KERNEL __launch_bounds__(MAX_EXPERTS) group_by_expert(Experts s, MoeArgs moe, const Place *places) {
    __shared__ int cursors[MAX_EXPERTS], listed;
    __shared__ bool crosses[MAX_EXPERTS];
    int pairs = s.tokens * s.top_k;
    for (int id = threadIdx.x; id < s.experts; id += blockDim.x) cursors[id] = 0;
    if (threadIdx.x == 0) listed = 0, moe.task_counts[COUNT_CALLED] = 1;
    __syncthreads();

    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(&cursors[s.ids[pair]], 1);
    __syncthreads();

    for (int index = threadIdx.x; index < s.experts; index += blockDim.x) {
        Place place = places[index];
        Task *task = &moe.tasks[index];
        task->pair_count = cursors[place.id];
        task->first = cursors[place.id] = atomicAdd(&listed, task->pair_count);
        find_parts(task, moe, s.layer * s.experts + place.id, place.slot);
        crosses[place.id] = place.slot;
    }
    __syncthreads();

    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        moe.pairs[atomicAdd(&cursors[s.ids[pair]], 1)] = pair;
        s.served[pair] = crosses[s.ids[pair]] ? SERVED_PCIE : SERVED_RAM;  // `collect` goes by this.
    }
}
