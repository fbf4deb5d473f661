// Asynchronous reads of whole experts from the model file into read buffers.
#pragma once
#include <stdbool.h>

#include "../steps.h"

// An expert's index is layer * experts + id throughout.
enum { IDLE, AHEAD, CLAIMED };  // A buffer is AHEAD if read on a prediction, and CLAIMED if the current layer needs it.
enum { GATE_AND_UP = 1 << GATE | 1 << UP, ALL_PARTS = (1 << PARTS) - 1 };
typedef struct FileTier FileTier;

FileTier *file_open(const FileSetup *setup);
void file_close(FileTier *file);

const Extent *file_extents(const FileTier *file, int64_t expert);

// Blocks, and is safe on any thread. It tries again after a failure, and then returns 0 or an errno.
// It neither counts nor touches the buffers.
int file_read(const FileTier *file, const int32_t *descriptors, const int64_t *experts, uint8_t *const *slots, int64_t count);

// Starts `layer`. claimed[i] becomes the buffer that has been reading experts[i] ahead, or NULL.
// The other predictions for this layer were wrong, and give up their buffers.
void file_enter_layer(FileTier *file, int64_t layer, const int64_t *experts, ReadBuffer **claimed, int count);

// Starts a read. With no buffer free it returns NULL, unless it may wait for a wasted read to land.
ReadBuffer *file_fetch(FileTier *file, int64_t expert, bool may_wait);

// Takes a prediction for the layer after the current one, if there is room. The predictor's thread may call it during a pass.
// Its matrices are read one by one while no layer waits for the disk, so a wrong prediction costs little.
void file_prefetch(FileTier *file, int64_t expert);
void file_go_on(FileTier *file);  // Reads the predictions' next matrices, if the disk has become idle.

// Starts reads that the coming pass is sure to need, as far as there is room.
void file_expect(FileTier *file, const int64_t *experts, int64_t count);

// Takes the experts that the coming pass will probably need, in order of layers, and reads them as it does predictions.
// The list must stay until the pass has settled.
void file_guess(FileTier *file, const int64_t *experts, int64_t count);

// `parts` has a bit for each matrix. The wait returns 0 or an errno, which is ENODATA if the file ends early.
bool file_has_landed(FileTier *file, const ReadBuffer *buffer, int parts);
int file_wait(FileTier *file, ReadBuffer *buffer, int64_t parts);
const uint8_t *file_part(const FileTier *file, const ReadBuffer *buffer, int part);
void file_release(FileTier *file, ReadBuffer *buffer);

// Ends a pass by waiting until no read is in flight, so that read buffers may change hands. It returns and clears any error.
int file_settle(FileTier *file);
