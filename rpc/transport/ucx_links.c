#include "rpc/transport/ucx_links.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"
#include "helixkv/internal/ucx.pb-c.h"
#include "rpc/transport/message.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

/* docs/guides/networks.md states these. */
enum { MAX_CHANNEL_LINKS = 8, MAX_LISTENER_LINKS = 256, IDLE_MS = 10 * 60 * 1000, RETRY_MS = 60 * 1000 };
enum { TRIAL_BYTES = 64 << 10, TRIAL_MS = 5000 };
static const char CONNECT_METHOD[] = "/helixkv.internal.Ucx/Connect";

#define SHARED_OF(node) HX_CONTAINER(node, hx_shared_link, place)

void hx_ucx_links_init(hx_ucx_links *links)
{
    *links = (hx_ucx_links){.lock = HX_LOCK_INIT};
    hx_list_init(&links->all);
}

/* In use, and with no link yet. NULL if the list is full. */
static hx_shared_link *add(hx_ucx_links *links, size_t most)
{
    hx_lock_acquire(&links->lock);
    hx_shared_link *shared = links->count < most ? calloc(1, sizeof *shared) : NULL;
    if (shared) {
        shared->list = links;
        hx_list_insert_before(&links->all, &shared->place);
        links->count++;
    }
    hx_lock_release(&links->lock);
    return shared;
}

static void forget(hx_shared_link *shared)
{
    hx_ucx_links *links = shared->list;
    hx_lock_acquire(&links->lock);
    hx_list_remove(&shared->place);
    links->count--;
    hx_wait_queue_wake_all(&links->changed);
    hx_lock_release(&links->lock);
    free(shared);
}

/* ---- Setting one up, at either end */

static hx_status send_end(const hx_shared_link *shared, bool is_client)
{
    hx_span own[HX_MAX_NIC_GROUPS];
    ProtobufCBinaryData addresses[HX_MAX_NIC_GROUPS];
    Helixkv__Internal__UcxEnd end = HELIXKV__INTERNAL__UCX_END__INIT;
    end.addresses = addresses;
    end.n_addresses = hx_ucx_link_addresses(shared->link, own);
    for (size_t i = 0; i < end.n_addresses; i++)
        addresses[i] = (ProtobufCBinaryData){own[i].size, (uint8_t *)own[i].bytes};
    if (is_client)
        return hx_message_send_last(&shared->call->base, &end.base);
    end.link = (ProtobufCBinaryData){sizeof shared->id, (uint8_t *)shared->id};
    return hx_message_send(&shared->call->base, &end.base);
}

/* UCX takes an address on trust, so one without a checksum never reaches it. */
static hx_status connect_to(hx_shared_link *shared, const Helixkv__Internal__UcxEnd *peer)
{
    hx_span addresses[HX_MAX_NIC_GROUPS];
    size_t count = HX_MIN(peer->n_addresses, HX_MAX_NIC_GROUPS);
    bool is_valid = count && hx_call_is_checked(&shared->call->base);
    for (size_t i = 0; i < count; i++) {
        addresses[i] = (hx_span){peer->addresses[i].data, peer->addresses[i].len};
        is_valid &= addresses[i].size > 0;
    }
    if (peer->link.len == sizeof shared->id && !shared->call->listener)
        memcpy(shared->id, peer->link.data, sizeof shared->id);
    return is_valid ? hx_ucx_link_connect(shared->link, addresses, count)
                    : HX_FAIL(HX_INVALID, "a UcxEnd needs an address, and the message's checksum");
}

static hx_status receive_end(hx_shared_link *shared)
{
    ProtobufCMessage *message;
    HX_TRY(hx_message_receive_request(&shared->call->base, &helixkv__internal__ucx_end__descriptor, &message,
                                      &(hx_cursor){0}));
    hx_status status = connect_to(shared, (const Helixkv__Internal__UcxEnd *)message);
    hx_message_free(message);
    return status;
}

static void keep_trial_bytes(hx_refcount *refs)
{
    (void)refs;
}

/* Connecting sends nothing, so only a piece each way shows that the fabric works. After a failure it is broken. */
static hx_status try_link(hx_ucx_link *link)
{
    uint8_t *bytes = calloc(2, TRIAL_BYTES);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    hx_refcount refs = {1, keep_trial_bytes};
    hx_ucx_link_send(link, &(hx_span){bytes, TRIAL_BYTES}, 1, &refs);
    hx_ucx_link_receive(link, bytes + TRIAL_BYTES, TRIAL_BYTES);
    hx_status status = hx_ucx_link_advance(link, HX_UCX_RECEIVED, TRIAL_MS);
    if (status == HX_OK)
        status = hx_ucx_link_advance(link, HX_UCX_ALL_SENT, TRIAL_MS);
    if (status != HX_OK) {
        hx_ucx_link_break(link);
        status = HX_FAIL(HX_IO, "a new link carries no data (%s); check the fabric, and `ulimit -l`",
                         status == HX_TIMEOUT ? "it timed out" : hx_last_error());
    }
    free(bytes);
    return status;
}

