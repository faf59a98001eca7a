/* Copies, events, callbacks, collectives and graphs. */
#include "base/clock.h"
#include "tests/gpu/rig.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>

enum { PATIENCE_MS = 60000 };

static uint8_t *random_bytes(rig *on, size_t size)
{
    uint8_t *bytes = rig_pinned(on, size + sizeof(uint64_t));
    for (size_t i = 0; i < size; i += sizeof(uint64_t))
        memcpy(bytes + i, &(uint64_t){test_random(&on->seed)}, sizeof(uint64_t));
    return bytes;
}

/* Pieces of every alignment go to one device, on to the last, and back; the gaps between them stay as they were. */
static void check_batched_copies(rig *on, size_t count, size_t largest)
{
    rig_reset(on, count);
    uint32_t last = hx_gpu_devices(on->gpu) - 1;
    size_t slot = hx_round_up(largest, 16) + 32, total = count * slot;
    uint8_t *source = random_bytes(on, total), *expected = memset(rig_pinned(on, total), 0xff, total);
    uint8_t *first = rig_put(on, 0, NULL, total), *second = rig_put(on, last, NULL, total);
    hx_copy *in = rig_pinned(on, count * sizeof *in), *across = rig_pinned(on, count * sizeof *across);
    for (size_t i = 0; i < count; i++) {
        bool aligned = i % 2;
        size_t from = i * slot + (aligned ? 0 : i / 2 % 16), to = (count - 1 - i) * slot + (aligned ? 16 : i % 7);
        size_t bytes = i < 2 ? largest : test_random(&on->seed) % (largest + 1);
        in[i] = (hx_copy){first + to, source + from, bytes};
        across[i] = (hx_copy){second + from, first + to, bytes};
        memcpy(expected + from, source + from, bytes);
    }
    MUST(hx_stream_copy(on->compute[0], in, count));
    memset(in, 0, count * sizeof *in); /* the list is the caller's again */
    rig_finish(on, 0);
    MUST(hx_stream_copy(on->compute[last], across, count));
    rig_check(!memcmp(rig_get(on, last, second, total), expected, total), "a batch of %zu copies", count);
}

/* Far more batches than any queue or ring holds, each reading what the one before wrote. */
static void check_stream_order(rig *on)
{
    enum { BATCHES = 3000, BYTES = 64 };
    rig_reset(on, 1);
    uint8_t *source = random_bytes(on, BYTES), *chain = rig_put(on, 0, NULL, (size_t)BATCHES * BYTES);
    for (size_t i = 0; i < BATCHES; i++) {
        const uint8_t *from = i ? chain + (i - 1) * BYTES : source;
        hx_copy halves[] = {{chain + i * BYTES, from, BYTES / 2},
                            {chain + i * BYTES + BYTES / 2, from + BYTES / 2, BYTES / 2}};
        MUST(hx_stream_copy(on->compute[0], halves, HX_COUNT(halves)));
    }
    rig_check(!memcmp(rig_get(on, 0, chain + (size_t)(BATCHES - 1) * BYTES, BYTES), source, BYTES),
              "order in a stream");
}

typedef struct witness {
    const uint8_t *copy, *source;
    size_t bytes;
    atomic_int verdict; /* 1 if the copy was there, -1 if not */
} witness;

static void look(void *context, hx_status status)
{
    witness *seen = context;
    seen->verdict = status == HX_OK && !memcmp(seen->copy, seen->source, seen->bytes) ? 1 : -1;
}

