#include "kvstore/transfer/room.h"

#include "kvstore/index/index.h"
#include "kvstore/index/reservation.h"
#include "kvstore/transfer/private.h"
#include "kvstore/transfer/writer.h"

#include <stdlib.h>

enum { SHORT_WAIT_MS = 2000 };

typedef struct room_queue {
    hx_link waiters;     /* by ticket */
    hx_link link;        /* among its tier's queues that have any */
    hx_room_wait *woken; /* and has yet to run */
    uint64_t wanted_bytes;
    uint64_t least_bytes;   /* no waiter wants fewer */
    uint64_t refused_bytes; /* the least that a try has failed for since room last came free */
} room_queue;

typedef struct hx_room_queues {
    hx_link in_use[HX_DISK];
    uint64_t last_ticket;
    int64_t idle_since_ns; /* when the last load or write ended that anybody was waiting for */
    room_queue by_tenant[][HX_DISK];
} hx_room_queues;

static room_queue *queue_of(const hx_room_wait *wait)
{
    return &transfers_of(wait->chain)->room->by_tenant[wait->chain->space->tenant->number][wait->tier];
}

static hx_room_wait *waiter_at(const hx_link *link)
{
    return HX_CONTAINER(link, hx_room_wait, link);
}

/* Loads and writes let go of their room by themselves. */
static bool is_room_coming(const hx_transfers *transfers)
{
    return transfers->counters->running_loads || transfers->counters->dirty_bytes;
}

/* False only if a try for that much would fail. On devices, only a try can tell. */
static bool may_fit(const hx_room_wait *wait, uint64_t bytes)
{
    return wait->tier != HX_DRAM ||
           hx_dram_may_hold(wait->chain->index, wait->chain->space->tenant, (hx_hold){bytes, bytes, 0});
}

/* While more room is coming, it is kept for those who came first, or small blocks could starve a large one. Otherwise
 * whoever fits goes on. */
static void wake_next(room_queue *queue)
{
    if (queue->woken || hx_list_empty(&queue->waiters) || queue->least_bytes >= queue->refused_bytes ||
        !may_fit(waiter_at(queue->waiters.next), queue->least_bytes))
        return;
    bool in_order = is_room_coming(transfers_of(waiter_at(queue->waiters.next)->chain));
    uint64_t earlier_bytes = 0, least_bytes = UINT64_MAX;
    HX_LIST_EACH (link, &queue->waiters) {
        hx_room_wait *wait = waiter_at(link);
        bool is_least = wait->bytes < least_bytes;
        bool fits = (in_order || is_least) && may_fit(wait, earlier_bytes + wait->bytes);
        if (fits && wait->bytes < queue->refused_bytes) {
            queue->woken = wait;
            hx_wait_queue_wake_one(&wait->sleep);
            return;
        }
        if (in_order && !fits)
            return;
        earlier_bytes += in_order ? wait->bytes : 0;
        least_bytes = is_least ? wait->bytes : least_bytes;
    }
    queue->least_bytes = least_bytes;
}

static void offer(room_queue *queue)
{
    queue->refused_bytes = UINT64_MAX;
    wake_next(queue);
}

static void note_room(void *context, hx_tier tier)
{
    hx_transfers *transfers = context;
    HX_LIST_EACH (link, &transfers->room->in_use[tier])
        offer(HX_CONTAINER(link, room_queue, link));
}

void hx_room_note_transfer_end(hx_transfers *transfers)
{
    hx_room_queues *all = transfers->room;
    if (hx_list_empty(&all->in_use[HX_DEVICE]) && hx_list_empty(&all->in_use[HX_DRAM]))
        return;
    /* A block that another tier has gained may go from this one, even as an ancestor. */
    note_room(transfers, HX_DEVICE);
    note_room(transfers, HX_DRAM);
    if (!is_room_coming(transfers))
        all->idle_since_ns = hx_now_ns();
    else if (transfers->counters->dirty_bytes)
        hx_writer_hurry(transfers);
}

hx_room_wait hx_room_wait_for_block(const hx_chain *chain, hx_tier tier, int64_t deadline_ns, hx_lease_wait_limit limit)
{
    return (hx_room_wait){chain, tier, chain->space->block_bytes, deadline_ns, .limit = limit};
}

hx_status hx_room_check_turn(hx_room_wait *wait)
{
    const room_queue *queue = queue_of(wait);
    if (wait->tier != HX_DRAM || hx_list_empty(&queue->waiters) || wait->has_turn ||
        (wait->ticket && wait->ticket < waiter_at(queue->waiters.next)->ticket))
        return HX_OK;
    bool in_order = queue->woken || !wait->deadline_ns || is_room_coming(transfers_of(wait->chain));
    wait->gave_way = in_order && !may_fit(wait, queue->wanted_bytes + wait->bytes);
    return wait->gave_way
               ? HX_FAIL(HX_BUSY, "busy: other calls are waiting for the dram tier; try again, or raise --dram")
               : HX_OK;
}

