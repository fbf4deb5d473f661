// The two ways in: replay a window's op list, or answer a GPU that replays it.
#include "host.h"

#include <errno.h>
#include <stdlib.h>

#include "wait.h"

typedef struct {
    int (*run)(Host *host, const void *step);
    const void *step;
} Call;

Host *host_open(int64_t threads, FileTier *file, const uint8_t *const *slots, Timers *timers) {
    Host *host = malloc(sizeof *host);
    if (!host) return NULL;
    *host = (Host){.pool = pool_open(threads), .file = file, .slots = slots, .timers = timers};
    if (host->pool) return host;
    free(host);
    return NULL;
}

void host_close(Host *host) {
    pool_close(host->pool);
    for (int kind = 0; kind < SCRATCH_KINDS; kind++) free(host->scratch[kind].data);
    free(host);
}

void *host_scratch(Host *host, int kind, size_t bytes) {
    if (bytes > host->scratch[kind].bytes) {
        free(host->scratch[kind].data);
        host->scratch[kind].data = aligned_alloc(64, (bytes + 63) / 64 * 64);
        host->scratch[kind].bytes = host->scratch[kind].data ? bytes : 0;
    }
    return host->scratch[kind].data;
}

int host_replay(Host *host, const Call *calls, int64_t count) {
    int error = 0;
    for (int64_t i = 0; i < count && !error; i++) error = calls[i].run(host, calls[i].step);
    return error;
}

// Runs calls[rung - 1] for each ring until the window is over. Makes no CUDA call.
// After an error it goes on answering, without working, so that the GPU is not left waiting.
int host_answer(Host *host, const Call *calls, Doorbell *bell, int64_t timeout_ns) {
    for (int error = 0, answered = 0;;) {
        int64_t since = now_ns();
        int rung;
        for (unsigned turns = 0; (rung = __atomic_load_n(&bell->rung, __ATOMIC_ACQUIRE)) == answered;) {
            if (__atomic_load_n(&bell->finished, __ATOMIC_ACQUIRE)) return error;
            if (relax(&turns) && now_ns() - since > timeout_ns) return ETIME;
        }
        host->timers->gpu_reach += now_ns() - since;
        if (!error) error = host_replay(host, &calls[rung - 1], 1);
        __atomic_store_n(&bell->answered, answered = rung, __ATOMIC_RELEASE);
    }
}
