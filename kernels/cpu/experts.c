// One layer's routed experts. Each is read once for all its tokens. Resident ones go first, while
// the others are read from the file; those follow as they land. An entry is one (token, rank).
#include <errno.h>

#include "inputs.h"
#include "vectors.h"
#include "wait.h"

typedef struct {
    int64_t expert;  // layer * experts + id
    const uint8_t *slot;
    int32_t *entries;
    int count;
} Task;

typedef struct {
    const Experts *step;
    const FileTier *file;
    const Task *tasks;
    Inputs x, hidden;  // by token, and by entry
} Work;

// A band of rows of one task's matrix.
typedef struct {
    const Task *task;
    int row, rows;
} Band;

static int bands_of(const Experts *step, int part) { return ceil_div(step->parts[part].rows, ROWS_PER_JOB); }

static Band band_of(const Work *work, int part, int job) {
    int bands = bands_of(work->step, part), row = job % bands * ROWS_PER_JOB;
    return (Band){&work->tasks[job / bands], row, min(ROWS_PER_JOB, work->step->parts[part].rows - row)};
}

static Matrix matrix_of(const Work *work, const Task *task, int part) {
    Matrix m = work->step->parts[part];
    m.data = task->slot + file_extents(work->file, task->expert)[part].place;
    return m;
}

static void gate_and_up(const void *args, int job, int end) {
    const Work *work = args;
    Band band = band_of(work, GATE, job);
    Matrix gate = matrix_of(work, band.task, GATE), up = matrix_of(work, band.task, UP);
    for (int first = 0, tile = tile_tokens(&gate); first < band.task->count; first += tile) {
        const int32_t *entries = band.task->entries + first;
        int count = min(tile, band.task->count - first);
        Input x[MAX_TILE];
        float gate_rows[MAX_TILE][ROWS_PER_JOB], *gates[MAX_TILE], *hidden[MAX_TILE];
        for (int t = 0; t < count; t++) {
            x[t] = input_of(&work->x, entries[t] / work->step->used);
            gates[t] = gate_rows[t];
            hidden[t] = (float *)input_of(&work->hidden, entries[t]).values + band.row;
        }
        multiply(&gate, band.row, band.rows, x, gates, count);
        multiply(&up, band.row, band.rows, x, hidden, count);
        for (int t = 0; t < count; t++) {
            for (int i = 0; i < band.rows; i += 8) store8(hidden[t] + i, silu8(load8(gates[t] + i)) * load8(hidden[t] + i));
            if (is_block_format(work->step->parts[DOWN].format))
                quantize_token(&work->hidden, entries[t], band.row, band.row + band.rows);
        }
    }
}

static void down(const void *args, int job, int end) {
    const Work *work = args;
    Band band = band_of(work, DOWN, job);
    Matrix m = matrix_of(work, band.task, DOWN);
    for (int first = 0, tile = tile_tokens(&m); first < band.task->count; first += tile) {
        const int32_t *entries = band.task->entries + first;
        int count = min(tile, band.task->count - first);
        Input x[MAX_TILE];
        float *y[MAX_TILE];
        for (int t = 0; t < count; t++) {
            x[t] = input_of(&work->hidden, entries[t]);
            y[t] = work->step->y + entries[t] * m.rows + band.row;
        }
        multiply(&m, band.row, band.rows, x, y, count);
    }
}

static void compute(Host *host, Work *work, const Task *tasks, int count) {
    int64_t start = now_ns();
    work->tasks = tasks;
    pool_for(host->pool, gate_and_up, work, count * bands_of(work->step, GATE), 1);
    pool_for(host->pool, down, work, count * bands_of(work->step, DOWN), 1);
    host->timers->cpu_expert += now_ns() - start;
}

// Sorts the entries by expert: resident experts first, then the others in file order.
// Returns the number of tasks.
static int list_tasks(const Host *host, const Experts *s, int32_t *sorted, Task *tasks, int *resident) {
    int counts[MAX_EXPERTS], entries = s->tokens * s->used, count = 0;
    Task *task_of[MAX_EXPERTS];
    memset(counts, 0, s->experts * sizeof *counts);
    for (int entry = 0; entry < entries; entry++)
        if (s->ids[entry] >= 0) counts[s->ids[entry]]++;

    for (int on_file = 0; on_file < 2; on_file++) {
        *resident = count;
        for (int id = 0; id < s->experts; id++) {
            int64_t expert = s->layer * s->experts + id;
            if (!counts[id] || (host->slots[expert] == NULL) != on_file) continue;
            task_of[id] = &tasks[count];
            tasks[count++] = (Task){expert, host->slots[expert], sorted, 0};
            sorted += counts[id];
        }
    }
    for (int entry = 0; entry < entries; entry++)
        if (s->ids[entry] >= 0) {
            Task *task = task_of[s->ids[entry]];
            task->entries[task->count++] = entry;
        }
    return count;
}

// The file tier's tasks. A spare slot is read into again only after its expert has been computed.
typedef struct {
    Task *tasks;
    int count, depth, started, done;
    int64_t first_ticket;
} Reads;

static void start_reads(Host *host, Reads *reads) {
    for (; reads->started < min(reads->count, reads->done + reads->depth); reads->started++) {
        Task *task = &reads->tasks[reads->started];
        uint8_t *slot = file_take_spare(host->file, task->expert);
        task->slot = slot;
        reads->first_ticket = file_start_read(host->file, task->expert, slot) - reads->started;
    }
}

static int compute_as_reads_land(Host *host, Work *work, Reads *reads) {
    while (reads->done < reads->count) {
        int64_t start = now_ns();
        int error = file_wait(host->file, reads->first_ticket + reads->done);
        host->timers->file_wait += now_ns() - start;
        if (error) return error;
        int landed = reads->done + 1;
        while (landed < reads->started && file_has_landed(host->file, reads->first_ticket + landed)) landed++;
        compute(host, work, reads->tasks + reads->done, landed - reads->done);
        reads->done = landed;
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
        .file = host->file,
        .x = reserve_inputs(host, INPUT_GROUPS, step->x, step->tokens, step->parts[GATE].cols),
        .hidden = reserve_inputs(host, HIDDEN_GROUPS, hidden, entries, inner),
    };
    if (!sorted || !hidden || !work.x.groups || !work.hidden.groups) return ENOMEM;

    Task tasks[MAX_EXPERTS];
    int resident, count = list_tasks(host, step, sorted, tasks, &resident);
    Reads reads = {.tasks = tasks + resident, .count = count - resident, .depth = file_spare_count(host->file, step->layer)};
    start_reads(host, &reads);
    if (is_block_format(step->parts[GATE].format) || is_block_format(step->parts[UP].format))
        quantize_inputs(host, &work.x, step->tokens);
    compute(host, &work, tasks, resident);
    int error = compute_as_reads_land(host, &work, &reads);
    host->timers->host_pool += now_ns() - start;
    return error;
}
