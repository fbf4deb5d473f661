// Tiny batches, empty ones, and pauses long enough for workers to fall asleep and wake late.
// Prints how many items did not run exactly once in their own batch.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "pool.h"

enum { ITEMS = 40, BATCHES = 30000 };

static void count_runs(const void *args, int begin, int end) {
    for (int i = begin; i < end; i++) ((int *)args)[i]++;
}

int main(int argc, char **argv) {
    Pool *pool = pool_open(atoi(argv[1]));
    int wrong = 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        int *runs = calloc(ITEMS, sizeof *runs), count = rand() % ITEMS;
        pool_for(pool, count_runs, runs, count, 1 + rand() % 3);
        for (int i = 0; i < ITEMS; i++) wrong += runs[i] != (i < count);
        free(runs);
        if (batch % 200 == 0) usleep(1500 + rand() % 1500);
    }
    pool_close(pool);
    printf("%d\n", wrong);
}
