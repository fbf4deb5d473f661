// Threads claim jobs instead of meeting at barriers, so one that sleeps or has lost its core holds
// nobody up. A claim is a decrement of `unclaimed` that finds it positive. The batch cannot end
// before that job does, so a late thread always reads the batch its claim belongs to.
#include "pool.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "simd.h"
#include "wait.h"

// Long enough to bridge the gap between two windows.
static const int64_t SPIN_NS = 2000000;

struct Pool {
    alignas(64) atomic_int unclaimed;
    Job *job;
    const void *args;
    int count, grain, jobs;

    alignas(64) atomic_int unfinished;

    alignas(64) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int workers;
    pthread_t *threads;
};

static bool has_work(Pool *pool) { return pool->unclaimed > 0; }

static void drain(Pool *pool) {
    for (int left; has_work(pool) && (left = pool->unclaimed--) > 0; pool->unfinished--) {
        int begin = (pool->jobs - left) * pool->grain;
        pool->job(pool->args, begin, min(begin + pool->grain, pool->count));
    }
}

static void await_work(Pool *pool) {
    int64_t deadline = now_ns() + SPIN_NS;
    for (unsigned turns = 0; !relax(&turns) || now_ns() < deadline;)
        if (has_work(pool) || pool->closing) return;

    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    if (!has_work(pool) && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *argument) {
    Pool *pool = argument;
    while (!pool->closing) {
        await_work(pool);
        drain(pool);
    }
    return NULL;
}

void pool_for(Pool *pool, Job *job, const void *args, int count, int grain) {
    if (count <= grain) {
        if (count > 0) job(args, 0, count);
        return;
    }
    int jobs = ceil_div(count, grain);
    pool->job = job;
    pool->args = args;
    pool->count = count;
    pool->grain = grain;
    pool->jobs = jobs;
    pool->unfinished = jobs;
    pool->unclaimed = jobs;
    if (pool->sleepers) wake_all(pool);
    drain(pool);
    for (unsigned turns = 0; pool->unfinished;) relax(&turns);
}

Pool *pool_open(int threads) {
    Pool *pool = aligned_alloc(alignof(Pool), sizeof(Pool));
    if (!pool) return NULL;
    memset(pool, 0, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->threads = calloc(threads, sizeof(pthread_t));
    for (; pool->workers < threads - 1; pool->workers++)
        if (!pool->threads || pthread_create(&pool->threads[pool->workers], NULL, work, pool)) {
            pool_close(pool);
            return NULL;
        }
    return pool;
}

void pool_close(Pool *pool) {
    pool->closing = true;
    wake_all(pool);
    for (int i = 0; i < pool->workers; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool->threads);
    free(pool);
}
