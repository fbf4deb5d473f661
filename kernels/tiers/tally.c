// Counts a window's routed entries: which tier served them, and how many lookahead foresaw.
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "tiers.h"

enum { LEADING = 1, FORESEEN = 2, SKIPPED = ON_FILE + 1 };

// Mirrored in strata/tiers/tally.py.
typedef struct {
    const uint8_t *tiers;  // [layers, experts]
    uint8_t *marks;        // [experts]
    int64_t layers, experts, used, skip_rank;
    int64_t windows, entries[SKIPPED + 1], predictions, misses, foreseen;
} Tally;

static bool is_expert(const Tally *t, int32_t id) { return id >= 0 && id < t->experts; }

// Both are [layers, tokens, used]. `predicted` may be NULL, and is negative in a layer that got no prediction; recall
// is over the entries outside VRAM in the others. False if a routed id is no expert's.
bool tally_add(Tally *t, const int32_t *routed, const int32_t *predicted, int64_t per_layer) {
    for (int64_t layer = 0; layer < t->layers; layer++) {
        const int32_t *ids = routed + layer * per_layer;
        const int32_t *guesses = predicted && predicted[layer * per_layer] >= 0 ? predicted + layer * per_layer : NULL;
        for (int64_t i = 0; i < per_layer; i++)
            if (!is_expert(t, ids[i])) return false;
        if (guesses || t->skip_rank) memset(t->marks, 0, t->experts);
        for (int64_t i = 0; guesses && i < per_layer; i++)
            if (is_expert(t, guesses[i])) t->marks[guesses[i]] = FORESEEN;
        for (int64_t i = 0; t->skip_rank && i < per_layer; i++) t->marks[ids[i]] |= LEADING * (i % t->used < t->skip_rank);
        for (int64_t i = 0; i < per_layer; i++) {
            int tier = t->tiers[layer * t->experts + ids[i]], marks = t->marks[ids[i]], missed = tier != VRAM;
            t->entries[t->skip_rank && missed && !(marks & LEADING) ? SKIPPED : tier]++;
            if (guesses) t->misses += missed, t->foreseen += missed & !!(marks & FORESEEN);
        }
        if (guesses) t->predictions += per_layer / t->used;
    }
    t->windows++;
    return true;
}
