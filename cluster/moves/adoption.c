#include "cluster/moves/adoption.h"

#include "cluster/moves/offer.h"
#include "kvstore/remote_source.h"
#include "kvstore/shard_paths.h"

#include <search.h>

#define MAX_RECEIVING_BYTES (128 * HX_MIB)
/* Blocks on their way to the disk cannot be evicted, so they push out others, which may be worth more. */
enum { CALL_SHARE_OF_DISK = 64, RECEIVING_SHARE_OF_DISK = 32 };
enum { SENDER_TIMEOUTS = 3, PUT_TIMEOUTS = 2, FLUSH_MS = 60 * 1000 };

struct hx_adopter {
    const hx_node *node;
    hx_members *members;
    hx_delete_tracker *tracker;
    hx_throttle *intake;
    hx_counter adopted_bytes, arrivals;

    pthread_mutex_t mutex; /* guards all below */
    uint64_t receiving_bytes;
    /* A tsearch tree of the keys of the steps that adoptions are receiving, within their requests. Every holder of a
     * path offers it at about the same time, and paths share their starts. */
    void *claims;
};

struct hx_adoption {
    hx_adopter *adopter;
    hx_offer offer;
    const hx_key *keys;
    size_t steps;
    uint8_t *marks, *found; /* the blocks that it wants, and later those that have come; those that the store has */
    bool wants_more;
    uint64_t deletions, wanted_bytes;
    uint8_t *bytes;
    size_t received_bytes, stored_bytes;
    int64_t put_deadline_ns;
};

hx_status hx_adopter_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker, hx_throttle *intake,
                          hx_adopter **adopter_out)
{
    hx_adopter *adopter = malloc(sizeof *adopter);
    if (!adopter)
        return HX_OUT_OF_MEMORY();
    *adopter = (hx_adopter){node, members, tracker, intake, .mutex = PTHREAD_MUTEX_INITIALIZER};
    *adopter_out = adopter;
    return HX_OK;
}

void hx_adopter_close(hx_adopter *adopter)
{
    free(adopter);
}

void hx_adopter_add_metrics(const hx_adopter *adopter, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "adopted_bytes", HX_COUNTER, &adopter->adopted_bytes,
                   "Bytes of unnamed cache that other members moved here.");
}

/* ---- Choosing what to take. With the mutex. */

static int by_key(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(hx_key));
}

static bool is_own_key(const hx_adoption *own, const hx_key *key)
{
    return (uintptr_t)key - (uintptr_t)own->keys < own->steps * sizeof *key;
}

static bool lacks(const hx_adoption *own, size_t place)
{
    return own->offer.request->blocks.data[place] && !own->found[place];
}

static bool lacks_some(const hx_adoption *own, size_t step)
{
    for (size_t place = step * own->offer.layout.blocks; place < (step + 1) * own->offer.layout.blocks; place++)
        if (lacks(own, place))
            return true;
    return false;
}

/* False once it has all that it may take. */
static bool want_step(hx_adoption *own, size_t step, uint64_t most_bytes)
{
    const hx_step_layout *layout = &own->offer.layout;
    for (uint32_t group = 0, nth = 0; nth < layout->blocks; nth++) {
        size_t place = step * layout->blocks + nth;
        group += nth == layout->groups[group].first + layout->groups[group].count;
        if (!lacks(own, place))
            continue;
        if (!most_bytes || (own->wanted_bytes && own->wanted_bytes + own->offer.block_bytes[group] > most_bytes))
            return false;
        own->marks[place] = 1;
        own->wanted_bytes += own->offer.block_bytes[group];
    }
    return true;
}

/* The same. What follows a step that another call is bringing must wait for it. */
static bool want_path(hx_adoption *own, size_t first_step, size_t steps, uint64_t most_bytes)
{
    for (size_t step = first_step; step < first_step + steps; step++) {
        if (!lacks_some(own, step))
            continue;
        const hx_key *const *claim = (const hx_key *const *)tsearch(&own->keys[step], &own->adopter->claims, by_key);
        if (!claim || !is_own_key(own, *claim)) {
            own->wants_more = true;
            break;
        }
        if (*claim == &own->keys[step] && !want_step(own, step, most_bytes))
            return false;
    }
    return true;
}

static uint64_t room_now(const hx_adoption *own)
{
    hx_adopter *adopter = own->adopter;
    uint64_t disk_bytes = adopter->node->disk_bytes;
    if (adopter->receiving_bytes > HX_MIN(MAX_RECEIVING_BYTES, disk_bytes / RECEIVING_SHARE_OF_DISK) ||
        !hx_throttle_try(adopter->intake, 0))
        return 0;
    uint64_t bytes = hx_throttle_bytes_in(adopter->intake, HX_ADOPT_MS, HX_ADOPT_BYTES);
    return HX_MIN(bytes, HX_MIN(own->offer.request->most_bytes, disk_bytes / CALL_SHARE_OF_DISK));
}

