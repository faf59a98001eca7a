/* The transport for large transfers over TCP. A stripe is a gRPC stream that carries some of a call's data, on a
 * connection of its own. The call itself says, in order, which stripe has the next piece and what its checksum is.
 *
 * One connection is limited by its socket's buffers and by one path through the network. Besides, gRPC 1.51 lets a
 * stream send a server only 1 MiB in each round trip, unless every waiting call may fill the server's memory.
 * docs/reference/protocols.md has the protocol. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "helixkv/v1/store.pb-c.h"
#include "rpc/transport/stripe_table.h"
#include "rpc/transport/transports.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

/* docs/guides/networks.md states these. A client's own windows grow with the link, so a get needs fewer. */
enum { PUT_STRIPES = 8, GET_STRIPES = 4, MIN_TRANSFER_BYTES = 4 << 20 };
/* Less than gRPC's first window needs no stripe. */
enum { MIN_PIECE_BYTES = 32 << 10, RETRY_MS = 60 * 1000, ANSWER_MS = 100 };
/* A firewall may forget an idle connection, and a balancer may send the next stripe elsewhere. */
enum { PROOF_MS = 5000, ARRIVAL_MS = 3000 };

typedef struct stripe {
    hx_grpc_call *call;
    hx_grpc_batch in, out;
    grpc_byte_buffer *incoming, *outgoing; /* of those */
    bool is_receiving;                     /* `in` has been started, and its message not yet taken */
    bool has_sent, reads_ahead;
} stripe;

typedef struct striping {
    hx_grpc_call *call;
    hx_grpc_batch changed; /* the group of the stripes' batches, which a stripe's arrival completes too */
    stripe stripes[HX_MAX_STRIPES];
    uint32_t next;      /* the first that a send tries */
    stripe *holding;    /* the data that was received last, or NULL */
    hx_stripe_set *set; /* a server's */

    /* A client's. */
    char id[2 * HX_STRIPES_ID_BYTES + 1];
    bool sends, opened, has_waited;
    uint32_t count;
    uint32_t proven_count; /* of the leading stripes, which are used before the server has answered on them */
    uint64_t generation, received_bytes;
} striping;

/* The first open one from `own` on, or NULL. */
static stripe *find_open(striping *all, stripe *own)
{
    while (own < all->stripes + HX_MAX_STRIPES && !own->call)
        own++;
    return own < all->stripes + HX_MAX_STRIPES ? own : NULL;
}

static striping *create(hx_call *call)
{
    striping *all = malloc(sizeof *all);
    if (!all)
        return NULL;
    *all = (striping){.call = hx_grpc_call_of(call), .changed.call = hx_grpc_call_of(call)};
    for (size_t i = 0; i < HX_MAX_STRIPES; i++)
        all->stripes[i].in = all->stripes[i].out = (hx_grpc_batch){all->call, true, true, &all->changed};
    return all;
}

static uint32_t number_of(const striping *all, const stripe *own)
{
    return (uint32_t)(own - all->stripes) + 1;
}

static bool is_client(const striping *all)
{
    return !all->set;
}

static void count_bytes(const striping *all, size_t size)
{
    if (!is_client(all))
        hx_listener_options_of(all->call->listener)->counters->striped_bytes += size;
}

/* ---- One stripe's batches */

static void start_receive(stripe *own, bool ends_sending)
{
    grpc_op ops[3] = {{.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &own->incoming}};
    size_t count = 1;
    if (!own->call->sent_headers)
        ops[count++] = hx_grpc_send_headers(own->call);
    if (ends_sending)
        ops[count++].op = GRPC_OP_SEND_CLOSE_FROM_CLIENT;
    own->is_receiving = true;
    hx_grpc_start_batch(own->call, &own->in, ops, count);
}

