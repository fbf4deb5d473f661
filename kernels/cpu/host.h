// What the steps run on: the pool, the experts' whereabouts, scratch memory and the timers.
#pragma once
#include <stddef.h>

#include "file_tier.h"
#include "pool.h"

// In nanoseconds, summed. Mirrored in strata/backends/host.py.
typedef struct {
    int64_t host_pool, cpu_expert, gpu_reach, file_wait;
} Timers;

enum { INPUT_GROUPS, HIDDEN, HIDDEN_GROUPS, ENTRIES, SCRATCH_KINDS };

typedef struct {
    Pool *pool;
    FileTier *file;
    const uint8_t *const *slots;  // [layers * experts]; NULL on the file tier
    Timers *timers;
    struct {
        void *data;
        size_t bytes;
    } scratch[SCRATCH_KINDS];
} Host;

// At least `bytes`, until the next call for that kind. NULL if memory has run out.
void *host_scratch(Host *host, int kind, size_t bytes);

// Each step returns 0 or an errno.
int step_experts(Host *host, const Experts *step);
