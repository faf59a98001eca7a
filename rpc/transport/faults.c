#include "rpc/transport/faults.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "rpc/transport/core.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_FILE_BYTES = 64 << 10, MAX_DELAY_MS = 20, RECHECK_MS = 10 };

typedef enum network_fault { DROP_REQUESTS, DROP_RESPONSES, BREAK, FLIP, DELAY, NETWORK_FAULTS } network_fault;
static const char *const NAMES[] = {"drop-requests", "drop-responses", "break", "flip", "delay"};

/* A copy of some data with a wrong bit. */
typedef struct damaged_data {
    hx_refcount refs;
    hx_span span;
    uint8_t bytes[];
} damaged_data;

typedef struct hx_faults {
    const hx_call_ops *ops; /* the call's own */
    hx_call_ops wrapped;    /* which it has in their place */
    const char *path;
    unsigned short random[3];
    damaged_data *received; /* or NULL */
} hx_faults;

/* ---- The file */

static hx_status read_line(char *line, const char *address, double probabilities[NETWORK_FAULTS])
{
    char *rest, *end = NULL;
    const char *target = strtok_r(line, " \t", &rest);
    if (!target)
        return HX_OK;
    const char *name = strtok_r(NULL, " \t", &rest), *number = strtok_r(NULL, " \t", &rest);
    double probability = number ? strtod(number, &end) : 1;
    size_t fault = 0;
    while (name && fault < NETWORK_FAULTS && strcmp(NAMES[fault], name) != 0)
        fault++;
    if (!name || fault == NETWORK_FAULTS || (end && *end) || !(probability >= 0 && probability <= 1))
        return HX_FAIL(HX_INVALID, "a line of HX_FAULTS is not an address, then drop-requests, drop-responses, break, "
                                   "flip or delay, and perhaps a probability");
    if (!strcmp(target, "*") || !strcmp(target, address))
        probabilities[fault] = probability;
    return HX_OK;
}

/* A missing file has no faults. */
static hx_status read_probability(const hx_call *call, network_fault fault, double *probability_out)
{
    hx_address_text address = hx_address_format(hx_grpc_call_of(call)->server);
    double probabilities[NETWORK_FAULTS] = {0};
    char *text = NULL, *rest;
    size_t size;
    hx_status status = hx_file_read(call->faults->path, MAX_FILE_BYTES, &text, &size);
    for (char *line = status == HX_OK ? strtok_r(text, "\n", &rest) : NULL; line && status == HX_OK;
         line = strtok_r(NULL, "\n", &rest))
        status = read_line(line, address.text, probabilities);
    free(text);
    *probability_out = probabilities[fault];
    return status == HX_NOT_FOUND ? HX_OK : status;
}

static hx_status draw(const hx_call *call, network_fault fault, bool *strikes_out)
{
    double probability;
    HX_TRY(read_probability(call, fault, &probability));
    *strikes_out = erand48(call->faults->random) < probability;
    return HX_OK;
}

/* ---- Messages */

static hx_status pause_call(const hx_call *call, int64_t ms)
{
    hx_canceller none;
    hx_canceller_init(&none);
    return hx_canceller_pause(call->canceller ? call->canceller : &none, ms);
}

/* As TCP does, it delivers what it held once the partition has healed. */
static hx_status hold(hx_call *call, network_fault fault)
{
    int64_t deadline_ns = hx_call_step_deadline(call);
    for (double probability = 1; probability > 0;) {
        if (hx_now_ns() >= deadline_ns)
            return hx_call_time_out(call, "the server at ", hx_address_format(hx_grpc_call_of(call)->server).text);
        HX_TRY(pause_call(call, RECHECK_MS));
        HX_TRY(read_probability(call, fault, &probability));
    }
    return HX_OK;
}

static hx_status disturb(hx_call *call, network_fault drop)
{
    bool strikes;
    HX_TRY(draw(call, DELAY, &strikes));
    if (strikes)
        HX_TRY(pause_call(call, nrand48(call->faults->random) % MAX_DELAY_MS + 1));
    HX_TRY(draw(call, drop, &strikes));
    if (strikes)
        HX_TRY(hold(call, drop));
    HX_TRY(draw(call, BREAK, &strikes));
    return strikes ? HX_FAIL(HX_UNAVAILABLE, "HX_FAULTS broke the call") : HX_OK;
}

