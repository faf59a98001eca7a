/* Every kind of stream work at once, as the engine mixes them, checked against the CPU: `cuda_workload short|long`.
 * Unlike the conformance suite it goes on after a failure, to check what the interface promises then. It prints "ok",
 * or "error: " and the cause with status 1, or "wrong: " and the broken promise with status 2. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "gpu/gpu.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RANKS = 4, SKIPPED = 77 };

/* The long one laps the ring of copy lists, splits a batch, and overflows a staged sum. */
static size_t floats = 64, load_batches = 2, result_pieces = 4;

typedef struct rank {
    hx_stream *compute, *transfer;
    hx_event *loaded, *computed;
    float *values, *received, *scratch, *fetched; /* one allocation */
    float *input, *result;                        /* pinned */
    float *seen;                                  /* the result when the callback came */
    bool notified;
    atomic_int callbacks;
    hx_error outcome;
} rank;

typedef struct run {
    hx_gpu *gpu;
    rank ranks[RANKS];
    hx_graph *graph;
} run;

static void require(bool holds, const char *promise)
{
    if (holds)
        return;
    printf("wrong: %s\n", promise);
    fflush(stdout);
    _exit(2);
}

static size_t bytes(void)
{
    return floats * sizeof(float);
}

static hx_status open_rank(hx_gpu *gpu, uint32_t index, rank *own)
{
    own->seen = malloc(bytes());
    HX_TRY(own->seen ? HX_OK : HX_OUT_OF_MEMORY());
    HX_TRY(hx_gpu_host_alloc(gpu, HX_ANY_NODE, 2 * bytes(), (void **)&own->input));
    HX_TRY(hx_gpu_alloc(gpu, index, 4 * bytes(), (void **)&own->values));
    require((uintptr_t)own->values % (size_t)sysconf(_SC_PAGESIZE) == 0, "device memory is page-aligned");
    own->result = own->input + floats;
    own->received = own->values + floats;
    own->scratch = own->received + floats;
    own->fetched = own->scratch + floats;
    for (size_t i = 0; i < floats; i++)
        own->input[i] = (float)(i % 997 * (index + 1)); /* whole numbers, so any order of summing is exact */
    HX_TRY(hx_stream_open(gpu, index, HX_COMPUTE_STREAM, &own->compute));
    HX_TRY(hx_stream_open(gpu, index, HX_TRANSFER_STREAM, &own->transfer));
    HX_TRY(hx_event_open(gpu, index, &own->loaded));
    return hx_event_open(gpu, index, &own->computed);
}

static hx_status copy_in_pieces(hx_stream *stream, float *to, const float *from, size_t batches, size_t pieces)
{
    hx_copy *list = malloc(pieces * sizeof *list);
    hx_status status = list ? HX_OK : HX_OUT_OF_MEMORY();
    for (size_t batch = 0; batch < batches && status == HX_OK; batch++) {
        for (size_t i = 0; i < pieces; i++) {
            hx_range part = hx_split(floats, batches * pieces, batch * pieces + i);
            list[i] = (hx_copy){to + part.first, from + part.first, part.count * sizeof(float)};
        }
        status = hx_stream_copy(stream, list, pieces);
    }
    free(list);
    return status;
}

static hx_status load(rank *own)
{
    HX_TRY(copy_in_pieces(own->transfer, own->values, own->input, load_batches, 2));
    HX_TRY(hx_stream_record(own->transfer, own->loaded));
    return hx_stream_wait(own->compute, own->loaded);
}

/* Swaps the values in two halves, of which the first overlaps, adds what came to them, and sums them over the ranks. */
static hx_status mix(const run *now)
{
    hx_member members[RANKS];
    for (size_t half = 2; half-- > 0;) {
        size_t first = half * floats / 2;
        for (const rank *own = now->ranks; own < now->ranks + RANKS; own++)
            members[own - now->ranks] =
                (hx_member){own->compute, own->values + first, own->received + first, floats / 2 / RANKS};
        HX_TRY(hx_gpu_all_to_all(members, RANKS, half > 0));
    }
    for (const rank *own = now->ranks; own < now->ranks + RANKS; own++) {
        hx_norm add = {own->values, own->received, own->received, own->scratch, (uint32_t)floats, 1};
        HX_TRY(hx_stream_launch(own->compute, &(hx_kernel){HX_NORM, 1, .norm = add}));
    }
    return hx_gpu_all_reduce(members, RANKS, floats);
}

