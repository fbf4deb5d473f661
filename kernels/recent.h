// One sequence's inputs: those of this pass, and those of the last few positions before it. For both C and CUDA.
#pragma once
#include "steps.h"

typedef struct {
    const float *x;  // [tokens, width]: this pass's, from position `start` on.
    float *history;  // [length, width]: earlier ones, by position.
    int start, tokens, length, width;
} Recent;

// `row` is the pass's row `index`. `x` has all of the pass's rows.
INLINE Recent recent_of(Row row, int index, const float *x, PerSlot history, int length, int width) {
    Recent recent = {x + (int64_t)row.first * width, (float *)of_slot(history, row.slot), row.position - (index - row.first), row.length, length, width};
    return recent;
}

INLINE Recent inputs_of(const Convolve *s, Row first) { return recent_of(first, first.first, s->x, s->history, s->history_length, s->channels); }
INLINE Recent keys_of(const Select *s, int token) { return recent_of(s->batch.rows[token], token, s->k, s->history, s->history_length, s->size); }

INLINE const float *recent_at(const Recent *r, int position) {
    return position >= r->start ? r->x + (int64_t)(position - r->start) * r->width : r->history + position % r->length * r->width;
}

// Writes columns [begin, end) of this pass's inputs to the history. Call it after the last use of recent_at on them.
INLINE void remember(const Recent *r, int begin, int end) {
    for (int t = r->tokens > r->length ? r->tokens - r->length : 0; t < r->tokens; t++)
        for (int i = begin; i < end; i++) r->history[(r->start + t) % r->length * r->width + i] = r->x[(int64_t)t * r->width + i];
}
