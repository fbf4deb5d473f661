// Foresight: a few spare VRAM slots per layer hold copies of RAM experts that lookahead has predicted.
// Weights never change, so a copy is good for as long as it stays. Mirrored in strata/backends/foresight.py.
#pragma once
#include "scalars.h"

typedef struct {
    uint8_t *slot;
    const uint8_t *source;  // the RAM slot to copy before this layer runs, or null
    int64_t bytes, id, last_window;
} Guest;

typedef struct {
    int64_t copies, hits;  // so far. A hit is an entry.
    int64_t window, copies_left;
    int64_t slots, budget, depth;  // per layer; copies per window; windows that a guest stays after its last use
    Guest *guests;                 // [layers, slots]
} Foresight;

INLINE void foresight_start_window(Foresight *f) { f->window++, f->copies_left = f->budget; }

INLINE Guest *guests_of(const Foresight *f, int64_t layer) { return f->guests + layer * f->slots; }

INLINE Guest *find_guest(const Foresight *f, int64_t layer, int id) {
    for (int i = 0; i < f->slots; i++)
        if (guests_of(f, layer)[i].id == id) return &guests_of(f, layer)[i];
    return 0;
}

// Gives the predicted experts, best rank first, the slots of guests that have been idle for long enough.
// ids and sources are [tokens, used]; a source is null for an expert that cannot be copied.
INLINE void invite_guests(Foresight *f, int64_t layer, const int32_t *ids, const uint8_t *const *sources, int tokens, int used) {
    Guest *guests = guests_of(f, layer);
    for (int i = 0; i < f->slots; i++) guests[i].source = 0;
    for (int entry = 0; entry < tokens * used; entry++) {
        Guest *guest = sources[entry] ? find_guest(f, layer, ids[entry]) : 0;
        if (guest) guest->last_window = f->window;
    }
    for (int order = 0; order < tokens * used && f->copies_left; order++) {
        int entry = order % tokens * used + order / tokens;
        if (!sources[entry] || find_guest(f, layer, ids[entry])) continue;
        Guest *idlest = guests;
        for (int i = 1; i < f->slots; i++)
            if (guests[i].last_window < idlest->last_window) idlest = &guests[i];
        if (idlest->last_window + f->depth > f->window) return;
        idlest->id = ids[entry], idlest->source = sources[entry], idlest->last_window = f->window;
        f->copies++, f->copies_left--;
    }
}
