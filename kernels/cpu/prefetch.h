// Asks RAM for weights before they are multiplied. In decode, that sets the speed.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "simd.h"

enum { CACHE_LINE = 64, PAGE_LINES = 64, PREFETCH_AHEAD = 4096 };
enum { PAGES_AT_ONCE = 4, INTERLEAVED_AHEAD = 14336 };

// An Intel core reads about a quarter faster from four pages at once than from one. Zen 5 is 6% to 12% slower that way.
extern __attribute__((visibility("hidden"))) bool interleaves_pages;

// Permutes the lines of each PAGES_AT_ONCE pages, so that neighbours go to one page after another.
INLINE uintptr_t interleaved(uintptr_t address) {
    uintptr_t line = address / CACHE_LINE, within = line % (PAGES_AT_ONCE * PAGE_LINES);
    return (line - within + within % PAGES_AT_ONCE * PAGE_LINES + within / PAGES_AT_ONCE) * CACHE_LINE;
}

INLINE void prefetch(const uint8_t *reading, int bytes) {
    if (interleaves_pages)
        for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const void *)interleaved((uintptr_t)reading + INTERLEAVED_AHEAD + at));
    else
        for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(reading + PREFETCH_AHEAD + at);
}
