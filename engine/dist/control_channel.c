#include "engine/dist/control_channel.h"

#include "engine/exec/workspace.h"

#include <stdlib.h>

void hx_relay_open(hx_forward *forward, hx_relay *relay_out)
{
    *relay_out = (hx_relay){.forward = forward, .world = forward->world};
}

void hx_relay_close(hx_relay *relay)
{
    if (hx_world_index(relay->world) == 0) {
        hx_relay_queue(relay, (hx_order){.kind = HX_ORDER_STOP}, (hx_block_bytes){0}, (hx_block_bytes){0});
        hx_relay_send(relay);
    }
    free(relay->orders.bytes);
    free(relay->slots.bytes);
    free(relay->parcels.bytes);
    free(relay->verdicts.bytes);
}

/* A process that drops part of a message is out of step for good. */
static hx_status add(const hx_relay *relay, hx_buffer *buffer, const void *bytes, size_t size)
{
    hx_status status = hx_buffer_append(buffer, bytes, size);
    return status == HX_OK ? HX_OK : hx_world_fail(relay->world, status);
}

static void add_parcel(hx_relay *relay, hx_world_message parcel)
{
    add(relay, &relay->parcels, &parcel, sizeof parcel);
}

static hx_status swap_parcels(hx_relay *relay)
{
    size_t count = relay->parcels.size / sizeof(hx_world_message);
    relay->parcels.size = 0;
    return hx_world_sendrecv(relay->world, HX_CONTROL_CHANNEL, relay->parcels.bytes, count);
}

/* ---- Orders */

hx_status hx_relay_take_slot(hx_relay *relay, uint32_t *slot_out)
{
    HX_TRY(add(relay, &relay->slots, NULL, 1));
    char *vacant = memchr(relay->slots.bytes, 0, relay->slots.size);
    *vacant = 1;
    *slot_out = (uint32_t)(vacant - (char *)relay->slots.bytes);
    relay->slots.size -= *slot_out + 1 < relay->slots.size;
    return HX_OK;
}

void hx_relay_free_slot(hx_relay *relay, uint32_t slot)
{
    ((char *)relay->slots.bytes)[slot] = 0;
}

void hx_relay_queue(hx_relay *relay, hx_order order, hx_block_bytes head, hx_block_bytes tail)
{
    if (!relay->world || hx_world_check(relay->world) != HX_OK)
        return;
    order.payload_bytes = hx_round_up(head.size + tail.size, sizeof(uint64_t));
    add(relay, &relay->orders, &order, sizeof order);
    add(relay, &relay->orders, head.bytes, head.size);
    add(relay, &relay->orders, tail.bytes, tail.size);
    add(relay, &relay->orders, NULL, order.payload_bytes - head.size - tail.size);
}

void hx_relay_send(hx_relay *relay)
{
    uint64_t size = relay->orders.size;
    if (!size)
        return;
    for (uint32_t process = 1; process < hx_world_count(relay->world); process++) {
        add_parcel(relay, (hx_world_message){process, .from = &size, .bytes = sizeof size});
        add_parcel(relay, (hx_world_message){process, .from = relay->orders.bytes, .bytes = size});
    }
    swap_parcels(relay);
    relay->orders.size = 0;
}

hx_status hx_relay_receive(hx_relay *relay)
{
    uint64_t size = 0;
    relay->orders.size = 0;
    HX_TRY(hx_world_await_leader(relay->world, HX_CONTROL_CHANNEL, &size, sizeof size));
    HX_TRY(add(relay, &relay->orders, NULL, size));
    return hx_world_await_leader(relay->world, HX_CONTROL_CHANNEL, relay->orders.bytes, size);
}

/* ---- Answers */

