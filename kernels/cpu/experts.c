// One layer's routed experts. Each is read once for all its tokens. Resident ones go first, while
// the others are read from the file; those follow as they land. An entry is one (token, rank).
#include <errno.h>

#include "inputs.h"
#include "lookahead.h"
#include "vectors.h"
#include "wait.h"

typedef struct {
    const uint8_t *parts[PARTS];
    int32_t *entries;
    int id, count;
} Task;

typedef struct {
    const Experts *step;
    const Task *tasks;
    Inputs x, hidden;  // by token, and by entry
    int band_rows, bands;  // of each task's matrix, in the loop that is running
} Work;

// A band of rows of one task's matrix.
typedef struct {
    const Task *task;
    int row, rows;
} Band;

static Band band_of(const Work *work, int part, int job) {
    int row = job % work->bands * work->band_rows;
    return (Band){&work->tasks[job / work->bands], row, min(work->band_rows, work->step->parts[part].rows - row)};
}

static Matrix matrix_of(const Work *work, const Task *task, int part) {
    Matrix m = work->step->parts[part];
    m.data = task->parts[part];
    return m;
}

// In the form that `down` reads.
static void keep_hidden(const Work *work, int entry, Band band, const float *values) {
    Input hidden = input_of(&work->hidden, entry);
    if (is_block_format(work->step->parts[DOWN].format))
        quantize(values, (InputGroup *)hidden.groups, band.row, band.row + band.rows, work->hidden.cols);
    else
        memcpy((float *)hidden.values + band.row, values, band.rows * sizeof *values);
}

// A prompt's entries lie far apart.
static void prefetch_hidden(const Work *work, int entry, Band band) {
    const char *group = (const char *)(input_of(&work->hidden, entry).groups + band.row / GROUP);
    for (size_t line = 0; line < sizeof(InputGroup); line += CACHE_LINE) __builtin_prefetch(group + line, 1);
}

static void gate_and_up(const void *args, int job, int end) {
    const Work *work = args;
    Band band = band_of(work, GATE, job);
    Matrix gate = matrix_of(work, band.task, GATE), up = matrix_of(work, band.task, UP);
    for (int first = 0, batch = batch_tokens(&gate); first < band.task->count; first += batch) {
        const int32_t *entries = band.task->entries + first;
        int count = min(batch, band.task->count - first);
        Input x[MAX_BATCH];
        float results[2][MAX_BATCH][MAX_BAND], *gates[MAX_BATCH], *ups[MAX_BATCH];
        for (int t = 0; t < count; t++) {
            x[t] = input_of(&work->x, entries[t] / work->step->used);
            gates[t] = results[0][t], ups[t] = results[1][t];
        }
        multiply(&gate, band.row, band.rows, x, gates, count);
        multiply(&up, band.row, band.rows, x, ups, count);
        for (int t = 0; t < count; t++) {
            for (int i = 0; i < band.rows; i += 8) store8(ups[t] + i, silu8(load8(gates[t] + i)) * load8(ups[t] + i));
            prefetch_hidden(work, entries[min(t + 2, count - 1)], band);
            keep_hidden(work, entries[t], band, ups[t]);
        }
    }
}

static void down(const void *args, int job, int end) {
    const Work *work = args;
    Band band = band_of(work, DOWN, job);
    Matrix m = matrix_of(work, band.task, DOWN);
    for (int first = 0, batch = batch_tokens(&m); first < band.task->count; first += batch) {
        const int32_t *entries = band.task->entries + first;
        int count = min(batch, band.task->count - first);
        Input x[MAX_BATCH];
        float *y[MAX_BATCH];
        for (int t = 0; t < count; t++) {
            x[t] = input_of(&work->hidden, entries[t]);
            y[t] = work->step->y + entries[t] * m.rows + band.row;
        }
        multiply(&m, band.row, band.rows, x, y, count);
    }
}

static void for_each_band(Host *host, Work *work, Job *job, int part, int tasks) {
    int rows = work->step->parts[part].rows;
    work->band_rows = band_rows(host, tasks * rows, work->step->tokens);
    work->bands = ceil_div(rows, work->band_rows);
    pool_for(host->pool, job, work, tasks * work->bands, 1);
}

static void compute(Host *host, Work *work, const Task *tasks, int count) {
    if (!count) return;
    int64_t start = now_ns();
    work->tasks = tasks;
    for_each_band(host, work, gate_and_up, GATE, count);
    for_each_band(host, work, down, DOWN, count);
    host->timers->cpu_expert += now_ns() - start;
}

// Where a resident expert's matrices are. False for one on the file tier.
static bool locate(const Host *host, const Experts *s, Task *task) {
    if (s->parts[GATE].data) {
        for (int part = 0; part < PARTS; part++) task->parts[part] = stacked_part(s, part, task->id);
        return true;
    }
    int64_t expert = s->layer * s->experts + task->id;
    const uint8_t *slot = host_slot(host, expert);
    Guest *guest = s->foresight && host->ram[expert] ? find_guest(s->foresight, s->layer, task->id) : NULL;
    if (guest) {
        slot = guest->slot;
        guest->last_window = s->foresight->window;
        s->foresight->hits += task->count;
    }
    for (int part = 0; slot && part < PARTS; part++) task->parts[part] = slot + file_extents(host->file, expert)[part].place;
    return slot;
}

