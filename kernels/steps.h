// The arguments of each step of an op list, for both C and CUDA.
// abi.h is written from strata/backends/steps.py, forms.py, structs.py and limits.py, which say what the fields mean.
#pragma once
#include "scalars.h"

#include "abi.h"

enum { GATE, UP, DOWN, PARTS };

INLINE void *of_slot(PerSlot buffer, int slot) { return slot ? buffer.second + (slot - 1) * buffer.stride : buffer.first; }

// Returns where the pool keeps a position of the sequence in `slot`.
INLINE int pool_position(const BlockTable *table, int slot, int position) {
    return table->blocks[slot * table->per_slot + position / KV_BLOCK] * KV_BLOCK + position % KV_BLOCK;
}

// Returns how many positions a token at `position` attends to.
INLINE int attended_positions(const Selection *selection, int position) {
    int length = position + 1, size = selection->block_size;
    return selection->blocks && length / size > selection->budget ? selection->budget * size + length % size : length;
}

// Returns the index in `block_keys` of a sequence's block.
INLINE int key_index(const Select *s, int slot, int block) {
    return pool_position(&s->table, slot, block * (int)s->selection.block_size) / (int)s->selection.block_size;
}

INLINE int key_head_of(const DeltaNet *s, int head) { return s->grouped ? head * (int)s->key_heads / (int)s->value_heads : head % (int)s->key_heads; }

INLINE const uint8_t *stacked_part(const Experts *s, int part, int id) {
    return s->parts[part].data + id * s->parts[part].rows * s->parts[part].row_bytes;
}