static void start_out(stripe *own, grpc_op op)
{
    grpc_op ops[2] = {op};
    size_t count = 1;
    if (!own->call->sent_headers)
        ops[count++] = hx_grpc_send_headers(own->call);
    hx_grpc_start_batch(own->call, &own->out, ops, count);
}

static void start_send(stripe *own, hx_span head, const hx_outgoing *data)
{
    grpc_byte_buffer_destroy(own->outgoing);
    own->outgoing = hx_grpc_make_message(own->call, head, data->spans, data->span_count, data->refs);
    start_out(own, (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = own->outgoing});
}

/* ---- Opening */

/* Behind a balancer, another connection may reach another server. So a put sends on a stripe only once the server has
 * answered there, or has done so for an earlier call on the same connections, which saves two round trips. */
static void open_stripes(striping *all)
{
    all->opened = true;
    for (uint32_t i = 0; i < all->count; i++) {
        stripe *own = &all->stripes[i];
        if (!(own->call = hx_channel_start_stripe(all->call, HX_STRIPE_METHOD, i + 1)))
            return;
        char number[12];
        snprintf(number, sizeof number, "%u", i + 1);
        hx_call_set_header(&own->call->base, HX_STRIPES_HEADER, all->id);
        hx_call_set_header(&own->call->base, HX_STRIPE_HEADER, number);
        start_receive(own, !all->sends);
    }
    const hx_stripe_history *history = hx_channel_stripe_history(all->call->channel);
    uint64_t proof = history->proof;
    all->generation = history->generation;
    if (proof / HX_STRIPE_PROOF_UNIT == all->generation && hx_ms_since(history->proof_ns) < PROOF_MS)
        all->proven_count = proof % HX_STRIPE_PROOF_UNIT;
}

static bool offer(hx_call *call, const hx_data_plan *plan)
{
    hx_grpc_call *own = hx_grpc_call_of(call);
    uint32_t count = hx_channel_settings(own->channel)->stripes;
    if (!count && !plan->is_parallel && !hx_address_is_local(own->server))
        count = plan->sends ? PUT_STRIPES : GET_STRIPES;
    const hx_stripe_history *history = hx_channel_stripe_history(own->channel);
    uint8_t id[HX_STRIPES_ID_BYTES];
    if (count <= 1 || plan->bytes < (plan->is_pipelined ? MIN_PIECE_BYTES : MIN_TRANSFER_BYTES) ||
        hx_now_ns() < history->retry_ns || getrandom(id, sizeof id, 0) != sizeof id)
        return false;
    striping *all = call->transport_state = create(call);
    if (!all)
        return false;
    all->sends = plan->sends;
    all->count = (uint32_t)HX_MIN(count, hx_div_up(plan->bytes, HX_CHUNK_BYTES));
    hx_hex_format(id, sizeof id, all->id);
    hx_call_set_header(call, HX_STRIPES_HEADER, all->id);
    /* A get may be a miss. After a short one, the next waits until it has shown its size. */
    if (plan->sends || !history->last_get_short)
        open_stripes(all);
    return true;
}

static bool accept_offer(hx_call *call, const void *owner)
{
    char id[2 * HX_STRIPES_ID_BYTES + 1];
    striping *all = hx_grpc_header_text(hx_grpc_call_of(call), HX_STRIPES_HEADER, id, sizeof id) ? create(call) : NULL;
    if (all && (all->set = hx_stripe_set_open(all->call, owner, &all->changed))) {
        call->transport_state = all;
        return true;
    }
    free(all);
    return false;
}

static bool may_read_ahead(hx_stripe_table *table)
{
    if (table->stripes_ahead++ < HX_MAX_STRIPES_AHEAD)
        return true;
    table->stripes_ahead--;
    return false;
}

