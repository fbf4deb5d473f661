#include "file_tier.h"

#include <errno.h>
#include <stdlib.h>

#include "../system.h"
#include "map_guard.h"
#include "read_queue.h"

enum { SECTOR = 4096, EVENTS = 96, TIMEOUT_S = 60, RETRIES = 2, PAUSE_MS = 20 };
enum { BUSY_BYTES = 1 << 19 };  // With less than this in flight, a disk would idle between two reads.
enum { GUESS_BYTES = 1 << 21 };  // Most guesses are right, so they may queue deeper.

// A read that lands within this time is polled for: waking a sleeping core takes longer.
static const int64_t POLL_NS = 2000000;

struct FileTier {
    FileSetup setup;
    ReadQueue *queue;  // It is NULL if the files are mapped.
    Lock lock;         // It guards the buffers, and all fields below.
    int64_t layer, bytes_in_flight, reads;
    const int64_t *guess, *guesses_end;  // The guesses between these have no buffer yet.
    bool may_have_unsent;  // The thread of the pass looks at this without the lock.
    int error;  // It fails the rest of the pass.
    int64_t *bytes_needed;  // [buffers, PARTS]
    MapGuard *guards[];     // [maps]
};

#define EACH_BUFFER(buffer, file) \
    for (ReadBuffer *buffer = (file)->setup.buffers; buffer < (file)->setup.buffers + (file)->setup.buffer_count; buffer++)

FileTier *file_open(const FileSetup *setup) {
    FileTier *file = calloc(1, sizeof *file + setup->map_count * sizeof *file->guards);
    if (!file) return NULL;
    file->setup = *setup;
    bool whole = (file->bytes_needed = calloc(setup->buffer_count * PARTS, sizeof(int64_t)));
    for (int i = 0; whole && i < setup->map_count; i++)
        whole = (file->guards[i] = guard_open(setup->maps[i].start, setup->maps[i].bytes));
    if (whole && !setup->map_count) whole = (file->queue = queue_open(setup->buffer_count * PARTS, setup->try_aio));
    if (whole) return file;
    file_close(file);
    return NULL;
}

void file_close(FileTier *file) {
    if (file->queue) queue_close(file->queue);
    for (int i = 0; i < file->setup.map_count && file->guards[i]; i++) guard_close(file->guards[i]);
    free(file->bytes_needed);
    free(file);
}

const Extent *file_extents(const FileTier *file, int64_t expert) { return file->setup.extents + expert * PARTS; }

const uint8_t *file_part(const FileTier *file, const ReadBuffer *buffer, int part) {
    const Extent *extent = &file_extents(file, buffer->holds)[part];
    return file->queue ? buffer->slot + extent->place : file->setup.maps[extent->file].start + extent->offset;
}

// Returns a read of whole sectors. Only the file's last sector may come back short.
static Read read_of(const Extent *extent, const int32_t *descriptors, uint8_t *slot, int64_t tag) {
    int64_t lead = extent->offset % SECTOR, sectors = (lead + extent->bytes + SECTOR - 1) / SECTOR;
    return (Read){tag, descriptors[extent->file], extent->offset - lead, sectors * SECTOR, slot + extent->place - lead};
}

static int64_t bytes_needed(const Extent *extent) { return extent->offset % SECTOR + extent->bytes; }

static int error_of(int64_t result, int64_t needed) { return result < 0 ? -result : result < needed ? ENODATA : 0; }

int file_read(const FileTier *file, const int32_t *descriptors, const int64_t *experts, uint8_t *const *slots, int64_t count) {
    int error = 0;
    for (int part = 0; part < PARTS; part++)  // The file has a layer's gates together, and so on.
        for (int64_t i = 0; i < count && !error; i++) {
            const Extent *extent = &file_extents(file, experts[i])[part];
            // Retries are buffered, since some storage opens for direct I/O and then refuses it.
            for (int try = 0; try == 0 || (error && try <= RETRIES); try++) {
                if (try > 1) sleep_ms(PAUSE_MS);
                Read read = read_of(extent, try ? file->setup.buffered : descriptors, slots[i], 0);
                error = error_of(read_now(&read), bytes_needed(extent));
            }
        }
    return error;
}

static void finish_part(FileTier *file, int64_t part, int64_t result) {
    file->setup.buffers[part / PARTS].failed |= error_of(result, file->bytes_needed[part]) != 0;
    file->setup.buffers[part / PARTS].in_flight &= ~(1 << part % PARTS);
    file->bytes_in_flight -= file->bytes_needed[part];
}

