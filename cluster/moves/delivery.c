#include "cluster/moves/delivery.h"

#include "kvstore/remote_source.h"
#include "rpc/dataplane/client/send_buffer.h"

enum { FULL_STEPS = 4096, FULL_MARKS = 1 << 20 };
/* A member is busy while it catches up with a delete or with a change of members. A call that the network has
 * damaged counts the same. */
enum { MAX_BUSY_CALLS = 12, FIRST_PAUSE_MS = 5, LONGEST_PAUSE_MS = 160 };

void hx_delivery_init(hx_delivery *delivery, hx_delivery_source *source, const hx_view *view, hx_peer *peer,
                      const hx_namespace_info *space)
{
    *delivery = (hx_delivery){source, view, peer, space, .request = HELIXKV__INTERNAL__ADOPT_REQUEST__INIT};
    Helixkv__Internal__AdoptRequest *request = &delivery->request;
    request->member = peer->id;
    request->view = view->digest;
    request->tenant = (char *)space->spec.tenant;
    request->namespace_ = (char *)space->name;
    request->namespace_digest = (ProtobufCBinaryData){HX_KEY_BYTES, (uint8_t *)space->digest.bytes};
    request->most_bytes = hx_throttle_bytes_in(&source->outflow, HX_ADOPT_MS, HX_ADOPT_BYTES);
    delivery->offer = hx_offer_of(source->node->store, space, request);
}

void hx_delivery_destroy(hx_delivery *delivery)
{
    hx_buffer *buffers[] = {&delivery->path_steps, &delivery->keys, &delivery->ages, &delivery->kinds,
                            &delivery->marks};
    for (size_t i = 0; i < HX_COUNT(buffers); i++)
        free(buffers[i]->bytes);
}

bool hx_delivery_is_full(const hx_delivery *delivery)
{
    return delivery->kinds.size >= FULL_STEPS || delivery->marks.size >= FULL_MARKS;
}

/* Opaque blocks join the path before them, so that they share segments at the member. */
static hx_status add_length(hx_delivery *delivery, uint32_t steps)
{
    hx_buffer *lengths = &delivery->path_steps;
    uint32_t *last = lengths->size ? (uint32_t *)lengths->bytes + lengths->size / sizeof steps - 1 : NULL;
    if (!last || delivery->offer.has_fixed_depths || *last + steps > HX_PATH_STEPS)
        return hx_buffer_append(lengths, &steps, sizeof steps);
    *last += steps;
    return HX_OK;
}

hx_status hx_delivery_add(hx_delivery *delivery, const hx_shard_path *path, const uint8_t *marks)
{
    HX_TRY(add_length(delivery, path->steps));
    HX_TRY(hx_buffer_append(&delivery->keys, path->keys, path->steps * sizeof *path->keys));
    for (const hx_block_age *age = path->ages; age < path->ages + path->steps; age++) {
        HX_TRY(hx_buffer_append(&delivery->ages, &age->requests, sizeof age->requests));
        HX_TRY(hx_buffer_append(&delivery->kinds, &age->kind, sizeof age->kind));
    }
    delivery->bytes += hx_offer_bytes(&delivery->offer, marks, path->steps);
    return hx_buffer_append(&delivery->marks, marks, (size_t)path->steps * delivery->offer.layout.blocks);
}

static void complete_request(hx_delivery *delivery)
{
    Helixkv__Internal__AdoptRequest *request = &delivery->request;
    request->path_steps = delivery->path_steps.bytes;
    request->n_path_steps = delivery->path_steps.size / sizeof(uint32_t);
    request->keys = (ProtobufCBinaryData){delivery->keys.size, delivery->keys.bytes};
    request->ages = delivery->ages.bytes;
    request->n_ages = delivery->kinds.size;
    request->kinds = (ProtobufCBinaryData){delivery->kinds.size, delivery->kinds.bytes};
    request->blocks = (ProtobufCBinaryData){delivery->marks.size, delivery->marks.bytes};
}

/* ---- One call */

typedef struct adopt_call {
    hx_delivery *delivery;
    hx_call *call;
    Helixkv__Internal__AdoptResponse *answer; /* the first response */
    hx_send_buffer *buffer;
    hx_status own_status; /* a failure of this node's, which says nothing of the member */
} adopt_call;

static hx_status append_bytes(void *context, const void *bytes, size_t size)
{
    hx_send_buffer *buffer = context;
    memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
    return HX_OK;
}

static hx_status read_blocks(void *context, const hx_chain *group, hx_range blocks, const uint32_t *steps,
                             size_t *done_out)
{
    (void)steps;
    const adopt_call *own = context;
    return hx_chain_copy(group, blocks, (hx_block_sink){append_bytes, own->buffer},
                         hx_deadline_in_ms(own->delivery->source->node->timeout_ms), done_out);
}

/* The member stores them only if it has applied the same deletes, and no other. */
static hx_status read_wanted(adopt_call *own, uint8_t *marks)
{
    hx_delivery *delivery = own->delivery;
    const Helixkv__Internal__AdoptRequest *request = &delivery->request;
    uint64_t bytes = hx_offer_bytes(&delivery->offer, marks, request->n_ages);
    hx_throttle_count(&delivery->source->outflow, bytes);
    HX_TRY(hx_store_await_deletes(delivery->offer.store, request->tenant, own->answer->deletions));
    if (!(own->buffer = hx_send_buffer_create(bytes)))
        return HX_OUT_OF_MEMORY();
    return hx_offer_walk(&delivery->offer, marks, read_blocks, own);
}

