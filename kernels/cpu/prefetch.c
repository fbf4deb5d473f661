#include "prefetch.h"

bool interleaves_pages;

#ifdef __x86_64__
#include <cpuid.h>

__attribute__((constructor)) static void choose_prefetch(void) {
    unsigned leaves, vendor[3];
    __cpuid(0, leaves, vendor[0], vendor[2], vendor[1]);
    interleaves_pages = vendor[0] == signature_INTEL_ebx;
}
#endif