// Asks the disk for those of the matrices that it has not been asked for. A read counts from its first.
static void send(FileTier *file, ReadBuffer *buffer, int parts) {
    if (buffer->unsent == ALL_PARTS) buffer->state == AHEAD ? file->setup.counts->prefetch_reads++ : file->setup.counts->demand_reads++;
    parts &= buffer->unsent, buffer->unsent &= ~parts;
    Read reads[PARTS];
    int count = 0;
    for (int part = 0; part < PARTS; part++) {
        const Extent *extent = &file_extents(file, buffer->holds)[part];
        if (!(parts >> part & 1) || file->error) continue;
        if (!file->queue) {
            map_prefetch(file_part(file, buffer, part), extent->bytes);
            continue;
        }
        int64_t tag = (buffer - file->setup.buffers) * PARTS + part;
        reads[count++] = read_of(extent, file->setup.direct, buffer->slot, tag);
        buffer->in_flight |= 1 << part, file->bytes_in_flight += file->bytes_needed[tag] = bytes_needed(extent);
    }
    int queued = count ? queue_submit(file->queue, reads, count) : 0;
    for (int i = queued < 0 ? 0 : queued; i < count; i++) finish_part(file, reads[i].tag, read_now(&reads[i]));
}

static bool is_ahead(const FileTier *file, int64_t expert) {
    EACH_BUFFER(buffer, file)
    if (buffer->state == AHEAD && buffer->holds == expert) return true;
    return false;
}

// Gives the expert the longest idle buffer, and reads nothing yet. Returns NULL if there is none, or if it has one.
static ReadBuffer *take_buffer(FileTier *file, int64_t expert, int state) {
    if (is_ahead(file, expert)) return NULL;
    ReadBuffer *oldest = NULL;
    int64_t bytes = file->setup.slot_bytes[expert / file->setup.experts], others = 0, ahead = 0;
    EACH_BUFFER(buffer, file) {
        if (buffer->bytes != bytes) continue;
        buffer->state == AHEAD ? ahead++ : others++;
        if (buffer->state == IDLE && !buffer->in_flight && (!oldest || buffer->sequence < oldest->sequence)) oldest = buffer;
    }
    if (!oldest || (state == AHEAD && ahead + 1 >= others)) return NULL;  // Predictions leave half to real misses.
    oldest->holds = expert, oldest->state = state, oldest->sequence = ++file->reads, oldest->unsent = ALL_PARTS, oldest->failed = false;
    return oldest;
}

// Gives the next guess for a later layer a buffer. Returns NULL if there is no guess, or no room yet.
static ReadBuffer *take_guess(FileTier *file) {
    while (file->guess != file->guesses_end && (*file->guess / file->setup.experts <= file->layer || is_ahead(file, *file->guess))) file->guess++;
    return file->guess == file->guesses_end ? NULL : take_buffer(file, *file->guess, AHEAD);
}

static void send_predictions(FileTier *file) {
    while (file->may_have_unsent && file->bytes_in_flight < (file->guess == file->guesses_end ? BUSY_BYTES : GUESS_BYTES)) {
        ReadBuffer *next = NULL;
        EACH_BUFFER(buffer, file)
        if (buffer->unsent && (!next || buffer->sequence < next->sequence)) next = buffer;
        if (!next && !(next = take_guess(file))) {
            __atomic_store_n(&file->may_have_unsent, file->guess != file->guesses_end, __ATOMIC_RELAXED);
            return;
        }
        send(file, next, next->unsent & -next->unsent);
    }
}

// Notes the reads that have landed. It releases the lock while it waits for them.
static void reap(FileTier *file, bool sleep) {
    Landing landed[EVENTS];
    lock_release(&file->lock);
    int count = queue_reap(file->queue, landed, EVENTS, sleep ? TIMEOUT_S : 0);
    int error = count < 0 && count != -EINTR ? -count : count == 0 && sleep ? ETIMEDOUT : 0;
    lock_take(&file->lock);
    if (error) file->error = error;
    for (int i = 0; i < count; i++) finish_part(file, landed[i].tag, landed[i].result);
}

static void await_zero(FileTier *file, const int64_t *bits, int64_t mask) {
    for (int64_t poll_until = now_ns() + POLL_NS; !file->error && *bits & mask;) {
        reap(file, now_ns() > poll_until);
        send_predictions(file);
        if (*bits & mask) yield_core();
    }
}

static void drop_predictions(FileTier *file, int64_t last_layer) {
    EACH_BUFFER(buffer, file)
    if (buffer->state == AHEAD && buffer->holds / file->setup.experts <= last_layer) {
        file->setup.counts->wasted_reads += buffer->unsent != ALL_PARTS;
        buffer->state = IDLE, buffer->holds = -1, buffer->sequence = buffer->unsent = 0;
    }
}

