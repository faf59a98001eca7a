#include "rpc/events/history.h"

#include "base/arith.h"

#include <endian.h>
#include <string.h>

#define END_OF_REPLAY UINT64_MAX /* -1, with an empty batch */
enum { MAX_IDENTITY_BYTES = 255 };

static zmq_msg_t *batch_at(hx_event_history *history, uint64_t sequence)
{
    return &history->batches[sequence % HX_HISTORY_BATCHES];
}

static void forget_oldest(hx_event_history *history)
{
    zmq_msg_t *oldest = batch_at(history, history->first++);
    history->bytes -= zmq_msg_size(oldest);
    zmq_msg_close(oldest);
}

bool hx_event_history_add(hx_event_history *history, hx_span batch)
{
    while (history->end - history->first == HX_HISTORY_BATCHES ||
           (history->bytes && history->bytes + batch.size > HX_HISTORY_BYTES))
        forget_oldest(history);
    if (zmq_msg_init_size(batch_at(history, history->end), batch.size) != 0)
        return false;
    memcpy(zmq_msg_data(batch_at(history, history->end++)), batch.bytes, batch.size);
    history->bytes += batch.size;
    return true;
}

void hx_event_history_clear(hx_event_history *history)
{
    while (history->first < history->end)
        forget_oldest(history);
    history->first = history->end = 0;
}

/* The frames before a batch. */
static bool send_head(void *socket, const hx_span *head, size_t head_count, uint64_t sequence)
{
    /* ZeroMQ takes all of a message's frames once it has taken the first. */
    for (size_t i = 0; i < head_count; i++)
        if (zmq_send(socket, head[i].bytes, head[i].size, ZMQ_SNDMORE | ZMQ_DONTWAIT) < 0)
            return false;
    zmq_send(socket, &(uint64_t){htobe64(sequence)}, sizeof sequence, ZMQ_SNDMORE | ZMQ_DONTWAIT);
    return true;
}

static bool send_bytes(void *socket, const hx_span *head, size_t head_count, uint64_t sequence, hx_span batch)
{
    return send_head(socket, head, head_count, sequence) &&
           zmq_send(socket, batch.bytes, batch.size, ZMQ_DONTWAIT) >= 0;
}

bool hx_event_history_send(hx_event_history *history, void *socket, const hx_span *head, size_t head_count,
                           uint64_t sequence)
{
    if (!send_head(socket, head, head_count, sequence))
        return false;
    zmq_msg_t batch;
    zmq_msg_init(&batch);
    zmq_msg_copy(&batch, batch_at(history, sequence)); /* which shares the bytes */
    zmq_msg_send(&batch, socket, ZMQ_DONTWAIT);
    zmq_msg_close(&batch);
    return true;
}

static bool has_more(void *socket)
{
    int more = 0;
    return zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more}) == 0 && more;
}

hx_event_replay_result hx_event_history_replay(hx_event_history *history, void *router, hx_span topic, hx_span padding)
{
    uint8_t identity[MAX_IDENTITY_BYTES];
    uint64_t wanted = 0;
    int identity_bytes = zmq_recv(router, identity, sizeof identity, ZMQ_DONTWAIT), frames = 0, last_bytes = 0;
    for (; identity_bytes >= 0 && last_bytes >= 0 && has_more(router); frames++)
        last_bytes = zmq_recv(router, &wanted, sizeof wanted, ZMQ_DONTWAIT);
    if (frames != 2 || last_bytes != sizeof wanted)
        return HX_REPLAY_COMPLETE;
    wanted = be64toh(wanted);
    const hx_span sender = {identity, HX_MIN((size_t)identity_bytes, sizeof identity)}, empty = {identity, 0};
    const hx_span head[] = {sender, empty, topic}, last_head[] = {sender, empty, empty};
    uint64_t gone = history->first - HX_MIN(wanted, history->first);
    bool sending = gone <= HX_MAX_PADDING_BATCHES;
    for (uint64_t next = wanted; sending && next < history->end; next++)
        sending = next < history->first ? send_bytes(router, head, HX_COUNT(head), next, padding)
                                        : hx_event_history_send(history, router, head, HX_COUNT(head), next);
    send_bytes(router, last_head, HX_COUNT(last_head), END_OF_REPLAY, empty);
    return gone > HX_MAX_PADDING_BATCHES ? HX_REPLAY_TOO_OLD : gone ? HX_REPLAY_PADDED : HX_REPLAY_COMPLETE;
}