static hx_status cross_network(hx_call *call, network_fault drop)
{
    hx_status status = disturb(call, drop);
    if (status != HX_OK)
        call->faults->ops->cancel(call);
    return status;
}

static hx_status send_message(hx_call *call, hx_span head, const hx_span *body, size_t body_count, hx_refcount *refs)
{
    HX_TRY(cross_network(call, DROP_REQUESTS));
    return call->faults->ops->send(call, head, body, body_count, refs);
}

static hx_status end_sending(hx_call *call)
{
    if (!hx_grpc_call_of(call)->sent_last)
        HX_TRY(cross_network(call, DROP_REQUESTS));
    return call->faults->ops->end_sending(call);
}

static hx_status receive_message(hx_call *call, const hx_span **spans_out, size_t *count_out)
{
    HX_TRY(call->faults->ops->receive(call, spans_out, count_out));
    return cross_network(call, DROP_RESPONSES);
}

static void free_call(hx_call *call)
{
    hx_faults *faults = call->faults;
    faults->ops->free(call);
    free(faults->received);
    free(faults);
}

void hx_faults_wrap(hx_call *call)
{
    const char *path = call->checked ? getenv("HX_FAULTS") : NULL; /* etcd's calls are not checked */
    if (!path || !(call->faults = malloc(sizeof *call->faults)))
        return;
    int64_t seed = hx_now_ns();
    *call->faults = (hx_faults){call->ops, *call->ops, path, .random = {seed >> 32, seed >> 16, seed}};
    hx_call_ops *wrapped = &call->faults->wrapped;
    wrapped->send = send_message;
    wrapped->receive = receive_message;
    wrapped->free = free_call;
    wrapped->end_sending = end_sending;
    call->ops = wrapped;
}

/* ---- Blocks */

static void free_damaged(hx_refcount *refs)
{
    free(HX_CONTAINER(refs, damaged_data, refs));
}

static void flip_bit(hx_faults *faults, uint8_t *bytes, size_t size)
{
    size_t bit = (size_t)nrand48(faults->random) % (8 * size);
    bytes[bit / 8] ^= 1 << bit % 8;
}

/* NULL if these bytes get through. */
static hx_status damage(const hx_call *call, hx_cursor data, damaged_data **copy_out)
{
    bool strikes = false;
    *copy_out = NULL;
    if (data.size)
        HX_TRY(draw(call, FLIP, &strikes));
    if (!strikes)
        return HX_OK;
    damaged_data *copy = malloc(sizeof *copy + data.size);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    *copy = (damaged_data){{1, free_damaged}, {copy->bytes, data.size}};
    for (uint8_t *next = copy->bytes; data.size;) {
        hx_span piece = hx_cursor_take(&data, SIZE_MAX);
        next = mempcpy(next, piece.bytes, piece.size);
    }
    flip_bit(call->faults, copy->bytes, copy->span.size);
    *copy_out = copy;
    return HX_OK;
}

static hx_status send_data(hx_call *call, const hx_outgoing *data)
{
    damaged_data *copy;
    HX_TRY(damage(call, hx_cursor_over(data->spans, data->span_count), &copy));
    if (!copy)
        return hx_transport_of(call)->send(call, data);
    hx_status status =
        hx_transport_of(call)->send(call, &(hx_outgoing){&copy->span, 1, data->size, data->checksum, &copy->refs});
    hx_refcount_drop(&copy->refs);
    return status;
}

static hx_status receive(hx_call *call, const ProtobufCMessageDescriptor *type, hx_incoming *incoming_out)
{
    hx_faults *faults = call->faults;
    HX_TRY(hx_transport_of(call)->receive(call, type, incoming_out));
    free(faults->received);
    HX_TRY(damage(call, incoming_out->data, &faults->received));
    if (faults->received)
        incoming_out->data = hx_cursor_over(&faults->received->span, 1);
    return HX_OK;
}

static hx_status read_data(hx_call *call, size_t size, void *place, hx_cursor *data_out)
{
    bool strikes;
    HX_TRY(hx_transport_of(call)->read(call, size, place, data_out));
    HX_TRY(draw(call, FLIP, &strikes));
    if (strikes)
        flip_bit(call->faults, (uint8_t *)data_out->span->bytes, size);
    return HX_OK;
}

const hx_transport hx_faulty_transport = {.send = send_data, .receive = receive, .read = read_data};
