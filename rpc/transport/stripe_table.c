#include "rpc/transport/stripe_table.h"

#include "base/error.h"
#include "base/hex.h"

#include <stdlib.h>
#include <string.h>

/* Enough for a full queue of calls. An unclaimed stripe holds at most gRPC's first window of 64 KiB. */
enum { MAX_UNCLAIMED_PER_OWNER = 8192, ABANDONED_STALLS = 2 };

struct hx_stripe_set {
    hx_link link;
    hx_stripe_table *table;
    uint8_t id[HX_STRIPES_ID_BYTES];
    const void *owner;
    int64_t added_ns;
    hx_grpc_batch *arrival; /* of its call; NULL while it has none */
    hx_grpc_call *unclaimed[HX_MAX_STRIPES];
    size_t unclaimed_count;
    uint32_t taken_numbers; /* a bit for each */
};

#define SET_OF(node) HX_CONTAINER(node, hx_stripe_set, link)

void hx_stripe_table_init(hx_stripe_table *table)
{
    *table = (hx_stripe_table){.lock = HX_LOCK_INIT};
    hx_list_init(&table->sets);
}

static bool read_id(const hx_grpc_call *call, uint8_t id_out[HX_STRIPES_ID_BYTES])
{
    char text[2 * HX_STRIPES_ID_BYTES + 1];
    return hx_grpc_header_text(call, HX_STRIPES_HEADER, text, sizeof text) &&
           hx_hex_parse(text, HX_STRIPES_ID_BYTES, id_out);
}

/* ---- Under the lock */

/* NULL when out of memory. */
static hx_stripe_set *find_or_add(hx_stripe_table *table, const uint8_t *id, const void *owner)
{
    HX_LIST_EACH (link, &table->sets)
        if (SET_OF(link)->owner == owner && !memcmp(SET_OF(link)->id, id, HX_STRIPES_ID_BYTES))
            return SET_OF(link);
    hx_stripe_set *set = malloc(sizeof *set);
    if (!set)
        return NULL;
    *set = (hx_stripe_set){.table = table, .owner = owner, .added_ns = hx_now_ns()};
    memcpy(set->id, id, sizeof set->id);
    hx_list_insert_before(&table->sets, &set->link);
    return set;
}

static void free_if_unused(hx_stripe_set *set)
{
    if (set->arrival || set->unclaimed_count)
        return;
    hx_list_remove(&set->link);
    free(set);
}

static hx_grpc_call *take(hx_stripe_set *set, size_t index)
{
    hx_grpc_call *stripe = set->unclaimed[index];
    set->unclaimed[index] = NULL;
    set->unclaimed_count--;
    stripe->is_unclaimed = false;
    return stripe;
}

static size_t count_unclaimed(const hx_stripe_table *table, const void *owner)
{
    size_t count = 0;
    HX_LIST_EACH (link, &table->sets)
        count += SET_OF(link)->owner == owner ? SET_OF(link)->unclaimed_count : 0;
    return count;
}

/* A client whose host has died never ends its stripes. The sweep frees those that this cancels. */
static void cancel_abandoned(const hx_stripe_table *table, int64_t limit_ms)
{
    int64_t oldest_ns = hx_deadline_in_ms(-limit_ms);
    for (hx_link *link = table->sets.next; link != &table->sets && SET_OF(link)->added_ns < oldest_ns;
         link = link->next)
        for (size_t i = 0; i < HX_MAX_STRIPES && !SET_OF(link)->arrival; i++)
            if (SET_OF(link)->unclaimed[i])
                grpc_call_cancel(SET_OF(link)->unclaimed[i]->core, NULL);
}

/* The set lasts until the stripe has been added. */
static hx_status reserve(hx_stripe_table *table, const uint8_t *id, const void *owner, size_t index,
                         hx_stripe_set **set_out)
{
    if (count_unclaimed(table, owner) >= MAX_UNCLAIMED_PER_OWNER)
        return HX_FAIL(HX_BUSY, "%d stripes are waiting for their calls already; try again", MAX_UNCLAIMED_PER_OWNER);
    hx_stripe_set *set = find_or_add(table, id, owner);
    if (!set)
        return HX_OUT_OF_MEMORY();
    if (set->taken_numbers >> index & 1)
        return HX_FAIL(HX_INVALID, "the call has a stripe %zu already; give each its own number", index + 1);
    set->taken_numbers |= 1U << index;
    set->unclaimed_count++;
    *set_out = set;
    return HX_OK;
}