/* A server's. gRPC opens a stream's window only for a message that has been asked for. */
static void claim_stripes(striping *all, bool to_receive)
{
    hx_grpc_call *arrived[HX_MAX_STRIPES] = {0};
    if (all->set)
        hx_stripe_set_claim(all->set, arrived);
    for (size_t i = 0; i < HX_MAX_STRIPES; i++) {
        stripe *own = &all->stripes[i];
        if (!arrived[i])
            continue;
        own->call = arrived[i];
        hx_grpc_remember_peer(own->call);
        if (!to_receive)
            continue;
        start_send(own, (hx_span){(const uint8_t *)"", 0}, &(hx_outgoing){0});
        if ((own->reads_ahead = may_read_ahead(hx_listener_stripes(own->call->listener))))
            start_receive(own, false);
    }
}

/* ---- Waiting */

/* Clear `changed` before each look at the stripes. */
static hx_status await_change(striping *all)
{
    hx_grpc_call *call = all->call;
    if (call->end.done)
        HX_TRY(is_client(all) ? hx_grpc_final_status(call) : hx_call_client_gone());
    return hx_grpc_await(&all->changed, call->end.done ? &all->changed : &call->end);
}

/* A server ends a call's stripes with OK, and gives any failure on the call. */
static hx_status stripe_failure(striping *all, stripe *own)
{
    if (!is_client(all))
        return HX_FAIL(HX_UNAVAILABLE, "stripe %u of the call was cancelled or lost", number_of(all, own));
    if (!all->call->end.done) {
        hx_grpc_collect(own->call, &own->in);
        HX_TRY(hx_grpc_final_status(own->call));
    }
    HX_TRY(hx_grpc_final_status(all->call));
    return HX_FAIL(HX_IO, "the server ended a stripe before its data");
}

/* ---- Sending */

static bool is_answered(const stripe *own)
{
    return own->in.done && own->incoming;
}

/* One that has ended unused costs nothing. */
static bool can_send(const striping *all, const stripe *own)
{
    return own->call && (own->has_sent || !own->call->end.done) &&
           (!is_client(all) || number_of(all, own) <= all->proven_count || is_answered(own));
}

/* The next in turn that is free. NULL if none can send yet. */
static hx_status await_free_stripe(striping *all, stripe **stripe_out)
{
    for (;;) {
        all->changed.done = false;
        claim_stripes(all, false);
        bool any = false;
        for (uint32_t i = 0; i < HX_MAX_STRIPES; i++) {
            stripe *own = &all->stripes[(all->next + i) % HX_MAX_STRIPES];
            if (!can_send(all, own))
                continue;
            any = true;
            if (!own->out.done)
                continue;
            all->next = number_of(all, own);
            *stripe_out = own;
            return own->out.succeeded ? HX_OK : stripe_failure(all, own);
        }
        *stripe_out = NULL;
        if (!any)
            return HX_OK;
        HX_TRY(await_change(all));
    }
}

/* For the calls that start before this one has ended. */
static void note_first_answers(const striping *all)
{
    uint32_t leading = 0;
    while (leading < all->count && all->stripes[leading].call && is_answered(&all->stripes[leading]))
        leading++;
    if (leading > all->proven_count)
        hx_channel_stripe_history(all->call->channel)->proof = all->generation * HX_STRIPE_PROOF_UNIT + leading;
}

/* New connections take a few round trips, but fewer than one message would without them. */
static void await_first_answer(striping *all)
{
    all->has_waited = true;
    if (hx_channel_stripe_history(all->call->channel)->last_put_unanswered)
        return;
    for (int64_t deadline_ns = HX_MIN(hx_deadline_in_ms(ANSWER_MS), all->call->base.deadline_ns);;) {
        all->changed.done = false;
        bool any_pending = false;
        for (stripe *own = all->stripes; (own = find_open(all, own)); own++) {
            if (can_send(all, own))
                return;
            any_pending |= !own->in.done;
        }
        if (!any_pending || all->call->end.done || !hx_grpc_is_done_by(&all->changed, deadline_ns))
            return;
    }
}

