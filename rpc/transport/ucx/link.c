/* A link: a UCX worker and an endpoint for each group of NICs. Each piece is a message whose tag is its number. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/fiber.h"
#include "rpc/transport/ucx/private.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>

enum { SENDS_IN_FLIGHT = 8 };
/* Smaller spans cost less to copy together than to register one by one. */
enum { MIN_PIECE_BYTES = 16 << 10 };
/* UCX may still owe the peer an acknowledgement after a link's last use, and a broken link may still owe callbacks. */
enum { LINGER_MS = 100, SETTLE_MS = 200 };

typedef struct link_rail {
    ucp_worker_h worker;
    ucp_ep_h endpoint; /* NULL if the peer has fewer groups */
    ucp_address_t *address;
    size_t address_bytes;
    int event_fd;
} link_rail;

typedef struct link_send {
    hx_ucx_link *link;
    hx_refcount *refs; /* NULL while it is free */
    size_t pending_pieces;
    ucp_dt_iov_t *gathered; /* or NULL */
} link_send;

struct hx_ucx_link {
    hx_ucx *ucx;
    hx_link among_busy;  /* under the hx_ucx's mutex */
    atomic_bool is_busy; /* written under both mutexes */

    pthread_mutex_t mutex; /* guards all below, and every call into UCX */
    link_rail rails[HX_MAX_NIC_GROUPS];
    uint32_t rail_count, connected_count;
    ucs_status_t failure;
    int64_t used_ns;
    hx_ucx_position position;
    link_send sends[SENDS_IN_FLIGHT];
    size_t send_count;
    uint8_t *place; /* for the next piece */
    size_t unmatched_bytes, pending_receives;
};

/* ---- Under the mutex */

static void note_result(hx_ucx_link *link, ucs_status_t result)
{
    if (link->failure == UCS_OK)
        link->failure = result;
}

static void note_lost_peer(void *link, ucp_ep_h endpoint, ucs_status_t result)
{
    (void)endpoint;
    note_result(link, result);
}

static void end_piece_sent(void *request, ucs_status_t result, void *context)
{
    link_send *send = context;
    send->pending_pieces--;
    note_result(send->link, result);
    hx_libucp.ucp_request_free(request);
}

static void end_piece_received(void *request, ucs_status_t result, const ucp_tag_recv_info_t *piece, void *context)
{
    hx_ucx_link *link = context;
    (void)piece;
    link->pending_receives--;
    note_result(link, result);
    hx_libucp.ucp_request_free(request);
}

/* So that each piece that starts ends in its callback. */
static ucp_request_param_t piece_parameters(ucp_datatype_t datatype, void *context)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .datatype = datatype,
                                 .user_data = context,
                                 .memory_type = UCS_MEMORY_TYPE_HOST};
}

static void send_piece(link_send *send, const void *near, const void *buffer, size_t count, ucp_datatype_t datatype)
{
    hx_ucx_link *link = send->link;
    const link_rail *rail = &link->rails[hx_ucx_group_near(&link->ucx->devices, link->connected_count, near)];
    ucp_request_param_t parameters = piece_parameters(datatype, send);
    parameters.cb.send = end_piece_sent;
    send->pending_pieces++;
    ucs_status_ptr_t request =
        hx_libucp.ucp_tag_send_nbx(rail->endpoint, buffer, count, link->position.sent++, &parameters);
    if (!UCS_PTR_IS_PTR(request)) {
        send->pending_pieces--;
        note_result(link, UCS_PTR_STATUS(request));
    }
}

static bool match_piece(hx_ucx_link *link, const link_rail *rail)
{
    ucp_tag_recv_info_t piece;
    ucp_tag_message_h message =
        hx_libucp.ucp_tag_probe_nb(rail->worker, link->position.received, UINT64_MAX, 1, &piece);
    if (!message)
        return false;
    size_t size = HX_MIN(piece.length, link->unmatched_bytes); /* UCX fails one that is longer */
    ucp_request_param_t parameters = piece_parameters(ucp_dt_make_contig(1), link);
    parameters.cb.recv = end_piece_received;
    link->pending_receives++;
    ucs_status_ptr_t request = hx_libucp.ucp_tag_msg_recv_nbx(rail->worker, link->place, size, message, &parameters);
    if (!UCS_PTR_IS_PTR(request)) {
        link->pending_receives--;
        note_result(link, UCS_PTR_STATUS(request));
    }
    if (!size)
        note_result(link, UCS_ERR_INVALID_PARAM);
    link->position.received++;
    link->place += size;
    link->unmatched_bytes -= size;
    return true;
}

/* A reference's end must not wait, and takes no lock under which a link is used. */
static void end_send(link_send *send)
{
    hx_refcount_drop(send->refs);
    free(send->gathered);
    send->link->send_count--;
    *send = (link_send){0};
}

/* Whether anything happened. */
static bool make_progress(hx_ucx_link *link)
{
    bool happened = false;
    for (const link_rail *rail = link->rails; rail < link->rails + link->connected_count; rail++) {
        happened |= hx_libucp.ucp_worker_progress(rail->worker) > 0;
        while (link->unmatched_bytes && link->failure == UCS_OK && match_piece(link, rail))
            happened = true;
    }
    for (link_send *send = link->sends; send < link->sends + SENDS_IN_FLIGHT; send++)
        if (send->refs && !send->pending_pieces)
            end_send(send);
    return happened;
}

