// Dense matrices. A job is a band of rows, which stays in cache while batches of tokens pass over it.
#include <errno.h>

#include "inputs.h"

typedef struct {
    const Matmul *step;
    Inputs x;
    int band_rows;
} Work;

static int bands_of(const Work *work, int which) { return ceil_div(work->step->weights[which].rows, work->band_rows); }

static void multiply_band(const void *args, int band, int end) {
    const Work *work = args;
    const Matmul *s = work->step;
    int which = 0;
    while (band >= bands_of(work, which)) band -= bands_of(work, which++);
    const Matrix *m = &s->weights[which];

    int rows = work->band_rows, row = band * rows, batch = batch_tokens(m);
    for (int first = 0; first < s->tokens; first += batch) {
        Input x[MAX_BATCH];
        float *y[MAX_BATCH];
        int count = min(batch, s->tokens - first);
        for (int t = 0; t < count; t++) {
            x[t] = input_of(&work->x, first + t);
            y[t] = s->y[which] + (first + t) * m->rows + row;
        }
        multiply(m, row, min(rows, m->rows - row), x, y, count);
    }
}

int step_matmul(Host *host, const Matmul *step) {
    Work work = {step, reserve_inputs(host, INPUT_GROUPS, step->x, step->tokens, step->weights[0].cols)};
    if (!work.x.groups) return ENOMEM;
    if (is_block_format(step->weights[0].format)) quantize_inputs(host, &work.x, step->tokens);
    int rows = 0, bands = 0;
    for (int i = 0; i < MATMUL_FANOUT; i++) rows += step->weights[i].rows;
    work.band_rows = band_rows(host, rows, step->tokens);
    for (int i = 0; i < MATMUL_FANOUT; i++) bands += bands_of(&work, i);
    pool_for(host->pool, multiply_band, &work, bands, 1);
    return 0;
}