static hx_status send_data(hx_call *call, const hx_outgoing *data)
{
    striping *all = call->transport_state;
    stripe *own = NULL;
    if (all->sends && !all->has_waited)
        await_first_answer(all);
    if (all->sends)
        note_first_answers(all);
    if (data->size >= MIN_PIECE_BYTES && data->size <= HX_CHUNK_BYTES)
        HX_TRY(await_free_stripe(all, &own));
    if (!own)
        return hx_send_inline(call, data);
    hx_data_head head = hx_wire_data_head(data->size, 0);
    own->has_sent = true;
    count_bytes(all, data->size);
    start_send(own, (hx_span){head.bytes, head.size}, data);
    return hx_send_reference(call, (hx_data_reference){HX_STRIPE_FIELD, number_of(all, own)}, data->checksum);
}

static hx_status flush(hx_call *call)
{
    striping *all = call->transport_state;
    for (stripe *own = all->stripes; (own = find_open(all, own)); own++) {
        for (all->changed.done = false; own->has_sent && !own->out.done; all->changed.done = false)
            HX_TRY(await_change(all));
        if (own->has_sent && !own->out.succeeded)
            return stripe_failure(all, own);
    }
    return HX_OK;
}

/* ---- Receiving */

typedef struct awaited_stripe {
    striping *all;
    const stripe *own;
    int64_t deadline_ns;
} awaited_stripe;

static bool has_come_or_is_late(void *context)
{
    const awaited_stripe *awaited = context;
    claim_stripes(awaited->all, true);
    return awaited->own->call || hx_now_ns() >= awaited->deadline_ns;
}

static hx_status await_message(striping *all, stripe *own)
{
    if (!own->call)
        HX_TRY(hx_call_await_client(&all->call->base, has_come_or_is_late,
                                    &(awaited_stripe){all, own, hx_deadline_in_ms(ARRIVAL_MS)}));
    if (!own->call)
        return HX_FAIL(HX_UNAVAILABLE, "stripe %u did not reach this server; put again, and wait for its answer",
                       number_of(all, own));
    for (;;) {
        all->changed.done = false;
        claim_stripes(all, true);
        if (!own->is_receiving)
            start_receive(own, false);
        if (own->in.done)
            return own->incoming ? HX_OK : stripe_failure(all, own);
        HX_TRY(await_change(all));
    }
}

static hx_status take_data(striping *all, stripe *own, hx_cursor *data_out)
{
    HX_TRY(await_message(all, own));
    grpc_byte_buffer *received = own->incoming;
    size_t span_count;
    own->incoming = NULL;
    own->is_receiving = false;
    all->holding = own;
    HX_TRY(hx_grpc_hold_message(own->call, received, &span_count));
    ProtobufCMessage *message;
    HX_TRY(hx_wire_decode(&helixkv__v1__stripe_message__descriptor, own->call->spans, span_count, &message, data_out));
    hx_message_free(message);
    if (hx_cursor_over(own->call->spans, span_count).size > HX_CHUNK_BYTES + sizeof(hx_data_head))
        return HX_FAIL(HX_INVALID, "a stripe's message has more than 1 MiB of data; cut it smaller");
    all->call->base.memory.message_bytes += data_out->size;
    all->received_bytes += data_out->size;
    count_bytes(all, data_out->size);
    if (own->reads_ahead || is_client(all))
        start_receive(own, false);
    return HX_OK;
}

/* A server's. Its client may send nothing more until a stripe has been answered. */
static hx_status answer_stripes_until_message(striping *all)
{
    hx_grpc_call *call = all->call;
    call->step.group = &all->changed;
    hx_grpc_start_receive(call);
    hx_status status = HX_OK;
    while (status == HX_OK) {
        all->changed.done = false;
        claim_stripes(all, true);
        if (call->step.done)
            break;
        status = await_change(all);
    }
    if (status != HX_OK)
        hx_grpc_collect(call, &call->step);
    hx_lock_acquire(&call->lock);
    call->step.group = NULL;
    hx_lock_release(&call->lock);
    return status;
}