/* ---- A channel's */

/* The server says when calls may take the link. */
static hx_status await_readiness(hx_shared_link *shared)
{
    hx_error trial;
    hx_error_save(&trial, try_link(shared->link));
    if (hx_grpc_is_done_by(&shared->call->end, 0))
        HX_TRY(hx_grpc_final_status(shared->call));
    HX_TRY(hx_error_restore(&trial));
    ProtobufCMessage *message;
    HX_TRY(hx_message_receive_request(&shared->call->base, &helixkv__internal__ucx_end__descriptor, &message,
                                      &(hx_cursor){0}));
    hx_message_free(message);
    return HX_OK;
}

static void close_own(hx_shared_link *shared)
{
    hx_ucx_link_close(shared->link);
    if (shared->call)
        hx_call_free(&shared->call->base);
    forget(shared);
}

/* Its call outlives the one that it is made for, so it takes over no deadline, and the canceller only for now. */
static hx_status dial(hx_shared_link *shared, const hx_grpc_call *user)
{
    hx_call *call;
    HX_TRY(hx_ucx_link_open(hx_channel_settings(user->channel)->ucx, &shared->link));
    HX_TRY(hx_call_start(user->channel, CONNECT_METHOD, INT64_MAX, user->base.canceller, &call));
    shared->call = hx_grpc_call_of(call);
    call->deadline_ns = user->base.deadline_ns;
    call->stall_ms = user->base.stall_ms;
    hx_status status = send_end(shared, true);
    if (status == HX_OK)
        status = receive_end(shared);
    if (status == HX_OK)
        status = await_readiness(shared);
    if (call->canceller)
        hx_canceller_remove(call);
    call->canceller = NULL;
    return status;
}

/* A server that is away or silent says nothing about UCX. */
static void note_dial(hx_ucx_links *links, hx_grpc_call *user, hx_status status, bool is_refusal)
{
    hx_lock_acquire(&links->lock);
    bool is_news = is_refusal && !links->retry_ns;
    if (is_refusal || status == HX_OK)
        links->retry_ns = is_refusal ? hx_deadline_in_ms(RETRY_MS) : 0;
    hx_lock_release(&links->lock);
    if (is_news)
        hx_log(HX_LOG_WARNING, "using gRPC in place of UCX with %s: %s", hx_address_format(user->server).text,
               hx_last_error());
    if (status == HX_TIMEOUT) /* it has had its wait */
        user->base.deadline_ns = hx_now_ns();
}

static hx_shared_link *take_free(hx_ucx_links *links, bool *may_dial_out)
{
    hx_shared_link *found = NULL;
    hx_lock_acquire(&links->lock);
    for (hx_link *node = links->all.next; node != &links->all && !found; node = node->next)
        found = SHARED_OF(node)->is_free ? SHARED_OF(node) : NULL;
    if (found)
        found->is_free = false;
    *may_dial_out = hx_now_ns() >= links->retry_ns;
    hx_lock_release(&links->lock);
    return found;
}

hx_shared_link *hx_ucx_links_take(hx_grpc_call *call)
{
    hx_ucx_links *links = hx_channel_ucx_links(call->channel);
    hx_shared_link *shared;
    bool may_dial;
    while ((shared = take_free(links, &may_dial)) && hx_grpc_is_done_by(&shared->call->end, 0))
        close_own(shared);
    if (shared || !may_dial || !(shared = add(links, MAX_CHANNEL_LINKS)))
        return shared;
    hx_status status = dial(shared, call);
    note_dial(links, call, status,
              status != HX_OK && status != HX_UNAVAILABLE && status != HX_TIMEOUT && status != HX_CANCELLED);
    if (status == HX_OK)
        return shared;
    close_own(shared);
    return NULL;
}

/* ---- A listener's. Each has a thread, which sleeps between its setting up and its end. */

static hx_status answer(hx_shared_link *shared)
{
    if (getrandom(shared->id, sizeof shared->id, 0) != sizeof shared->id)
        return HX_FAIL(HX_IO, "the kernel gave no random bytes");
    HX_TRY(hx_ucx_link_open(hx_listener_options_of(shared->call->listener)->ucx, &shared->link));
    HX_TRY(receive_end(shared));
    HX_TRY(send_end(shared, false));
    HX_TRY(try_link(shared->link));
    hx_lock_acquire(&shared->list->lock);
    shared->is_free = true;
    shared->freed_ns = hx_now_ns();
    hx_lock_release(&shared->list->lock);
    Helixkv__Internal__UcxEnd ready = HELIXKV__INTERNAL__UCX_END__INIT;
    return hx_message_send(&shared->call->base, &ready.base);
}

