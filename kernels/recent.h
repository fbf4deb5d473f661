// The inputs of the last few positions, kept in a ring by position. For both C and CUDA.
#pragma once
#include "scalars.h"

typedef struct {
    const float *x;  // [tokens, width]: this pass's, from position `start` on
    float *ring;     // [length, width]: earlier ones
    int start, tokens, length, width;
} Recent;

INLINE const float *recent_at(const Recent *r, int position) {
    return position >= r->start ? r->x + (int64_t)(position - r->start) * r->width : r->ring + position % r->length * r->width;
}

// Keeps columns [begin, end) of this pass's inputs. Call it after the last use of recent_at on them.
INLINE void remember(const Recent *r, int begin, int end) {
    for (int t = r->tokens > r->length ? r->tokens - r->length : 0; t < r->tokens; t++)
        for (int i = begin; i < end; i++) r->ring[(r->start + t) % r->length * r->width + i] = r->x[(int64_t)t * r->width + i];
}
