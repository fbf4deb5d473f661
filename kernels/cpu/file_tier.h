// Asynchronous reads of whole experts from the model file into slots.
#pragma once
#include <stdbool.h>

#include "../steps.h"

enum { MAX_READS = 32 };  // experts in flight, and spare slots per size

// The spare slots of one size. Reads take them in turn. Mirrored in strata/tiers/file.py.
typedef struct {
    int64_t count, next;
    uint8_t *slots[MAX_READS];
    int64_t holds[MAX_READS];  // the expert last read into each, or -1
} Spares;

typedef struct FileTier FileTier;

// An expert's index is layer * experts + id throughout. After any error, every wait returns it.
FileTier *file_open(const Extent *extents, const int32_t *descriptors, Spares *const *spares_of_layer,
                    int64_t experts, int64_t asynchronous);
void file_close(FileTier *file);

const Extent *file_extents(const FileTier *file, int64_t expert);
int file_spare_count(const FileTier *file, int64_t layer);
uint8_t *file_take_spare(FileTier *file, int64_t expert);

// Returns a ticket. Tickets count up from 0, and at most MAX_READS may be open.
int64_t file_start_read(FileTier *file, int64_t expert, uint8_t *slot);
bool file_has_landed(const FileTier *file, int64_t ticket);
int file_wait(FileTier *file, int64_t ticket);  // 0 or an errno; ENODATA if the file ends early