/* The load is behind other large copies, so compute that did not wait would run first. */
static void check_events_and_callbacks(rig *on)
{
    enum { LARGE = 4 << 20, SMALL = 4096 };
    rig_reset(on, 2);
    uint8_t *source = random_bytes(on, LARGE), *large = rig_put(on, 0, NULL, LARGE),
            *small = rig_put(on, 0, NULL, SMALL);
    hx_event *loaded;
    MUST(hx_event_open(on->gpu, 0, &loaded));
    for (int i = 0; i < 16; i++)
        MUST(hx_stream_copy(on->transfer[0], &(hx_copy){large, source, LARGE}, 1));
    MUST(hx_stream_copy(on->transfer[0], &(hx_copy){small, source, SMALL}, 1));
    MUST(hx_stream_record(on->transfer[0], loaded));
    MUST(hx_stream_wait(on->compute[0], loaded));
    hx_event_close(loaded);
    rig_check(!memcmp(rig_get(on, 0, small, SMALL), source, SMALL), "a stream waits for another's event");

    /* Nothing but the callback tells the host that this work is done. */
    uint8_t *back = memset(rig_pinned(on, LARGE), 0, LARGE);
    witness seen = {back, source, LARGE, 0};
    MUST(hx_stream_copy(on->transfer[0], &(hx_copy){back, large, LARGE}, 1));
    MUST(hx_stream_notify(on->transfer[0], look, &seen));
    for (int64_t deadline_ns = hx_deadline_in_ms(PATIENCE_MS); !seen.verdict && hx_now_ns() < deadline_ns;)
        sched_yield();
    rig_check(seen.verdict == 1, "a callback follows the work before it");
}

static float value_of(uint32_t device, size_t index)
{
    return (float)((size_t)(device + 1) * 4096 + index % 4093); /* whole numbers, so any order of summing is exact */
}

/* The values are only queued, so a collective that did not wait for its stream would read NaN. */
static hx_member make_member(rig *on, uint32_t device, size_t floats, size_t received_floats)
{
    float *values = rig_pinned(on, floats * sizeof(float));
    for (size_t i = 0; i < floats; i++)
        values[i] = value_of(device, i);
    hx_member member = {on->compute[device], rig_put(on, device, NULL, floats * sizeof(float)), NULL, 0};
    member.received = rig_put(on, device, NULL, received_floats * sizeof(float));
    MUST(hx_stream_copy(member.stream, &(hx_copy){member.buffer, values, floats * sizeof(float)}, 1));
    return member;
}

/* Sums twice, directly or as two launches of one graph. */
static void check_all_reduce(rig *on, size_t floats, bool as_graph)
{
    rig_reset(on, 3);
    uint32_t count = hx_gpu_devices(on->gpu);
    hx_member members[RIG_DEVICES];
    hx_graph *graph = NULL;
    for (uint32_t device = 0; device < count; device++)
        members[device] = make_member(on, device, floats, 0);
    if (as_graph) {
        MUST(hx_graph_begin(on->compute, count, &graph));
        MUST(hx_gpu_all_reduce(members, count, floats));
        MUST(hx_graph_end(graph));
    }
    for (int i = 0; i < 2; i++)
        MUST(graph ? hx_graph_launch(graph) : hx_gpu_all_reduce(members, count, floats));
    size_t wrong = 0;
    for (uint32_t device = count; device-- > 0;) {
        const float *sums = rig_get(on, device, members[device].buffer, floats * sizeof(float));
        for (size_t i = 0; i < floats; i++) {
            float sum = 0;
            for (uint32_t other = 0; other < count; other++)
                sum += value_of(other, i);
            wrong += sums[i] != sum * (float)count;
        }
    }
    hx_graph_close(graph);
    rig_check(!wrong, "all-reduce of %zu floats%s: %zu wrong", floats, as_graph ? " in a graph" : "", wrong);
}

/* Among every `stride`th device from `first`, with uneven shares. Each buffer is overwritten straight afterwards,
 * which must not reach a peer that is still reading it. */
static void check_all_to_all(rig *on, uint32_t first, uint32_t stride)
{
    static const size_t shares[RIG_DEVICES] = {1000, 66, 0, 7};
    rig_reset(on, 4);
    uint32_t count = hx_div_up(hx_gpu_devices(on->gpu) - first, stride);
    hx_member members[RIG_DEVICES];
    size_t total = 0, wrong = 0;
    for (uint32_t i = 0; i < count; i++)
        total += shares[i];
    const void *zeros = memset(rig_pinned(on, total * sizeof(float)), 0, total * sizeof(float));
    for (uint32_t i = 0; i < count; i++) {
        members[i] = make_member(on, first + i * stride, total, count * shares[i]);
        members[i].share = shares[i];
    }
    MUST(hx_gpu_all_to_all(members, count, false));
    for (uint32_t i = 0; i < count; i++)
        MUST(hx_stream_copy(members[i].stream, &(hx_copy){members[i].buffer, zeros, total * sizeof(float)}, 1));
    for (size_t i = 0, offset = 0; i < count; offset += shares[i++]) {
        const float *got = rig_get(on, first + i * stride, members[i].received, count * shares[i] * sizeof(float));
        for (size_t j = 0; j < count * shares[i]; j++)
            wrong += got[j] != value_of(first + j / shares[i] * stride, offset + j % shares[i]);
    }
    rig_check(!wrong, "all-to-all among %u devices: %zu wrong", count, wrong);
}

