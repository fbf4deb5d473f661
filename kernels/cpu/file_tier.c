// Linux AIO, which containers allow where they forbid io_uring. Without it, reads block.
#include "file_tier.h"

#include <errno.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "wait.h"

enum { SECTOR = 4096, EVENTS = 96, TIMEOUT_S = 60, POPULATE_READ = 22 };

// A read that lands within this time is polled for: waking a sleeping core takes longer.
static const int64_t POLL_NS = 2000000;

struct FileTier {
    FileSetup setup;
    aio_context_t queue;   // 0 without AIO
    pthread_mutex_t lock;  // of the spares, and all below
    int64_t layer, parts_in_flight;
    int error;
    int64_t bytes_needed[];  // [spares, PARTS]
};

#define EACH_SPARE(spare, file) \
    for (Spare *spare = (file)->setup.spares; spare < (file)->setup.spares + (file)->setup.spare_count; spare++)

FileTier *file_open(const FileSetup *setup) {
    FileTier *file = calloc(1, sizeof *file + setup->spare_count * PARTS * sizeof(int64_t));
    if (!file) return NULL;
    file->setup = *setup;
    pthread_mutex_init(&file->lock, NULL);
    if (setup->asynchronous && syscall(SYS_io_setup, setup->spare_count * PARTS, &file->queue)) file->queue = 0;
    return file;
}

void file_close(FileTier *file) {
    if (file->queue) syscall(SYS_io_destroy, file->queue);  // waits for reads in flight
    pthread_mutex_destroy(&file->lock);
    free(file);
}

const Extent *file_extents(const FileTier *file, int64_t expert) { return file->setup.extents + expert * PARTS; }

const uint8_t *file_part(const FileTier *file, const Spare *spare, int part) {
    const Extent *extent = &file_extents(file, spare->holds)[part];
    return file->setup.maps ? file->setup.maps[extent->file] + extent->offset : spare->slot + extent->place;
}

static int advise(const FileTier *file, const Spare *spare, int advice) {
    for (int part = 0; part < PARTS; part++) {
        uintptr_t start = (uintptr_t)file_part(file, spare, part), lead = start % getpagesize();
        if (madvise((void *)(start - lead), lead + file_extents(file, spare->holds)[part].bytes, advice)) return errno;
    }
    return 0;
}

// `result` is a byte count or a negated errno. The file's last sector may come back short.
static void finish_part(FileTier *file, int64_t part, int64_t result) {
    if (result < file->bytes_needed[part] && !file->error) file->error = result < 0 ? -result : ENODATA;
    file->setup.spares[part / PARTS].parts_left--;
    file->parts_in_flight--;
}

static int64_t read_blocking(const struct iocb *read) {
    ssize_t result;
    do result = pread(read->aio_fildes, (void *)read->aio_buf, read->aio_nbytes, read->aio_offset);
    while (result < 0 && errno == EINTR);
    return result < 0 ? -errno : result;
}

static void submit(FileTier *file, Spare *spare) {
    struct iocb reads[PARTS], *batch[PARTS];
    for (int i = 0; i < PARTS; i++) {
        const Extent *extent = &file_extents(file, spare->holds)[i];
        int64_t part = (spare - file->setup.spares) * PARTS + i, lead = extent->offset % SECTOR;
        file->bytes_needed[part] = lead + extent->bytes;
        reads[i] = (struct iocb){
            .aio_data = part,
            .aio_lio_opcode = IOCB_CMD_PREAD,
            .aio_fildes = file->setup.descriptors[extent->file],
            .aio_buf = (uintptr_t)(spare->slot + extent->place - lead),
            .aio_nbytes = (lead + extent->bytes + SECTOR - 1) / SECTOR * SECTOR,
            .aio_offset = extent->offset - lead,
        };
        batch[i] = &reads[i];
    }
    spare->parts_left = PARTS, file->parts_in_flight += PARTS;
    long queued = file->queue ? syscall(SYS_io_submit, file->queue, (long)PARTS, batch) : 0;
    for (long i = queued < 0 ? 0 : queued; i < PARTS; i++) finish_part(file, reads[i].aio_data, read_blocking(&reads[i]));
}