static hx_status receive(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out)
{
    striping *all = call->transport_state;
    if (all->holding)
        hx_grpc_hold_message(all->holding->call, NULL, NULL);
    all->holding = NULL;
    if (!is_client(all) && hx_wire_has_data(type))
        HX_TRY(answer_stripes_until_message(all));
    HX_TRY(hx_receive_inline(call, type, incoming_out));
    if (!incoming_out->message || !hx_wire_has_data(type))
        return HX_OK;
    all->received_bytes += incoming_out->data.size;
    if (is_client(all) && !all->opened && all->received_bytes >= HX_CHUNK_BYTES)
        open_stripes(all);
    uint64_t number = incoming_out->reference.value;
    if (incoming_out->reference.field != HX_STRIPE_FIELD)
        return HX_OK;
    if (number > HX_MAX_STRIPES || (is_client(all) && !all->stripes[number - 1].call))
        return HX_FAIL(HX_INVALID, "a %s names stripe %" PRIu64 ", which its call does not have", type->short_name,
                       number);
    incoming_out->reference = (hx_data_reference){0};
    return take_data(all, &all->stripes[number - 1], &incoming_out->data);
}

/* ---- Closing */

static void note_history(const striping *all)
{
    hx_stripe_history *history = hx_channel_stripe_history(all->call->channel);
    uint32_t answered = 0;
    for (const stripe *own = all->stripes; own < all->stripes + all->count && own->call; own++) {
        answered += is_answered(own);
        /* A server that does not know a method denies it to a member, and to a token that only reads. */
        if (own->call->end.done &&
            (own->call->code == GRPC_STATUS_UNIMPLEMENTED || own->call->code == GRPC_STATUS_PERMISSION_DENIED))
            history->retry_ns = hx_deadline_in_ms(RETRY_MS);
    }
    if (!all->sends) {
        history->last_get_short = all->received_bytes < MIN_TRANSFER_BYTES;
        return;
    }
    history->last_put_unanswered = !answered;
    if (answered < all->count) {
        history->proof = 0;
    } else if (answered >= all->proven_count) {
        history->proof = all->generation * HX_STRIPE_PROOF_UNIT + answered;
        history->proof_ns = hx_now_ns();
    }
}

/* A cancel would discard what the client has yet to read. */
static void end_stripe(const striping *all, stripe *own)
{
    own->call->peer_frozen = all->call->peer_frozen;
    hx_grpc_remember_peer(own->call);
    if (is_client(all) || !own->out.done)
        grpc_call_cancel(own->call->core, NULL);
    else
        start_out(own, (grpc_op){.op = GRPC_OP_SEND_STATUS_FROM_SERVER});
}

static void close_stripes(hx_call *call)
{
    striping *all = call->transport_state;
    if (is_client(all))
        note_history(all);
    else
        hx_stripe_set_close(all->set);
    for (stripe *own = all->stripes; (own = find_open(all, own)); own++)
        end_stripe(all, own);
    for (stripe *own = all->stripes; (own = find_open(all, own)); own++) {
        hx_grpc_collect(own->call, &own->out);
        hx_grpc_collect(own->call, &own->in);
        if (own->reads_ahead)
            hx_listener_stripes(own->call->listener)->stripes_ahead--;
        grpc_byte_buffer_destroy(own->incoming);
        grpc_byte_buffer_destroy(own->outgoing);
        hx_grpc_collect(own->call, &own->call->end);
        hx_call_free(&own->call->base);
    }
    /* Whoever completed the last batch may still be in it. */
    hx_lock_acquire(&all->call->lock);
    hx_lock_release(&all->call->lock);
    free(all);
}

const hx_transport hx_stripes_transport = {
    HX_TRANSPORT_STRIPES, offer, accept_offer, send_data, receive, .flush = flush, .close = close_stripes};
