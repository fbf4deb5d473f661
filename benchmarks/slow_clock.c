// Preloaded, it makes every reading of the clock cost EXTRA readings more.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    for (int i = 0; i < EXTRA; i++) real(clock, now);
    return real(clock, now);
}