static hx_status record_graph(run *now)
{
    hx_stream *streams[RANKS];
    for (size_t i = 0; i < RANKS; i++)
        streams[i] = now->ranks[i].compute;
    HX_TRY(hx_graph_begin(streams, RANKS, &now->graph));
    hx_status recorded = mix(now), ended = hx_graph_end(now->graph);
    return recorded != HX_OK ? recorded : ended;
}

static void note_result(void *context, hx_status status)
{
    rank *own = context;
    hx_error_save(&own->outcome, status);
    memcpy(own->seen, own->result, bytes());
    own->callbacks++;
}

/* Each rank fetches its neighbour's values, and passes them on to the host. */
static hx_status send_result(rank *own, const rank *neighbour)
{
    HX_TRY(hx_stream_wait(own->transfer, neighbour->computed));
    HX_TRY(copy_in_pieces(own->transfer, own->fetched, neighbour->values, 1, 2));
    return copy_in_pieces(own->transfer, own->result, own->fetched, 1, result_pieces);
}

static hx_status work(run *now)
{
    for (uint32_t i = 0; i < RANKS; i++)
        HX_TRY(open_rank(now->gpu, i, &now->ranks[i]));
    HX_TRY(record_graph(now));
    for (size_t i = 0; i < RANKS; i++)
        HX_TRY(load(&now->ranks[i]));
    HX_TRY(hx_graph_launch(now->graph));
    HX_TRY(mix(now));
    HX_TRY(hx_graph_launch(now->graph));
    for (size_t i = 0; i < RANKS; i++)
        HX_TRY(hx_stream_record(now->ranks[i].compute, now->ranks[i].computed));
    hx_status sent = HX_OK;
    for (size_t i = 0; i < RANKS; i++) {
        rank *own = &now->ranks[i];
        hx_status status = send_result(own, &now->ranks[(i + 1) % RANKS]);
        sent = sent == HX_OK ? status : sent;
        own->notified = hx_stream_notify(own->transfer, note_result, own) == HX_OK;
    }
    for (size_t i = 0; i < RANKS && sent == HX_OK; i++)
        sent = hx_event_wait(now->ranks[i].computed, INT64_MAX);
    return sent;
}

static void close_run(run *now, hx_error *failure)
{
    hx_graph_close(now->graph);
    for (uint32_t i = 0; i < RANKS; i++) {
        rank *own = &now->ranks[i];
        hx_stream_close(own->transfer);
        hx_stream_close(own->compute);
        require(own->callbacks == own->notified, "each callback comes once");
        require(!own->notified || !memcmp(own->seen, own->result, bytes()), "nothing is written after the callback");
        if (failure->status == HX_OK)
            *failure = own->outcome;
    }
    for (uint32_t i = 0; i < RANKS; i++) {
        hx_event_close(now->ranks[i].loaded);
        hx_event_close(now->ranks[i].computed);
        hx_gpu_free(now->gpu, i, now->ranks[i].values, 4 * bytes());
        hx_gpu_host_free(now->gpu, now->ranks[i].input, 2 * bytes());
    }
    hx_gpu_close(now->gpu);
}

static hx_status run_on(const char *backend, run *now)
{
    hx_error failure;
    HX_TRY(hx_gpu_open(&(hx_gpu_options){.backend = backend, .devices = RANKS}, &now->gpu));
    hx_error_save(&failure, work(now));
    close_run(now, &failure);
    return hx_error_restore(&failure);
}

int main(int argc, char **argv)
{
    static run on_cpu, on_gpu;
    if (argc > 1 && !strcmp(argv[1], "long"))
        floats = 70000, load_batches = 300, result_pieces = 10000;
    require(run_on("cpu", &on_cpu) == HX_OK, "the CPU runs it");
    hx_status status = run_on("cuda", &on_gpu);
    for (size_t i = 0; i < RANKS; i++) {
        const rank *own = &on_gpu.ranks[i];
        if (status == HX_OK || (own->notified && own->outcome.status == HX_OK))
            require(!memcmp(own->seen, on_cpu.ranks[i].seen, bytes()), "a result that arrives is the CPU's");
    }
    if (status != HX_OK) {
        printf("error: %s\n", hx_last_error());
        return status == HX_UNSUPPORTED ? SKIPPED : 1;
    }
    puts("ok");
    return 0;
}
