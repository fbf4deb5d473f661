// Linux AIO, which containers allow where they forbid io_uring. Without it, reads block.
#include "file_tier.h"

#include <errno.h>
#include <linux/aio_abi.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "wait.h"

enum { SECTOR = 4096, MAX_PARTS = MAX_READS * PARTS, TIMEOUT_S = 60 };

// A read that lands within this time is polled for: waking a sleeping core takes longer.
static const int64_t POLL_NS = 2000000;

struct FileTier {
    const Extent *extents;
    const int32_t *descriptors;
    Spares *const *spares_of_layer;
    int64_t experts, started;
    aio_context_t queue;  // 0 without AIO
    int error;
    int parts_left[MAX_READS];
    int64_t bytes_needed[MAX_PARTS];
};

FileTier *file_open(const Extent *extents, const int32_t *descriptors, Spares *const *spares_of_layer,
                    int64_t experts, int64_t asynchronous) {
    FileTier *file = malloc(sizeof *file);
    if (!file) return NULL;
    *file = (FileTier){
        .extents = extents, .descriptors = descriptors, .spares_of_layer = spares_of_layer, .experts = experts};
    if (asynchronous && syscall(SYS_io_setup, MAX_PARTS, &file->queue)) file->queue = 0;
    return file;
}

void file_close(FileTier *file) {
    if (file->queue) syscall(SYS_io_destroy, file->queue);  // waits for reads in flight
    free(file);
}

const Extent *file_extents(const FileTier *file, int64_t expert) { return file->extents + expert * PARTS; }
int file_spare_count(const FileTier *file, int64_t layer) { return file->spares_of_layer[layer]->count; }
int64_t file_reads_started(const FileTier *file) { return file->started; }
bool file_has_landed(const FileTier *file, int64_t ticket) { return !file->parts_left[ticket % MAX_READS]; }

uint8_t *file_take_spare(FileTier *file, int64_t expert) {
    Spares *spares = file->spares_of_layer[expert / file->experts];
    int64_t index = spares->next;
    spares->next = (index + 1) % spares->count;
    spares->holds[index] = expert;
    return spares->slots[index];
}

// `result` is a byte count or a negated errno. The file's last sector may come back short.
static void finish_part(FileTier *file, int part, int64_t result) {
    if (result < file->bytes_needed[part] && !file->error) file->error = result < 0 ? -result : ENODATA;
    file->parts_left[part / PARTS]--;
}

static int64_t read_blocking(const struct iocb *read) {
    ssize_t result;
    do result = pread(read->aio_fildes, (void *)read->aio_buf, read->aio_nbytes, read->aio_offset);
    while (result < 0 && errno == EINTR);
    return result < 0 ? -errno : result;
}

int64_t file_start_read(FileTier *file, int64_t expert, uint8_t *slot) {
    int64_t ticket = file->started++;
    if (file->error) return ticket;
    struct iocb reads[PARTS], *batch[PARTS];
    for (int i = 0; i < PARTS; i++) {
        const Extent *extent = &file_extents(file, expert)[i];
        int part = ticket % MAX_READS * PARTS + i;
        int64_t lead = extent->offset % SECTOR;
        file->bytes_needed[part] = lead + extent->bytes;
        reads[i] = (struct iocb){
            .aio_data = part,
            .aio_lio_opcode = IOCB_CMD_PREAD,
            .aio_fildes = file->descriptors[extent->file],
            .aio_buf = (uintptr_t)(slot + extent->place - lead),
            .aio_nbytes = (lead + extent->bytes + SECTOR - 1) / SECTOR * SECTOR,
            .aio_offset = extent->offset - lead,
        };
        batch[i] = &reads[i];
    }
    file->parts_left[ticket % MAX_READS] = PARTS;
    long queued = file->queue ? syscall(SYS_io_submit, file->queue, (long)PARTS, batch) : 0;
    for (long i = queued < 0 ? 0 : queued; i < PARTS; i++) finish_part(file, reads[i].aio_data, read_blocking(&reads[i]));
    return ticket;
}

int file_wait(FileTier *file, int64_t ticket) {
    int64_t poll_until = now_ns() + POLL_NS;
    while (!file->error && !file_has_landed(file, ticket)) {
        struct io_event events[MAX_PARTS];
        bool sleep = now_ns() > poll_until;
        struct timespec timeout = {sleep ? TIMEOUT_S : 0, 0};
        long count = syscall(SYS_io_getevents, file->queue, (long)sleep, (long)MAX_PARTS, events, &timeout);
        if (count < 0 && errno != EINTR) file->error = errno;
        if (count == 0 && sleep) file->error = ETIMEDOUT;
        if (count == 0) sched_yield();
        for (long i = 0; i < count; i++) finish_part(file, events[i].data, events[i].res);
    }
    return file->error;
}

// Reads experts[i] into slots[i] with the queue kept full.
int file_read(FileTier *file, const int64_t *experts, uint8_t *const *slots, int64_t count) {
    int64_t first = file->started, next = 0;
    for (int64_t i = 0; i < count && !file->error; i++) {
        for (; next < count && next < i + MAX_READS; next++) file_start_read(file, experts[next], slots[next]);
        file_wait(file, first + i);
    }
    return file->error;
}