/* A series of all-to-alls, of which only the last is waited for, and the first is by far the largest. */
static void check_overlap(rig *on, bool as_graph)
{
    static const size_t shares[] = {50000, 3, 700, 1};
    rig_reset(on, 6);
    uint32_t count = hx_gpu_devices(on->gpu);
    hx_member series[HX_COUNT(shares)][RIG_DEVICES];
    hx_graph *graph = NULL;
    for (size_t i = 0; i < HX_COUNT(shares); i++) {
        for (uint32_t device = 0; device < count; device++) {
            series[i][device] = make_member(on, device, count * shares[i], count * shares[i]);
            series[i][device].share = shares[i];
        }
    }
    if (as_graph)
        MUST(hx_graph_begin(on->compute, count, &graph));
    for (size_t i = 0; i < HX_COUNT(shares); i++)
        MUST(hx_gpu_all_to_all(series[i], count, i + 1 < HX_COUNT(shares)));
    if (as_graph) {
        MUST(hx_graph_end(graph));
        MUST(hx_graph_launch(graph));
    }
    size_t wrong = 0;
    for (uint32_t device = count; device-- > 0;) {
        for (size_t i = 0; i < HX_COUNT(shares); i++) {
            const float *got = rig_get(on, device, series[i][device].received, count * shares[i] * sizeof(float));
            for (size_t j = 0; j < count * shares[i]; j++)
                wrong += got[j] != value_of(j / shares[i], device * shares[i] + j % shares[i]);
        }
    }
    hx_graph_close(graph);
    rig_check(!wrong, "overlapping all-to-alls%s: %zu wrong", as_graph ? " in a graph" : "", wrong);
}

/* The norm kernel adds one to its residual each time that it runs. */
static void check_graph_replay(rig *on)
{
    rig_reset(on, 5);
    float *counter = rig_put(on, 0, &(float){0}, sizeof(float)), *one = rig_put(on, 0, &(float){1}, sizeof(float));
    hx_norm add = {counter, one, one, rig_put(on, 0, NULL, sizeof(float)), 1, 1};
    hx_graph *graph;
    MUST(hx_graph_begin(on->compute, 1, &graph));
    for (int i = 0; i < 2; i++)
        rig_launch(on, (hx_kernel){HX_NORM, 1, .norm = add});
    MUST(hx_graph_end(graph));
    rig_check(*(float *)rig_get(on, 0, counter, sizeof(float)) == 0, "recording runs nothing");
    for (int i = 0; i < 3; i++)
        MUST(hx_graph_launch(graph));
    rig_check(*(float *)rig_get(on, 0, counter, sizeof(float)) == 6, "each launch runs the whole graph");
    hx_graph_close(graph);
}

void check_streams(rig *on)
{
    check_batched_copies(on, 1, 1);
    check_batched_copies(on, 3, 1500001);
    check_batched_copies(on, 700, 5000);
    check_batched_copies(on, 8000, 100);
    check_stream_order(on);
    check_events_and_callbacks(on);
    check_graph_replay(on);
    check_all_reduce(on, 1, false);
    check_all_reduce(on, 20011, false);
    check_all_reduce(on, 577, true);
    check_all_to_all(on, 0, 1);
    check_overlap(on, false);
    check_overlap(on, true);
    for (uint32_t first = 0; first < 2 && hx_gpu_devices(on->gpu) == RIG_DEVICES; first++)
        check_all_to_all(on, first, 2);
}