static Spare *start_read(FileTier *file, int64_t expert, int state) {
    Spare *oldest = NULL;
    int64_t bytes = file->setup.slot_bytes[expert / file->setup.experts], others = 0, ahead = 0;
    EACH_SPARE(spare, file) {
        if (spare->bytes != bytes) continue;
        if (spare->state == AHEAD && spare->holds == expert) return NULL;
        spare->state == AHEAD ? ahead++ : others++;
        if (spare->state == IDLE && !spare->parts_left && (!oldest || spare->turn < oldest->turn)) oldest = spare;
    }
    if (!oldest || (state == AHEAD && ahead + 1 >= others)) return NULL;  // predictions leave half to real misses

    ReadCounts *counts = file->setup.counts;
    state == AHEAD ? counts->prefetch++ : counts->demand++;
    oldest->holds = expert, oldest->state = state, oldest->turn = counts->prefetch + counts->demand;
    if (file->setup.maps) advise(file, oldest, MADV_WILLNEED);
    else if (!file->error) submit(file, oldest);
    return oldest;
}

// Notes the reads that have landed. Unlocks meanwhile.
static void reap(FileTier *file, bool sleep) {
    struct io_event events[EVENTS];
    struct timespec timeout = {sleep ? TIMEOUT_S : 0, 0};
    pthread_mutex_unlock(&file->lock);
    long count = syscall(SYS_io_getevents, file->queue, (long)sleep, (long)EVENTS, events, &timeout);
    int error = count < 0 && errno != EINTR ? errno : count == 0 && sleep ? ETIMEDOUT : 0;
    pthread_mutex_lock(&file->lock);
    if (error) file->error = error;
    for (long i = 0; i < count; i++) finish_part(file, events[i].data, events[i].res);
}

static void await_zero(FileTier *file, const int64_t *parts) {
    for (int64_t poll_until = now_ns() + POLL_NS; !file->error && *parts;) {
        reap(file, now_ns() > poll_until);
        if (*parts) sched_yield();
    }
}

static void drop_predictions(FileTier *file, int64_t last_layer) {
    EACH_SPARE(spare, file)
    if (spare->state == AHEAD && spare->holds / file->setup.experts <= last_layer) {
        spare->state = IDLE, spare->holds = -1, spare->turn = 0;
        file->setup.counts->wasted++;
    }
}

void file_enter_layer(FileTier *file, int64_t layer, const int64_t *experts, Spare **claimed, int count) {
    for (int i = 0; i < count; i++) claimed[i] = NULL;
    pthread_mutex_lock(&file->lock);
    file->layer = layer;
    EACH_SPARE(spare, file)
    for (int i = 0; spare->state == AHEAD && i < count; i++)
        if (spare->holds == experts[i]) (claimed[i] = spare)->state = CLAIMED;
    drop_predictions(file, layer);
    if (file->parts_in_flight) reap(file, false);
    pthread_mutex_unlock(&file->lock);
}

Spare *file_fetch(FileTier *file, int64_t expert, bool may_wait) {
    pthread_mutex_lock(&file->lock);
    Spare *spare;
    while (!(spare = start_read(file, expert, CLAIMED)) && may_wait && !file->error) reap(file, true);
    pthread_mutex_unlock(&file->lock);
    return spare;
}

void file_prefetch(FileTier *file, int64_t expert) {
    pthread_mutex_lock(&file->lock);
    if (expert / file->setup.experts == file->layer + 1) start_read(file, expert, AHEAD);
    pthread_mutex_unlock(&file->lock);
}

bool file_has_landed(FileTier *file, const Spare *spare) { return !file->setup.maps && !spare->parts_left; }

int file_wait(FileTier *file, const Spare *spare) {
    // Faulting the pages in here times the wait, and turns SIGBUS into an error. Linux before 5.14 says EINVAL.
    int fault = spare && file->setup.maps ? advise(file, spare, POPULATE_READ) : 0;
    pthread_mutex_lock(&file->lock);
    if (fault && fault != EINVAL) file->error = fault == EFAULT ? ENODATA : fault;
    if (spare) await_zero(file, &spare->parts_left);
    int error = file->error;
    pthread_mutex_unlock(&file->lock);
    return error;
}

void file_release(FileTier *file, Spare *spare) {
    pthread_mutex_lock(&file->lock);
    spare->state = IDLE;
    pthread_mutex_unlock(&file->lock);
}

int file_settle(FileTier *file) {
    pthread_mutex_lock(&file->lock);
    drop_predictions(file, INT64_MAX);
    await_zero(file, &file->parts_in_flight);
    int error = file->error;
    EACH_SPARE(spare, file)
    spare->state = IDLE, spare->holds = error ? -1 : spare->holds;
    pthread_mutex_unlock(&file->lock);
    return error;
}

// One miss from start to end, for the reference backend.
int file_stage(FileTier *file, int64_t expert, const uint8_t **parts) {
    Spare *spare = file_fetch(file, expert, true);
    if (!file_wait(file, spare)) {
        for (int part = 0; part < PARTS; part++) parts[part] = file_part(file, spare, part);
        file_release(file, spare);
    }
    return file_settle(file);
}