static void find_blocks(hx_adoption *own)
{
    hx_key_list list = hx_offer_keys(&own->offer, own->keys, own->steps);
    hx_store_find_keys(own->offer.store, &list, memset(own->found, 0, own->offer.request->blocks.len), NULL);
}

static void choose_blocks(hx_adoption *own)
{
    const Helixkv__Internal__AdoptRequest *request = own->offer.request;
    uint64_t most_bytes = room_now(own);
    bool has_room = true;
    find_blocks(own);
    for (size_t path = 0, step = 0; has_room && path < request->n_path_steps; step += request->path_steps[path++])
        has_room = want_path(own, step, request->path_steps[path], most_bytes);
    own->wants_more = own->wants_more || !has_room;
    own->adopter->receiving_bytes += own->wanted_bytes;
    hx_throttle_count(own->adopter->intake, own->wanted_bytes);
}

static void release_claims(hx_adoption *own)
{
    own->adopter->receiving_bytes -= own->wanted_bytes;
    for (const hx_key *key = own->keys; key < own->keys + own->steps && own->adopter->claims; key++) {
        const hx_key *const *claim = (const hx_key *const *)tfind(key, &own->adopter->claims, by_key);
        if (claim && *claim == key)
            tdelete(key, &own->adopter->claims, by_key);
    }
}

/* ---- Receiving */

/* The sender may let go of its copy on the answer, so this node must see the same owners. */
static hx_status check_offer(hx_adopter *adopter, const Helixkv__Internal__AdoptRequest *request,
                             hx_namespace_info *space_out)
{
    hx_view *view = hx_view_take(adopter->members);
    bool agrees = view->digest == request->view;
    hx_view_release(view);
    if (!agrees)
        return HX_FAIL(HX_BUSY, "busy: it sees other members");
    HX_TRY(hx_store_get_namespace(adopter->node->store, request->tenant, request->namespace_, space_out));
    if (request->namespace_digest.len != HX_KEY_BYTES ||
        memcmp(request->namespace_digest.data, space_out->digest.bytes, HX_KEY_BYTES) != 0)
        return HX_FAIL(HX_NOT_FOUND, "the namespace '%s' has been deleted", request->namespace_);
    size_t steps = 0;
    bool is_valid = adopter->node->disk_bytes > 0;
    for (size_t path = 0; path < request->n_path_steps; steps += request->path_steps[path++])
        is_valid = is_valid && request->path_steps[path] <= HX_PATH_STEPS;
    if (!is_valid || request->keys.len != steps * sizeof(hx_key) || request->n_ages != steps ||
        request->kinds.len != steps || request->blocks.len != steps * hx_step_layout_of(&space_out->spec).blocks)
        return HX_FAIL(HX_INVALID, "an offer needs lists that agree in length, and a member that has a disk tier");
    return HX_OK;
}

static hx_status receive_marks(hx_adoption *own, hx_call *call)
{
    Helixkv__Internal__AdoptRequest *sent;
    HX_TRY(hx_message_receive_request(call, &helixkv__internal__adopt_request__descriptor, (void *)&sent,
                                      &(hx_cursor){0}));
    bool is_valid = sent->blocks.len == own->offer.request->blocks.len;
    for (size_t place = 0; is_valid && place < sent->blocks.len; place++) {
        is_valid = own->marks[place] || !sent->blocks.data[place];
        own->marks[place] = sent->blocks.data[place];
    }
    hx_message_free(&sent->base);
    return is_valid ? HX_OK : HX_FAIL(HX_INVALID, "it sends blocks that were not asked for");
}

static hx_status receive_bytes(hx_adoption *own, hx_call *call)
{
    size_t size = hx_offer_bytes(&own->offer, own->marks, own->steps);
    if (!(own->bytes = malloc(size + 1)))
        return HX_OUT_OF_MEMORY();
    while (own->received_bytes < size) {
        Helixkv__Internal__AdoptRequest *message;
        hx_cursor data;
        HX_TRY(
            hx_message_receive_request(call, &helixkv__internal__adopt_request__descriptor, (void *)&message, &data));
        uint64_t checksum = message->checksum;
        hx_message_free(&message->base);
        if (!checksum || !data.size || data.size > size - own->received_bytes)
            return HX_FAIL(HX_CORRUPT, "the network damaged a message of blocks");
        HX_TRY(hx_cursor_verify(data, checksum));
        for (hx_span piece; (piece = hx_cursor_take(&data, SIZE_MAX)).size; own->received_bytes += piece.size)
            memcpy(own->bytes + own->received_bytes, piece.bytes, piece.size);
    }
    return HX_OK;
}