/* These bytes of `process` go to the leader, which has them at the same place. */
static void bring(hx_relay *relay, uint32_t process, void *bytes, size_t size)
{
    if (hx_world_index(relay->world) == 0)
        add_parcel(relay, (hx_world_message){process, .to = bytes, .bytes = size});
    else if (hx_world_index(relay->world) == process)
        add_parcel(relay, (hx_world_message){0, .from = bytes, .bytes = size});
}

hx_status hx_relay_answer(hx_relay *relay, const hx_answer *own)
{
    relay->answers[hx_world_index(relay->world)] = *own;
    for (uint32_t process = 1; process < hx_world_count(relay->world); process++)
        bring(relay, process, &relay->answers[process], sizeof(hx_answer));
    return relay->world ? swap_parcels(relay) : HX_OK;
}

/* ---- Steps */

/* What a process has of one item. */
typedef struct verdict {
    hx_best best;
    uint32_t lacks_blocks;
} verdict;

static void bring_logits(hx_relay *relay, uint32_t process, const hx_step_item *items, size_t count)
{
    const hx_forward *forward = relay->forward;
    const hx_model_config *config = forward->options.config;
    uint32_t first_rank = process * forward->rank_count;
    hx_range first = hx_share_of(config, forward->options.layout, 1, first_rank).vocab;
    hx_range last = hx_share_of(config, forward->options.layout, 1, first_rank + forward->rank_count - 1).vocab;
    for (size_t i = 0, row = 0; i < count; row += items[i++].output != HX_NO_OUTPUT)
        if (items[i].output == HX_BEST_TOKEN_AND_LOGITS)
            bring(relay, process, forward->logits + row * config->vocab + first.first,
                  (last.first + last.count - first.first) * sizeof(float));
}

/* The first of equals wins, as among threads. One setback is dealt with at a time; another shows again. */
static hx_status join_verdicts(const hx_relay *relay, hx_step_item *items, size_t count)
{
    const verdict *each = relay->verdicts.bytes;
    for (uint32_t process = 0; process < hx_world_count(relay->world); process++, each += count) {
        for (size_t i = 0; i < count; i++) {
            items[i].lacks_blocks = each[i].lacks_blocks;
            items[i].best = each[i].best.value > items[i].best.value ? each[i].best : items[i].best;
        }
        HX_TRY(hx_error_restore(&relay->answers[process].result));
    }
    return HX_OK;
}

hx_status hx_relay_step(hx_relay *relay, hx_step_item *items, size_t count, int64_t load_timeout_ms)
{
    if (!relay->world)
        return hx_forward_step(relay->forward, items, count, load_timeout_ms);
    uint32_t self = hx_world_index(relay->world), processes = hx_world_count(relay->world);
    if (self == 0) {
        hx_order order = {.kind = HX_ORDER_STEP, .timeout_ms = load_timeout_ms};
        hx_relay_queue(relay, order, (hx_block_bytes){0}, (hx_block_bytes){0});
        hx_relay_send(relay);
    }
    HX_TRY(hx_world_check(relay->world));
    relay->verdicts.size = 0;
    HX_TRY(add(relay, &relay->verdicts, NULL, processes * count * sizeof(verdict)));
    verdict *verdicts = relay->verdicts.bytes;
    hx_answer own = {0};
    hx_error_save(&own.result, hx_forward_step(relay->forward, items, count, load_timeout_ms));
    if (own.result.status != HX_OK && own.result.status != relay->forward->setback.status) {
        hx_world_fail(relay->world, own.result.status);
        return hx_world_check(relay->world); /* the first cause, which may be elsewhere */
    }
    for (size_t i = 0; i < count; i++)
        verdicts[self * count + i] = (verdict){items[i].best, items[i].lacks_blocks};
    for (uint32_t process = 1; process < processes; process++) {
        bring(relay, process, verdicts + process * count, count * sizeof(verdict));
        bring_logits(relay, process, items, count);
    }
    HX_TRY(hx_relay_answer(relay, &own));
    return self == 0 ? join_verdicts(relay, items, count) : HX_OK;
}