static hx_status send_wanted(adopt_call *own, uint8_t *marks)
{
    HX_TRY(own->own_status = read_wanted(own, marks));
    Helixkv__Internal__AdoptRequest sent = HELIXKV__INTERNAL__ADOPT_REQUEST__INIT;
    sent.blocks = (ProtobufCBinaryData){own->answer->wanted.len, marks};
    HX_TRY(hx_message_send(own->call, &sent.base));
    for (size_t done = 0; done < own->buffer->size; done += HX_CHUNK_BYTES) {
        hx_span data = {own->buffer->bytes + done, HX_MIN(own->buffer->size - done, HX_CHUNK_BYTES)};
        HX_TRY(hx_message_send_data(own->call, &data, 1, hx_spans_checksum(&data, 1), &own->buffer->refs));
    }
    HX_TRY(hx_call_end_sending(own->call));
    Helixkv__Internal__AdoptResponse *result;
    HX_TRY(hx_peer_receive_result(own->call, &helixkv__internal__adopt_response__descriptor, (void *)&result));
    own->delivery->lacks_room = own->delivery->lacks_room || result->lacks_room;
    own->delivery->source->moved_bytes += own->buffer->size;
    hx_message_free(&result->base);
    return HX_OK;
}

/* What was wanted once is not offered again, as the member may have no room for it. */
static hx_status exchange(adopt_call *own)
{
    ProtobufCBinaryData offered = own->delivery->request.blocks;
    HX_TRY(hx_message_send(own->call, &own->delivery->request.base));
    HX_TRY(hx_message_receive(own->call, &helixkv__internal__adopt_response__descriptor, (void *)&own->answer,
                              &(hx_cursor){0}));
    if (!own->answer || (own->answer->wanted.len && own->answer->wanted.len != offered.len))
        return HX_FAIL(HX_IO, "it did not say which blocks it wants");
    if (!own->answer->wanted.len)
        return HX_OK;
    uint8_t *marks = malloc(offered.len);
    if (!marks)
        return HX_OUT_OF_MEMORY();
    hx_status status = send_wanted(own, memcpy(marks, own->answer->wanted.data, offered.len));
    free(marks);
    for (size_t place = 0; status == HX_OK && place < offered.len; place++)
        offered.data[place] = offered.data[place] && !own->answer->wanted.data[place];
    return status;
}

typedef enum call_outcome { FINISHED, ADVANCED, MUST_WAIT } call_outcome;

static hx_status call_once(hx_delivery *delivery, call_outcome *outcome_out)
{
    hx_delivery_source *source = delivery->source;
    adopt_call own = {.delivery = delivery};
    *outcome_out = MUST_WAIT;
    if (delivery->peer->suspect)
        return HX_FAIL(HX_UNAVAILABLE, "the member at %s does not answer", delivery->peer->address.text);
    /* The most is counted until the member has answered, or all of this node's calls would start at once. */
    if (!hx_throttle_try(&source->outflow, delivery->request.most_bytes))
        return HX_OK;
    delivery->request.deletions = hx_delete_tracker_known(source->tracker, delivery->request.tenant);
    hx_status status = hx_call_start(delivery->peer->put_channel, HX_PEER_METHOD("Adopt"), INT64_MAX,
                                     source->node->stopping, &own.call);
    if (status == HX_OK) {
        hx_call_choose_transport(
            own.call, &(hx_data_plan){.sends = true, .bytes = HX_MIN(delivery->bytes, delivery->request.most_bytes)});
        status = exchange(&own);
        hx_call_free(own.call);
    }
    hx_throttle_refund(&source->outflow, delivery->request.most_bytes);
    if (status == HX_OK)
        *outcome_out = !own.answer->wants_more ? FINISHED : own.answer->wanted.len ? ADVANCED : MUST_WAIT;
    hx_message_free((ProtobufCMessage *)own.answer);
    if (own.buffer)
        hx_refcount_drop(&own.buffer->refs);
    return own.own_status == HX_OK ? hx_peer_note_result(delivery->peer, status, INT64_MAX) : status;
}

hx_status hx_delivery_run(hx_delivery *delivery)
{
    complete_request(delivery);
    int64_t pause_ms = 0;
    for (int busy_calls = 0;;) {
        HX_TRY(hx_canceller_pause(delivery->source->node->stopping, pause_ms));
        HX_TRY(hx_view_check_current(delivery->source->members, delivery->view));
        call_outcome outcome;
        hx_status status = call_once(delivery, &outcome);
        bool may_pass = status == HX_BUSY || status == HX_CORRUPT;
        if (outcome == FINISHED || (status != HX_OK && (!may_pass || ++busy_calls == MAX_BUSY_CALLS)))
            return status;
        busy_calls = outcome == ADVANCED ? 0 : busy_calls;
        pause_ms = outcome == ADVANCED ? 0 : HX_MIN(HX_MAX(2 * pause_ms, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    }
}