/* Blocks that a delete has yet to remove here would pass for the ones on offer. */
static hx_status answer(hx_adoption *own, hx_call *call)
{
    hx_adopter *adopter = own->adopter;
    const Helixkv__Internal__AdoptRequest *request = own->offer.request;
    own->deletions = HX_MAX(request->deletions, hx_delete_tracker_known(adopter->tracker, request->tenant));
    HX_TRY(hx_store_await_deletes(adopter->node->store, request->tenant, own->deletions));
    pthread_mutex_lock(&adopter->mutex);
    choose_blocks(own);
    pthread_mutex_unlock(&adopter->mutex);
    Helixkv__Internal__AdoptResponse response = HELIXKV__INTERNAL__ADOPT_RESPONSE__INIT;
    response.wants_more = own->wants_more;
    if (!own->wanted_bytes)
        return hx_message_send_last(call, &response.base);
    response.wanted = (ProtobufCBinaryData){request->blocks.len, own->marks};
    response.deletions = own->deletions;
    hx_call_limit_stall(call, SENDER_TIMEOUTS * adopter->node->timeout_ms);
    HX_TRY(hx_message_send(call, &response.base));
    HX_TRY(receive_marks(own, call));
    return receive_bytes(own, call);
}

hx_status hx_adoption_receive(hx_adopter *adopter, hx_call *call, const Helixkv__Internal__AdoptRequest *request,
                              hx_adoption **adoption_out)
{
    hx_namespace_info space;
    HX_TRY(check_offer(adopter, request, &space));
    hx_adoption *own = calloc(1, sizeof *own + 2 * request->blocks.len);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_adoption){adopter, hx_offer_of(adopter->node->store, &space, request),
                         (const hx_key *)request->keys.data, request->n_ages, .marks = (uint8_t *)(own + 1)};
    own->found = own->marks + request->blocks.len;
    hx_status status = answer(own, call);
    *adoption_out = status == HX_OK && own->wanted_bytes ? own : NULL;
    if (!*adoption_out)
        hx_adoption_free(own);
    return status;
}

void hx_adoption_free(hx_adoption *adoption)
{
    pthread_mutex_lock(&adoption->adopter->mutex);
    release_claims(adoption);
    pthread_mutex_unlock(&adoption->adopter->mutex);
    free(adoption->bytes);
    free(adoption);
}

/* ---- Storing */

static hx_status put_blocks(void *context, const hx_chain *group, hx_range blocks, const uint32_t *steps,
                            size_t *done_out)
{
    hx_adoption *own = context;
    size_t size = blocks.count * hx_spec_block_bytes(hx_chain_spec(group));
    hx_put *put;
    HX_TRY(
        hx_put_start(group, &(hx_put_options){.deadline_ns = own->put_deadline_ns, .first_block = blocks.first}, &put));
    hx_status status = hx_put_append(put, own->bytes + own->stored_bytes, size);
    hx_put_abort(put); /* the chain may go on, and its whole blocks stay */
    const Helixkv__Internal__AdoptRequest *request = own->offer.request;
    hx_block_age ages[HX_PATH_STEPS];
    for (size_t step = 0; step < hx_prefix_blocks(hx_chain_steps(group)); step++)
        ages[step] = (hx_block_age){request->ages[steps[step]], request->kinds.data[steps[step]]};
    hx_path_restore_ages(group, blocks, ages, own->adopter->arrivals++);
    own->stored_bytes += size;
    *done_out = blocks.count;
    return status;
}

hx_status hx_adoption_store(hx_adoption *adoption, Helixkv__Internal__AdoptResponse *response)
{
    hx_adopter *adopter = adoption->adopter;
    const Helixkv__Internal__AdoptRequest *request = adoption->offer.request;
    hx_delete_counter *counter;
    HX_TRY(hx_delete_tracker_begin_copy(adopter->tracker, request->tenant, adoption->deletions, &counter));
    adoption->put_deadline_ns = hx_deadline_in_ms(PUT_TIMEOUTS * adopter->node->timeout_ms);
    hx_status status = hx_offer_walk(&adoption->offer, adoption->marks, put_blocks, adoption);
    hx_delete_tracker_end_copy(adopter->tracker, counter);
    adopter->adopted_bytes += adoption->stored_bytes;
    if (status == HX_OK)
        status = hx_store_flush(adopter->node->store, hx_deadline_in_ms(FLUSH_MS));
    HX_TRY(status == HX_TIMEOUT ? HX_IO : status); /* the drive's, and no sign that this member is silent */
    find_blocks(adoption);
    for (size_t place = 0; place < request->blocks.len; place++)
        response->lacks_room = response->lacks_room || (adoption->marks[place] && !adoption->found[place]);
    return HX_OK;
}