static void free_ended(hx_stripe_set *set)
{
    for (size_t i = 0; i < HX_MAX_STRIPES && set->unclaimed_count; i++)
        if (set->unclaimed[i] && set->unclaimed[i]->end.done)
            hx_call_free(&take(set, i)->base);
    free_if_unused(set);
}

/* ---- Stripes */

bool hx_call_is_stripe(const hx_call *call)
{
    return !strcmp(call->method, HX_STRIPE_METHOD);
}

hx_status hx_call_hand_to_striped_call(hx_call *call, const void *owner)
{
    hx_grpc_call *stripe = hx_grpc_call_of(call);
    hx_stripe_table *table = hx_listener_stripes(stripe->listener);
    uint8_t id[HX_STRIPES_ID_BYTES];
    char text[4], *end = text;
    unsigned long number =
        hx_grpc_header_text(stripe, HX_STRIPE_HEADER, text, sizeof text) ? strtoul(text, &end, 10) : 0;
    if (!read_id(stripe, id) || number < 1 || number > HX_MAX_STRIPES || *end)
        return HX_FAIL(HX_INVALID,
                       "a stripe needs the headers " HX_STRIPES_HEADER ", of %d hex digits, and " HX_STRIPE_HEADER
                       ", from 1 to %d",
                       2 * HX_STRIPES_ID_BYTES, HX_MAX_STRIPES);
    hx_stripe_set *set;
    hx_lock_acquire(&table->lock);
    cancel_abandoned(table, ABANDONED_STALLS * call->stall_ms);
    hx_status status = reserve(table, id, owner, number - 1, &set);
    hx_lock_release(&table->lock);
    HX_TRY(status);

    hx_call_mark_idle(call);
    stripe->is_unclaimed = true;
    hx_grpc_call_watch(stripe); /* without the lock, as it may report its end at once */
    hx_lock_acquire(&table->lock);
    set->unclaimed[number - 1] = stripe;
    if (set->arrival)
        hx_listener_complete(set->arrival, true);
    else
        free_ended(set);
    hx_lock_release(&table->lock);
    return HX_OK;
}

void hx_stripe_table_sweep(hx_stripe_table *table)
{
    hx_lock_acquire(&table->lock);
    HX_LIST_EACH (link, &table->sets)
        if (!SET_OF(link)->arrival) /* a call must learn that its stripe has ended */
            free_ended(SET_OF(link));
    hx_lock_release(&table->lock);
}

/* ---- Calls */

hx_stripe_set *hx_stripe_set_open(hx_grpc_call *call, const void *owner, hx_grpc_batch *arrival)
{
    hx_stripe_table *table = hx_listener_stripes(call->listener);
    uint8_t id[HX_STRIPES_ID_BYTES];
    if (!read_id(call, id))
        return NULL;
    hx_lock_acquire(&table->lock);
    hx_stripe_set *set = find_or_add(table, id, owner);
    if (set && set->arrival)
        set = NULL;
    if (set)
        set->arrival = arrival;
    hx_lock_release(&table->lock);
    return set;
}

void hx_stripe_set_claim(hx_stripe_set *set, hx_grpc_call *stripes[HX_MAX_STRIPES])
{
    hx_lock_acquire(&set->table->lock);
    for (size_t i = 0; i < HX_MAX_STRIPES && set->unclaimed_count; i++)
        if (set->unclaimed[i])
            stripes[i] = take(set, i);
    hx_lock_release(&set->table->lock);
}

void hx_stripe_set_close(hx_stripe_set *set)
{
    hx_stripe_table *table = set->table;
    hx_lock_acquire(&table->lock);
    set->arrival = NULL;
    free_ended(set);
    hx_lock_release(&table->lock);
}