static bool has_reached(const hx_ucx_link *link, hx_ucx_goal goal)
{
    if (goal == HX_UCX_RECEIVED)
        return !link->unmatched_bytes && !link->pending_receives;
    return link->send_count < (goal == HX_UCX_ALL_SENT ? 1 : SENDS_IN_FLIGHT);
}

static void await_event(const hx_ucx_link *link, int timeout_ms)
{
    struct pollfd events[HX_MAX_NIC_GROUPS];
    for (uint32_t i = 0; i < link->connected_count; i++) {
        if (hx_libucp.ucp_worker_arm(link->rails[i].worker) != UCS_OK)
            return;
        events[i] = (struct pollfd){link->rails[i].event_fd, POLLIN, 0};
    }
    poll(events, link->connected_count, timeout_ms);
}

/* ---- Steps. Each runs under the mutex, and on the thread's own stack, since UCX keeps state in its thread. */

typedef struct link_step {
    hx_ucx_link *link;
    void (*run)(hx_ucx_link *link, const struct link_step *step);
    const hx_span *spans;
    size_t count;
    hx_refcount *refs;
    hx_ucx_goal goal;
    int quiet_ms;
    ucs_status_t result; /* UCS_INPROGRESS short of the goal */
} link_step;

static void run_locked(void *context)
{
    link_step *step = context;
    hx_ucx_link *link = step->link;
    pthread_mutex_lock(&link->mutex);
    step->run(link, step);
    step->result = link->failure != UCS_OK ? link->failure : has_reached(link, step->goal) ? UCS_OK : UCS_INPROGRESS;
    link->used_ns = hx_now_ns();
    if (!link->is_busy && link->connected_count) {
        pthread_mutex_lock(&link->ucx->mutex);
        link->is_busy = true;
        hx_list_insert_before(&link->ucx->busy_links, &link->among_busy);
        pthread_cond_signal(&link->ucx->changed);
        pthread_mutex_unlock(&link->ucx->mutex);
    }
    pthread_mutex_unlock(&link->mutex);
}

static ucs_status_t run_step(link_step step)
{
    if (hx_fiber_self())
        hx_fiber_call_outside(run_locked, &step);
    else
        run_locked(&step);
    return step.result;
}

static hx_status status_of(ucs_status_t result, hx_status status, const char *what)
{
    return result == UCS_OK ? HX_OK : HX_FAIL(status, "%s: %s", what, hx_libucp.ucs_status_string(result));
}