void file_enter_layer(FileTier *file, int64_t layer, const int64_t *experts, ReadBuffer **claimed, int count) {
    for (int i = 0; i < count; i++) claimed[i] = NULL;
    lock_take(&file->lock);
    file->layer = layer;
    EACH_BUFFER(buffer, file)
    for (int i = 0; buffer->state == AHEAD && i < count; i++)
        if (buffer->holds == experts[i]) (claimed[i] = buffer)->state = CLAIMED, send(file, buffer, ALL_PARTS);
    drop_predictions(file, layer);
    if (file->bytes_in_flight) reap(file, false);
    lock_release(&file->lock);
}

ReadBuffer *file_fetch(FileTier *file, int64_t expert, bool may_wait) {
    lock_take(&file->lock);
    ReadBuffer *buffer;
    while (!(buffer = take_buffer(file, expert, CLAIMED)) && may_wait && !file->error) reap(file, true);
    if (buffer) send(file, buffer, ALL_PARTS);
    lock_release(&file->lock);
    return buffer;
}

void file_prefetch(FileTier *file, int64_t expert) {
    lock_take(&file->lock);
    if (expert / file->setup.experts == file->layer + 1 && take_buffer(file, expert, AHEAD))
        __atomic_store_n(&file->may_have_unsent, true, __ATOMIC_RELAXED);
    send_predictions(file);
    lock_release(&file->lock);
}

void file_go_on(FileTier *file) {
    if (!__atomic_load_n(&file->may_have_unsent, __ATOMIC_RELAXED)) return;
    lock_take(&file->lock);
    if (file->bytes_in_flight) reap(file, false);
    send_predictions(file);
    lock_release(&file->lock);
}

void file_expect(FileTier *file, const int64_t *experts, int64_t count) {
    lock_take(&file->lock);
    for (int64_t i = 0; i < count; i++) {
        ReadBuffer *buffer = take_buffer(file, experts[i], AHEAD);
        if (buffer) send(file, buffer, ALL_PARTS);
    }
    lock_release(&file->lock);
}

void file_guess(FileTier *file, const int64_t *experts, int64_t count) {
    lock_take(&file->lock);
    file->guess = experts, file->guesses_end = experts + count, file->layer = -1;
    __atomic_store_n(&file->may_have_unsent, true, __ATOMIC_RELAXED);
    lock_release(&file->lock);
}

bool file_has_landed(FileTier *file, const ReadBuffer *buffer, int parts) { return file->queue && !(buffer->in_flight & parts) && !buffer->failed; }

// Faulting the pages in here times the wait.
static int populate(const FileTier *file, const ReadBuffer *buffer, int parts) {
    int error = 0;
    for (int try = 0; try == 0 || (error && try <= RETRIES); try++) {
        if (try) sleep_ms(PAUSE_MS);
        error = 0;
        for (int part = 0; part < PARTS && !error; part++)
            if (parts >> part & 1) error = map_populate(file_part(file, buffer, part), file_extents(file, buffer->holds)[part].bytes);
    }
    return error;
}

int file_wait(FileTier *file, ReadBuffer *buffer, int64_t parts) {
    int error = buffer && !file->queue ? populate(file, buffer, parts) : 0;
    lock_take(&file->lock);
    if (buffer) await_zero(file, &buffer->in_flight, parts);
    if (buffer && buffer->failed) await_zero(file, &buffer->in_flight, ALL_PARTS);
    if (buffer && buffer->failed && !file->error) buffer->failed = (error = file_read(file, file->setup.buffered, &buffer->holds, &buffer->slot, 1));
    error = file->error = file->error ? file->error : error;
    lock_release(&file->lock);
    return error;
}

void file_release(FileTier *file, ReadBuffer *buffer) {
    lock_take(&file->lock);
    buffer->state = IDLE;
    lock_release(&file->lock);
}

int file_settle(FileTier *file) {
    lock_take(&file->lock);
    drop_predictions(file, INT64_MAX);
    file->guess = file->guesses_end = NULL;
    int error = file->error;
    if (error != ETIMEDOUT) file->error = 0;
    await_zero(file, &file->bytes_in_flight, -1);
    if (!error) error = file->error;
    file->error = 0;
    for (int i = 0; i < file->setup.map_count; i++)
        if (guard_restore(file->guards[i], file->setup.buffered[i]) && !error) error = EIO;
    EACH_BUFFER(buffer, file)
    buffer->state = IDLE, buffer->holds = error || buffer->failed ? -1 : buffer->holds;
    lock_release(&file->lock);
    return error;
}

// Reads one expert as a whole pass would, for the reference backend.
int file_stage(FileTier *file, int64_t expert, const uint8_t **parts) {
    ReadBuffer *buffer = file_fetch(file, expert, true);
    if (!file_wait(file, buffer, ALL_PARTS)) {
        for (int part = 0; part < PARTS; part++) parts[part] = file_part(file, buffer, part);
        file_release(file, buffer);
    }
    return file_settle(file);
}
