#include "engine/dist/follower.h"

#include "base/time_slice.h"
#include "engine/dist/reshard.h"
#include "engine/exec/workspace.h"

#include <assert.h>
#include <stdlib.h>

typedef struct follower {
    hx_relay relay;
    hx_store *store;
    hx_buffer portions; /* by slot */
    hx_buffer items;    /* of the next step */
    bool stopped;
} follower;

static hx_status find_portion(follower *self, uint32_t slot, hx_portion **portion_out)
{
    size_t bytes = ((size_t)slot + 1) * sizeof(hx_portion);
    HX_TRY(hx_buffer_append(&self->portions, NULL, bytes - HX_MIN(bytes, self->portions.size)));
    *portion_out = (hx_portion *)self->portions.bytes + slot;
    return HX_OK;
}

static hx_status step(follower *self, int64_t load_timeout_ms)
{
    size_t count = self->items.size / sizeof(hx_step_item);
    self->items.size = 0;
    return hx_relay_step(&self->relay, self->items.bytes, count, load_timeout_ms);
}

static hx_status obey(follower *self, const hx_order *order)
{
    const void *payload = order + 1;
    const hx_opening *opening = payload;
    hx_portion *portion;
    HX_TRY(find_portion(self, order->slot, &portion));
    hx_status status = HX_OK;
    if (order->kind == HX_ORDER_STOP) {
        self->stopped = true;
    } else if (order->kind == HX_ORDER_STEP) {
        status = step(self, order->timeout_ms);
    } else if (order->kind == HX_ORDER_FERRY) {
        status = hx_ferry(&self->relay, portion, NULL, payload, order->timeout_ms);
    } else if (order->kind == HX_ORDER_ENLIST) {
        hx_step_item item = hx_portion_item(portion, payload);
        status = hx_buffer_append(&self->items, &item, sizeof item);
    } else if (order->kind == HX_ORDER_OPEN) {
        status = hx_portion_open(self->store, self->relay.forward->stripe, opening, (const uint32_t *)(opening + 1),
                                 order->amount, portion);
    } else if (portion->sequence || order->kind == HX_ORDER_CLOSE) { /* one that did not open is parked and closed */
        status = hx_portion_obey(portion, order, hx_world_index(self->relay.world));
    }
    if (order->kind > HX_ORDER_OPEN)
        return status;
    hx_answer answer = hx_portion_answer(portion, status);
    return hx_relay_answer(&self->relay, &answer);
}

static hx_status obey_next(follower *self)
{
    HX_TRY(hx_relay_receive(&self->relay));
    const hx_buffer *orders = &self->relay.orders;
    for (size_t at = 0; at < orders->size;) {
        const hx_order *order = (const void *)((const char *)orders->bytes + at);
        at += sizeof *order + order->payload_bytes;
        assert(at <= orders->size);
        HX_TRY(obey(self, order));
    }
    return HX_OK;
}

hx_status hx_follow(hx_forward *forward, hx_store *store)
{
    follower self = {.store = store};
    hx_relay_open(forward, &self.relay);
    hx_time_slice_set(HX_SLICE_SHORT_US);
    hx_status status = HX_OK;
    while (status == HX_OK && !self.stopped)
        status = obey_next(&self);
    if (status != HX_OK)
        hx_world_fail(self.relay.world, status);
    for (size_t slot = 0; slot < self.portions.size / sizeof(hx_portion); slot++)
        hx_portion_close((hx_portion *)self.portions.bytes + slot);
    free(self.portions.bytes);
    free(self.items.bytes);
    hx_relay_close(&self.relay);
    return status;
}