static void open_rails(hx_ucx_link *link, const link_step *step)
{
    (void)step;
    sigset_t all, before; /* for the thread that UCX may start */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    for (uint32_t i = 0; i < link->ucx->devices.group_count && link->failure == UCS_OK; i++) {
        link_rail *rail = &link->rails[i];
        note_result(link, hx_libucp.ucp_worker_create(link->ucx->contexts[i], &parameters, &rail->worker));
        if (link->failure != UCS_OK)
            break;
        link->rail_count++;
        note_result(link, hx_libucp.ucp_worker_get_efd(rail->worker, &rail->event_fd));
        note_result(link, hx_libucp.ucp_worker_get_address(rail->worker, &rail->address, &rail->address_bytes));
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void connect_rails(hx_ucx_link *link, const link_step *step)
{
    for (uint32_t i = 0; i < HX_MIN(step->count, link->rail_count) && link->failure == UCS_OK; i++) {
        ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                                                    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                                      .address = (const ucp_address_t *)step->spans[i].bytes,
                                      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                      .err_handler = {note_lost_peer, link}};
        note_result(link, hx_libucp.ucp_ep_create(link->rails[i].worker, &parameters, &link->rails[i].endpoint));
        link->connected_count += link->failure == UCS_OK;
    }
}

static void start_send(hx_ucx_link *link, const link_step *step)
{
    if (link->failure != UCS_OK)
        return;
    link_send *send = link->sends;
    while (send->refs)
        send++;
    *send = (link_send){link, step->refs, 0, NULL};
    send->refs->users++;
    link->send_count++;
    size_t size = 0;
    for (size_t i = 0; i < step->count; i++)
        size += step->spans[i].size;
    if (step->count > 1 && size / step->count < MIN_PIECE_BYTES)
        send->gathered = calloc(step->count, sizeof *send->gathered);
    for (size_t i = 0; i < step->count; i++) {
        const hx_span *span = &step->spans[i];
        if (send->gathered)
            send->gathered[i] = (ucp_dt_iov_t){(void *)span->bytes, span->size};
        else if (span->size)
            send_piece(send, span->bytes, span->bytes, span->size, ucp_dt_make_contig(1));
    }
    if (send->gathered)
        send_piece(send, step->spans->bytes, send->gathered, step->count, ucp_dt_make_iov());
}

static void start_receive(hx_ucx_link *link, const link_step *step)
{
    link->place = (uint8_t *)step->spans->bytes;
    link->unmatched_bytes = step->spans->size;
}

static void advance(hx_ucx_link *link, const link_step *step)
{
    for (int64_t quiet_ns = 0; link->failure == UCS_OK && !has_reached(link, step->goal);) {
        if (make_progress(link) || has_reached(link, step->goal))
            quiet_ns = 0;
        else if (!quiet_ns)
            quiet_ns = hx_deadline_in_ms(step->quiet_ms);
        else if (hx_now_ns() < quiet_ns)
            await_event(link, step->quiet_ms);
        else
            return;
    }
}

/* Closing an endpoint by force fails its pieces, which ends their registrations. Without its worker, nothing is left
 * that the peer could talk to. */
static void break_rails(hx_ucx_link *link, const link_step *step)
{
    (void)step;
    note_result(link, UCS_ERR_CANCELED);
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (uint32_t i = 0; i < link->connected_count; i++) {
        ucs_status_ptr_t request = hx_libucp.ucp_ep_close_nbx(link->rails[i].endpoint, &force);
        if (UCS_PTR_IS_PTR(request))
            hx_libucp.ucp_request_free(request);
    }
    for (int64_t deadline_ns = hx_deadline_in_ms(SETTLE_MS);
         (make_progress(link) || link->send_count || link->pending_receives) && hx_now_ns() < deadline_ns;)
        continue;
    for (link_rail *rail = link->rails; rail < link->rails + link->rail_count; rail++) {
        if (rail->address)
            hx_libucp.ucp_worker_release_address(rail->worker, rail->address);
        hx_libucp.ucp_worker_destroy(rail->worker);
    }
    link->rail_count = link->connected_count = 0;
    link->pending_receives = 0;
    for (link_send *send = link->sends; send < link->sends + SENDS_IN_FLIGHT; send++)
        if (send->refs)
            end_send(send);
}

/* ---- The interface */

hx_status hx_ucx_link_open(hx_ucx *ucx, hx_ucx_link **link_out)
{
    hx_ucx_link *link = malloc(sizeof *link);
    if (!link)
        return HX_OUT_OF_MEMORY();
    *link = (hx_ucx_link){.ucx = ucx, .mutex = PTHREAD_MUTEX_INITIALIZER};
    hx_list_init(&link->among_busy);
    hx_status status = status_of(run_step((link_step){link, .run = open_rails}), HX_IO, "UCX cannot open its devices");
    if (status == HX_OK)
        *link_out = link;
    else
        hx_ucx_link_close(link);
    return status;
}

size_t hx_ucx_link_addresses(const hx_ucx_link *link, hx_span addresses_out[HX_MAX_NIC_GROUPS])
{
    for (uint32_t i = 0; i < link->rail_count; i++)
        addresses_out[i] = (hx_span){(const uint8_t *)link->rails[i].address, link->rails[i].address_bytes};
    return link->rail_count;
}

hx_status hx_ucx_link_connect(hx_ucx_link *link, const hx_span *addresses, size_t count)
{
    assert(count);
    return status_of(run_step((link_step){link, connect_rails, addresses, .count = count}), HX_UNSUPPORTED,
                     "UCX cannot reach the peer");
}

void hx_ucx_link_send(hx_ucx_link *link, const hx_span *spans, size_t count, hx_refcount *refs)
{
    run_step((link_step){link, start_send, spans, count, .refs = refs});
}

void hx_ucx_link_receive(hx_ucx_link *link, void *place, size_t size)
{
    run_step((link_step){link, start_receive, .spans = &(hx_span){place, size}});
}

hx_status hx_ucx_link_advance(hx_ucx_link *link, hx_ucx_goal goal, int quiet_ms)
{
    ucs_status_t result = run_step((link_step){link, advance, .goal = goal, .quiet_ms = quiet_ms});
    return result == UCS_INPROGRESS ? HX_TIMEOUT : status_of(result, HX_UNAVAILABLE, "the UCX link to the peer failed");
}

hx_ucx_position hx_ucx_link_position(const hx_ucx_link *link)
{
    return link->position;
}

void hx_ucx_link_break(hx_ucx_link *link)
{
    run_step((link_step){link, .run = break_rails});
}

void hx_ucx_link_close(hx_ucx_link *link)
{
    if (!link)
        return;
    hx_ucx_link_break(link);
    pthread_mutex_lock(&link->ucx->mutex);
    hx_list_remove(&link->among_busy);
    pthread_mutex_unlock(&link->ucx->mutex);
    free(link);
}

void hx_ucx_advance_busy_links(hx_ucx *ucx)
{
    HX_LIST_EACH (node, &ucx->busy_links) {
        hx_ucx_link *link = HX_CONTAINER(node, hx_ucx_link, among_busy);
        if (pthread_mutex_trylock(&link->mutex) != 0)
            continue;
        while (make_progress(link))
            continue;
        if (!link->send_count && hx_ms_since(link->used_ns) >= LINGER_MS) {
            link->is_busy = false;
            hx_list_remove(node);
        }
        pthread_mutex_unlock(&link->mutex);
    }
}
