#include "gpu/host/exchange.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/time_slice.h"
#include "gpu/device/spans.h"
#include "gpu/host/stream.h"
#include "gpu/host/sum.h"
#include "gpu/host/threads/signal.h"

#include <stdlib.h>
#include <string.h>

enum { LINE_FLOATS = 16, WAKE_NS = 30000 };

struct hx_exchange {
    hx_job job;
    hx_collective collective;
    hx_host *host;
    hx_exchange_port *first;
    hx_signal arrivals, delivered;
    atomic_uint absent;  /* members that have not announced themselves */
    atomic_uint holders; /* members that have not yet finished, and the delivery */
    hx_member members[];
};

hx_status hx_exchange_create(const hx_collective *collective, hx_exchange_port *first, hx_exchange **exchange_out)
{
    if (collective->overlaps && !first->delivery_thread)
        HX_TRY(hx_worker_open(&first->delivery_thread));
    hx_exchange *exchange = calloc(1, sizeof *exchange + collective->count * sizeof(hx_member));
    if (!exchange)
        return HX_OUT_OF_MEMORY();
    memcpy(exchange->members, collective->members, collective->count * sizeof(hx_member));
    exchange->collective = *collective;
    exchange->collective.members = exchange->members;
    exchange->host = (hx_host *)collective->members[collective->own.first].stream->gpu;
    exchange->first = first;
    exchange->absent = collective->own.count;
    exchange->holders = collective->own.count + collective->overlaps;
    *exchange_out = exchange;
    return HX_OK;
}

static void release(hx_exchange *exchange)
{
    if (exchange && --exchange->holders == 0)
        free(exchange);
}

/* Each rank sums its own cache lines of the buffers, and writes the sums to all. */
static void reduce(const hx_collective *all, uint32_t rank)
{
    size_t each = hx_round_up(hx_div_up(all->floats, all->count), LINE_FLOATS);
    float *buffers[HX_MAX_DEVICES];
    for (uint32_t member = 0; member < all->count; member++)
        buffers[member] = all->members[member].buffer;
    hx_sum_in_order(buffers, all->count, all->own, rank * each, HX_MIN((rank + 1) * each, all->floats));
}

static void cross_processes(const hx_exchange *exchange)
{
    const hx_collective *all = &exchange->collective;
    hx_world *world = exchange->host->base.world;
    if (world && (all->kind == HX_ALL_REDUCE ? hx_cross_process_all_reduce : hx_cross_process_all_to_all)(
                     world, all, &exchange->first->cross_process))
        exchange->host->cut_off = true;
}

static void gather(const hx_collective *all, uint32_t rank)
{
    const hx_member *self = &all->members[rank];
    size_t offset = 0;
    for (uint32_t member = 0; member < rank; member++)
        offset += all->members[member].share;
    for (uint32_t member = all->own.first; self->share && member < all->own.first + all->own.count; member++)
        memcpy(self->received + member * self->share, all->members[member].buffer + offset,
               self->share * sizeof(float));
}

static void cross_link(const hx_exchange *exchange)
{
    size_t share = 0;
    for (uint32_t member = 0; member < exchange->collective.count; member++)
        share = HX_MAX(share, exchange->members[member].share);
    if (exchange->host->on_link)
        exchange->host->on_link(share * (exchange->collective.count - 1) * sizeof(float));
}

static void deliver(hx_exchange *exchange)
{
    int64_t start_ns = hx_now_ns();
    hx_range own = exchange->collective.own;
    cross_link(exchange);
    cross_processes(exchange);
    for (uint32_t rank = own.first; rank < own.first + own.count; rank++)
        gather(&exchange->collective, rank);
    exchange->first->slow = hx_now_ns() - start_ns > WAKE_NS;
    for (uint32_t rank = own.first; rank < own.first + own.count; rank++) {
        hx_timeline_span span = hx_collective_span(&exchange->collective, rank);
        span.start_ns = start_ns;
        hx_host_end_span(&span);
    }
    exchange->first->undelivered--;
    hx_signal_raise(&exchange->delivered);
    release(exchange);
}

static void deliver_in_background(hx_job *job)
{
    hx_time_slice_set(HX_SLICE_SHORT_US); /* the ranks may have every core */
    deliver((hx_exchange *)job);
}

/* The last member to come sends the exchange on its way: by itself while that is quicker than waking a thread. */
static void announce(hx_exchange *exchange, hx_exchange_port *own)
{
    release(own->in_flight); /* they are delivered in order, so only the latest need be waited for */
    own->in_flight = exchange;
    if (--exchange->absent > 0)
        return;
    exchange->job.run = deliver_in_background;
    if (exchange->first->undelivered++ > 0 || exchange->first->slow || exchange->host->base.world)
        hx_worker_post(exchange->first->delivery_thread, &exchange->job);
    else
        deliver(exchange);
}

/* No deadline is needed: a collective is on every member's queue or on none, and the caller's own wait has one. */
static void await_delivery(hx_exchange_port *own)
{
    if (!own->in_flight)
        return;
    hx_signal_wait(&own->in_flight->delivered, 1, true, INT64_MAX);
    release(own->in_flight);
    own->in_flight = NULL;
}

static void barrier(hx_exchange *exchange, unsigned round)
{
    hx_signal_raise(&exchange->arrivals);
    hx_signal_wait(&exchange->arrivals, round * exchange->collective.own.count, true, INT64_MAX);
}

void hx_exchange_run(hx_exchange *exchange, uint32_t rank, hx_exchange_port *own)
{
    if (exchange->collective.overlaps) {
        announce(exchange, own);
        return;
    }
    await_delivery(own);
    hx_timeline_span span = hx_collective_span(&exchange->collective, rank);
    span.start_ns = span.name ? hx_now_ns() : 0;
    barrier(exchange, 1);
    if (own == exchange->first)
        cross_processes(exchange);
    if (exchange->collective.kind == HX_ALL_TO_ALL) {
        cross_link(exchange);
        gather(&exchange->collective, rank);
    } else if (!exchange->host->base.world) {
        reduce(&exchange->collective, rank);
    }
    barrier(exchange, 2);
    hx_host_end_span(&span);
    release(exchange);
}

void hx_exchange_port_close(hx_exchange_port *port)
{
    await_delivery(port);
    hx_worker_close(port->delivery_thread, INT64_MAX);
    free(port->cross_process.messages);
    free(port->cross_process.addends);
}