static void join(room_queue *queue, hx_room_wait *wait)
{
    hx_transfers *transfers = transfers_of(wait->chain);
    if (hx_list_empty(&queue->waiters)) {
        hx_list_insert_before(&transfers->room->in_use[wait->tier], &queue->link);
        queue->least_bytes = queue->refused_bytes = UINT64_MAX;
    }
    /* One that has a ticket already belongs near the front. */
    hx_link *place = wait->ticket ? queue->waiters.next : &queue->waiters;
    while (place != &queue->waiters && waiter_at(place)->ticket < wait->ticket)
        place = place->next;
    wait->ticket = wait->ticket ? wait->ticket : ++transfers->room->last_ticket;
    hx_list_insert_before(place, &wait->link);
    queue->wanted_bytes += wait->bytes;
    queue->least_bytes = HX_MIN(queue->least_bytes, wait->bytes);
    if (!wait->gave_way)
        queue->refused_bytes = HX_MIN(queue->refused_bytes, wait->bytes);
    transfers->counters->room_waiters += wait->tier == HX_DRAM;
}

static void leave(room_queue *queue, hx_room_wait *wait)
{
    transfers_of(wait->chain)->counters->room_waiters -= wait->tier == HX_DRAM;
    queue->woken = queue->woken == wait ? NULL : queue->woken;
    queue->wanted_bytes -= wait->bytes;
    hx_list_remove(&wait->link);
    if (hx_list_empty(&queue->waiters))
        hx_list_remove(&queue->link);
}

/* When it gives up, unless something changes. */
static int64_t end_of(const hx_room_wait *wait)
{
    const hx_transfers *transfers = transfers_of(wait->chain);
    if (wait->limit == HX_FULL_WAIT_FOR_LEASES)
        return wait->deadline_ns;
    if (wait->limit == HX_NO_WAIT_FOR_LEASES && !is_room_coming(transfers))
        return 0;
    int64_t idle_ns = is_room_coming(transfers) ? hx_now_ns() : HX_MAX(wait->since_ns, transfers->room->idle_since_ns);
    return HX_MIN(idle_ns + (int64_t)SHORT_WAIT_MS * 1000000, wait->deadline_ns);
}

/* Nothing but a waiter frees the blocks whose other slices never came. The first does so on time, and the others look
 * now and then, in case they have become the first. */
static int64_t expiry_for(const room_queue *queue, const hx_room_wait *wait)
{
    int64_t due_ns = hx_partials_due_ns(wait->chain->index);
    return queue->waiters.next == &wait->link ? due_ns : HX_MAX(due_ns, hx_deadline_in_ms(SHORT_WAIT_MS));
}

bool hx_await_room(hx_room_wait *wait)
{
    hx_transfers *transfers = transfers_of(wait->chain);
    room_queue *queue = queue_of(wait);
    hx_writer_hurry(transfers);
    wait->since_ns = wait->since_ns ? wait->since_ns : hx_now_ns();
    if (hx_wait_is_over(end_of(wait)))
        return false;
    transfers->counters->room_waits += !is_room_coming(transfers);
    join(queue, wait);
    wake_next(queue);
    for (int64_t end_ns; queue->woken != wait && !hx_wait_is_over(end_ns = end_of(wait));) {
        int64_t expiry_ns = expiry_for(queue, wait);
        if (!hx_wait_queue_wait(&wait->sleep, transfers->lock, HX_MIN(end_ns, expiry_ns)) && hx_now_ns() < expiry_ns)
            wait->deadline_ns = 0; /* it is over, perhaps as its client has gone */
        hx_partials_expire(transfers->index, hx_now_ns());
    }
    leave(queue, wait);
    wait->has_turn = true;
    wait->gave_way = false;
    return true;
}

void hx_room_wait_end(hx_room_wait *wait)
{
    for (hx_tier tier = HX_DEVICE; wait->has_turn && tier < HX_DISK; tier++) /* a load may wait for either */
        offer(&transfers_of(wait->chain)->room->by_tenant[wait->chain->space->tenant->number][tier]);
}

hx_status hx_room_queues_open(hx_transfers *transfers)
{
    size_t tenants = transfers->options->quota_count + 1;
    hx_room_queues *all = calloc(1, sizeof *all + tenants * sizeof *all->by_tenant);
    if (!all)
        return HX_OUT_OF_MEMORY();
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++) {
        hx_list_init(&all->in_use[tier]);
        for (size_t tenant = 0; tenant < tenants; tenant++)
            hx_list_init(&all->by_tenant[tenant][tier].waiters);
    }
    transfers->room = all;
    hx_index_set_room_listener(transfers->index, (hx_room_listener){note_room, transfers});
    return HX_OK;
}

void hx_room_queues_close(hx_transfers *transfers)
{
    hx_index_set_room_listener(transfers->index, (hx_room_listener){0});
    free(transfers->room);
}
