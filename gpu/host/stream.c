#include "gpu/host/stream.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "gpu/device/spans.h"
#include "gpu/host/exchange.h"
#include "gpu/host/graph.h"
#include "gpu/host/threads/signal.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { QUEUE_DEPTH = 2048 };
static_assert((int)HX_MAX_DEVICES <= (int)HX_CONTROL_CHANNEL, "each device has a channel");

typedef struct host_event {
    hx_event base;
    atomic_uint recorded;
    hx_signal reached;
    atomic_uint holders; /* the owner, and queued work */
} host_event;

typedef struct queue_entry {
    hx_work work;
    unsigned event_target;
    hx_exchange *exchange; /* in place of the work */
    uint32_t rank;
    bool last; /* in place of the work: the stream is closing */
} queue_entry;

/* A ring with one writer and one reader. */
typedef struct host_stream {
    hx_stream base;
    hx_team *team; /* compute streams only */
    hx_graph *recording;
    hx_exchange_port port;
    pthread_t thread;
    hx_signal queued, done;
    queue_entry queue[QUEUE_DEPTH];
} host_stream;

static hx_status check_health(const hx_gpu *gpu)
{
    if (((const hx_host *)gpu)->failed)
        return HX_FAIL(HX_TIMEOUT, "the CPU ranks did not finish their work in time, and are out of use");
    return HX_OK;
}

void hx_host_end_span(hx_timeline_span *span)
{
    if (!span->name)
        return;
    span->end_ns = hx_now_ns();
    hx_timeline_add(span);
}

static void release_event(host_event *event)
{
    if (--event->holders == 0)
        free(event);
}

static void run_work(host_stream *stream, const queue_entry *item)
{
    const hx_host *host = (const hx_host *)stream->base.gpu;
    const hx_work *work = &item->work;
    hx_timeline_span span = hx_work_span(&stream->base, work);
    span.start_ns = span.name ? hx_now_ns() : 0;
    switch (work->kind) {
    case HX_WORK_COPY:
        for (size_t i = 0; i < work->copies.count && !host->failed; i++)
            memcpy(work->copies.list[i].to, work->copies.list[i].from, work->copies.list[i].bytes);
        free((void *)work->copies.list);
        break;
    case HX_WORK_LAUNCH:
        if (!host->failed && !host->cut_off)
            host->kernels->run[work->kernel.kind](&work->kernel, stream->team);
        break;
    case HX_WORK_NOTIFY:
        work->notify.done(work->notify.context, check_health(&host->base));
        break;
    case HX_WORK_RECORD:
        hx_signal_raise(&((host_event *)work->event)->reached);
        release_event((host_event *)work->event);
        break;
    case HX_WORK_WAIT:
        hx_signal_wait(&((host_event *)work->event)->reached, item->event_target, true, INT64_MAX);
        release_event((host_event *)work->event);
        break;
    }
    hx_host_end_span(&span);
}

static void *serve(void *argument)
{
    host_stream *stream = argument;
    for (unsigned next = 0;; next++) {
        hx_signal_wait(&stream->queued, next + 1, stream->team != NULL, INT64_MAX);
        const queue_entry *item = &stream->queue[next % QUEUE_DEPTH];
        if (item->last)
            return NULL;
        if (item->exchange)
            hx_exchange_run(item->exchange, item->rank, &stream->port);
        else
            run_work(stream, item);
        hx_signal_raise(&stream->done);
    }
}

/* Blocks while the queue is full, as a GPU's launch does. All that queued work waits for was queued before it, so the
 * queue always drains. */
static void push(host_stream *stream, const queue_entry *item)
{
    unsigned index = stream->queued.count;
    hx_signal_wait(&stream->done, index + 1 - QUEUE_DEPTH, false, INT64_MAX);
    stream->queue[index % QUEUE_DEPTH] = *item;
    hx_signal_raise(&stream->queued);
}

hx_status hx_host_stream_open(hx_gpu *gpu, uint32_t device, hx_stream_kind kind, hx_stream **stream_out)
{
    host_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return HX_OUT_OF_MEMORY();
    stream->base.gpu = gpu;
    stream->port.cross_process.channel = device;
    hx_status status = HX_OK;
    if (kind == HX_COMPUTE_STREAM)
        status = hx_team_open(hx_split(((hx_host *)gpu)->threads, gpu->devices, device).count, &stream->team);
    if (status == HX_OK)
        status = hx_thread_start("stream", serve, stream, &stream->thread);
    if (status != HX_OK) {
        hx_team_close(stream->team);
        free(stream);
        return status;
    }
    *stream_out = &stream->base;
    return HX_OK;
}

void hx_host_stream_close(hx_stream *base)
{
    host_stream *stream = (host_stream *)base;
    push(stream, &(queue_entry){.last = true});
    pthread_join(stream->thread, NULL);
    hx_exchange_port_close(&stream->port);
    hx_team_close(stream->team);
    free(stream);
}

void hx_host_stream_divert(hx_stream *base, hx_graph *graph)
{
    ((host_stream *)base)->recording = graph;
}

hx_status hx_host_submit(hx_stream *base, const hx_work *work)
{
    host_stream *stream = (host_stream *)base;
    queue_entry item = {.work = *work};
    assert(stream->team || work->kind != HX_WORK_LAUNCH);
    if (stream->recording)
        return hx_host_graph_add(stream->recording, base, work, NULL);
    if (work->kind == HX_WORK_COPY) {
        size_t bytes = work->copies.count * sizeof(hx_copy);
        hx_copy *list = malloc(bytes);
        if (!list)
            return HX_OUT_OF_MEMORY();
        item.work.copies.list = memcpy(list, work->copies.list, bytes);
    } else if (work->kind == HX_WORK_RECORD) {
        ((host_event *)work->event)->recorded++;
        ((host_event *)work->event)->holders++;
    } else if (work->kind == HX_WORK_WAIT) {
        item.event_target = ((host_event *)work->event)->recorded;
        ((host_event *)work->event)->holders++;
    }
    push(stream, &item);
    return HX_OK;
}

hx_status hx_host_collective(const hx_collective *collective)
{
    hx_range own = collective->own;
    host_stream *first = (host_stream *)collective->members[own.first].stream;
    if (first->recording)
        return hx_host_graph_add(first->recording, NULL, NULL, collective);
    hx_exchange *exchange;
    HX_TRY(hx_exchange_create(collective, &first->port, &exchange));
    for (uint32_t rank = own.first; rank < own.first + own.count; rank++)
        push((host_stream *)collective->members[rank].stream, &(queue_entry){.exchange = exchange, .rank = rank});
    return HX_OK;
}

hx_status hx_host_event_open(hx_gpu *gpu, uint32_t device, hx_event **event_out)
{
    (void)device;
    host_event *event = calloc(1, sizeof *event);
    if (!event)
        return HX_OUT_OF_MEMORY();
    event->base.gpu = gpu;
    event->holders = 1;
    *event_out = &event->base;
    return HX_OK;
}

void hx_host_event_close(hx_event *base)
{
    release_event((host_event *)base);
}

hx_status hx_host_event_wait(hx_event *base, int64_t deadline_ns)
{
    host_event *event = (host_event *)base;
    /* The caller does not spin: the ranks need its core. */
    if (!hx_signal_wait(&event->reached, event->recorded, false, deadline_ns))
        ((hx_host *)base->gpu)->failed = true;
    return ((hx_host *)base->gpu)->cut_off ? hx_world_check(base->gpu->world) : check_health(base->gpu);
}