static bool await_end(hx_grpc_call *call, int64_t deadline_ns)
{
    hx_grpc_call_watch(call);
    hx_lock_acquire(&call->lock);
    while (!call->end.done && hx_wait_queue_wait(&call->waiter, &call->lock, deadline_ns))
        continue;
    hx_lock_release(&call->lock);
    return call->end.done;
}

/* Takes it for good, once its call has ended or it has been idle for long. A client whose host has died says nothing.
 */
static void await_retirement(hx_shared_link *shared)
{
    hx_ucx_links *links = shared->list;
    for (bool is_over = false; !is_over;) {
        is_over = await_end(shared->call, hx_deadline_in_ms(IDLE_MS));
        hx_lock_acquire(&links->lock);
        while (is_over && !shared->is_free)
            hx_wait_queue_wait(&links->changed, &links->lock, INT64_MAX);
        is_over |= shared->is_free && hx_ms_since(shared->freed_ns) >= IDLE_MS;
        shared->is_free &= !is_over;
        hx_lock_release(&links->lock);
    }
}

static void *serve_link(void *argument)
{
    hx_shared_link *shared = argument;
    hx_counter *gauge = &hx_listener_options_of(shared->call->listener)->counters->ucx_links;
    ++*gauge;
    hx_error result;
    hx_error_save(&result, answer(shared));
    if (shared->freed_ns)
        await_retirement(shared);
    hx_ucx_link_close(shared->link);
    --*gauge;
    hx_call_finish(&shared->call->base, hx_error_restore(&result));
    forget(shared);
    return NULL;
}

bool hx_call_is_ucx_link(const hx_call *call)
{
    return !strcmp(call->method, CONNECT_METHOD);
}

hx_status hx_call_serve_ucx_link(hx_call *call, const void *owner)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    if (!hx_listener_options_of(own->listener)->ucx)
        return HX_FAIL(HX_UNSUPPORTED, "the server has UCX off; start it with --ucx");
    hx_shared_link *shared = add(hx_listener_ucx_links(own->listener), MAX_LISTENER_LINKS);
    if (!shared)
        return HX_FAIL(HX_BUSY, "the server has %d UCX links already", MAX_LISTENER_LINKS);
    shared->call = own;
    shared->owner = owner;
    hx_call_mark_idle(call);
    hx_status status = hx_thread_start_detached("ucx link", serve_link, shared, 0);
    if (status != HX_OK)
        forget(shared);
    return status;
}

hx_shared_link *hx_ucx_links_find(const hx_grpc_call *call, const uint8_t id[HX_UCX_ID_BYTES], const void *owner)
{
    hx_ucx_links *links = hx_listener_ucx_links(call->listener);
    hx_shared_link *found = NULL;
    hx_lock_acquire(&links->lock);
    HX_LIST_EACH (node, &links->all) {
        hx_shared_link *each = SHARED_OF(node);
        if (each->is_free && each->owner == owner && !memcmp(each->id, id, sizeof each->id))
            found = each;
    }
    if (found)
        found->is_free = false;
    hx_lock_release(&links->lock);
    return found;
}

/* ---- Either's */

void hx_ucx_links_give_back(hx_shared_link *shared, bool is_fit)
{
    hx_ucx_links *links = shared->list;
    if (!is_fit && !shared->call->listener) {
        close_own(shared);
        return;
    }
    if (!is_fit) {
        hx_ucx_link_break(shared->link);
        grpc_call_cancel(shared->call->core, NULL);
    }
    hx_lock_acquire(&links->lock);
    shared->owner = is_fit ? shared->owner : shared; /* which no call has */
    shared->is_free = true;
    shared->freed_ns = hx_now_ns();
    hx_wait_queue_wake_all(&links->changed);
    hx_lock_release(&links->lock);
}

void hx_ucx_links_close(hx_ucx_links *links)
{
    hx_lock_acquire(&links->lock);
    while (links->count) {
        hx_shared_link *first = SHARED_OF(links->all.next);
        if (first->owner) {
            hx_wait_queue_wait(&links->changed, &links->lock, INT64_MAX);
            continue;
        }
        hx_lock_release(&links->lock);
        close_own(first);
        hx_lock_acquire(&links->lock);
    }
    hx_lock_release(&links->lock);
}