// One task per routed expert, in file order, less those that tail skip drops. Returns their number.
static int list_tasks(const Host *host, const Experts *s, int32_t *sorted, Task *tasks) {
    int counts[MAX_EXPERTS], entries = s->tokens * s->used, count = 0, width = s->parts[DOWN].rows;
    bool needed[MAX_EXPERTS];
    Task *task_of[MAX_EXPERTS];
    memset(counts, 0, s->experts * sizeof *counts);
    memset(needed, 0, s->experts * sizeof *needed);
    for (int entry = 0; entry < entries; entry++) {
        int id = s->ids[entry];
        if (id < 0) continue;
        counts[id]++;
        needed[id] |= !s->skip_rank || entry % s->used < s->skip_rank || host->vram[s->layer * s->experts + id];
    }
    for (int id = 0; id < s->experts; id++)
        if (needed[id]) {
            *(task_of[id] = &tasks[count++]) = (Task){.id = id, .entries = sorted};
            sorted += counts[id];
        }
    for (int entry = 0; entry < entries; entry++) {
        int id = s->ids[entry];
        if (id >= 0 && needed[id]) task_of[id]->entries[task_of[id]->count++] = entry;
        else if (id >= 0) memset(s->y + (int64_t)entry * width, 0, width * sizeof(float));
    }
    return count;
}

// The file tier's tasks, those that lookahead has begun to read first. A spare is free again once computed.
typedef struct {
    Task tasks[MAX_EXPERTS];
    Spare *spares[MAX_EXPERTS];
    int64_t first_expert;
    int count, started, done;
} Reads;

static void claim_predicted(Host *host, const Experts *s, Reads *reads) {
    int64_t experts[MAX_EXPERTS];
    for (int i = 0; i < reads->count; i++) experts[i] = reads->first_expert + reads->tasks[i].id;
    file_enter_layer(host->file, s->layer, experts, reads->spares, reads->count);
    for (int i = 0; i < reads->count; i++)
        if (reads->spares[i]) {
            Task task = reads->tasks[i];
            reads->tasks[i] = reads->tasks[reads->started];
            reads->tasks[reads->started] = task;
            reads->spares[reads->started++] = reads->spares[i];
        }
}

static void start_reads(Host *host, Reads *reads) {
    for (int i; (i = reads->started) < reads->count; reads->started++)
        if (!(reads->spares[i] = file_fetch(host->file, reads->first_expert + reads->tasks[i].id, i == reads->done))) return;
}

static int compute_as_reads_land(Host *host, Work *work, Reads *reads) {
    while (reads->done < reads->count) {
        int64_t start = now_ns();
        int error = file_wait(host->file, reads->spares[reads->done]);
        host->timers->file_wait += now_ns() - start;
        if (error) return error;
        int landed = reads->done + 1;
        while (landed < reads->started && file_has_landed(host->file, reads->spares[landed])) landed++;
        for (int i = reads->done; i < landed; i++)
            for (int part = 0; part < PARTS; part++) reads->tasks[i].parts[part] = file_part(host->file, reads->spares[i], part);
        compute(host, work, reads->tasks + reads->done, landed - reads->done);
        while (reads->done < landed) file_release(host->file, reads->spares[reads->done++]);
        start_reads(host, reads);
    }
    return 0;
}

int step_experts(Host *host, const Experts *step) {
    int64_t start = now_ns(), entries = step->tokens * step->used, inner = step->parts[GATE].rows;
    int32_t *sorted = host_scratch(host, ENTRIES, entries * sizeof(int32_t));
    float *hidden = host_scratch(host, HIDDEN, entries * inner * sizeof(float));
    Work work = {
        .step = step,
        .x = reserve_inputs(host, INPUT_GROUPS, step->x, step->tokens, step->parts[GATE].cols),
        .hidden = reserve_inputs(host, HIDDEN_GROUPS, hidden, entries, inner),
    };
    if (!sorted || !hidden || !work.x.groups || !work.hidden.groups) return ENOMEM;

    if (step->foresight && step->layer == 0) foresight_start_window(step->foresight);
    Task tasks[MAX_EXPERTS];
    Reads reads;
    reads.first_expert = step->layer * step->experts, reads.count = reads.started = reads.done = 0;
    int resident = 0, count = list_tasks(host, step, sorted, tasks);
    for (int i = 0; i < count; i++)
        if (locate(host, step, &tasks[i])) tasks[resident++] = tasks[i];
        else reads.tasks[reads.count++] = tasks[i];
    if (!step->parts[GATE].data) claim_predicted(host, step, &reads);
    start_reads(host, &reads);
    int error = look_ahead(host, step);

    if (count && (is_block_format(step->parts[GATE].format) || is_block_format(step->parts[UP].format)))
        quantize_inputs(host, &work.x, step->tokens);
    compute(host, &work, tasks, resident);
    if (!error) error = compute_as_reads_land(host, &work, &reads);
    host->timers->host_pool += now_ns() - start;
    return error;
}
