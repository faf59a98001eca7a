/* A publisher's latest batches, numbered, kept for sending and for replay. Its thread only. */
#ifndef HX_RPC_EVENTS_HISTORY_H
#define HX_RPC_EVENTS_HISTORY_H

#include "rpc/transport/span.h"

#include <stdbool.h>
#include <zmq.h>

enum { HX_HISTORY_BATCHES = 8192, HX_HISTORY_BYTES = 32 << 20, HX_MAX_PADDING_BATCHES = 2048 };

typedef struct hx_event_history {
    uint64_t first, end; /* sequence numbers */
    size_t bytes;
    zmq_msg_t batches[HX_HISTORY_BATCHES];
} hx_event_history;

/* Copies it, and forgets the oldest as needed. False when out of memory. */
bool hx_event_history_add(hx_event_history *history, hx_span batch);
/* The next batch is number 0. */
void hx_event_history_clear(hx_event_history *history);

/* Sends the frames `head`, the sequence number and that batch, without waiting. False if the socket took nothing. */
bool hx_event_history_send(hx_event_history *history, void *socket, const hx_span *head, size_t head_count,
                           uint64_t sequence);

/* llm-d takes a replay only if it has every number that was asked for, and ignores the live batches until one has. */
typedef enum hx_event_replay_result {
    HX_REPLAY_COMPLETE, /* or there was no request */
    HX_REPLAY_PADDED,   /* batches that clear the router's view stood in for those that are gone */
    HX_REPLAY_TOO_OLD,  /* too many are gone for that, and nothing was replayed */
} hx_event_replay_result;

/* Answers one request on a ROUTER socket, if there is one. */
hx_event_replay_result hx_event_history_replay(hx_event_history *history, void *router, hx_span topic, hx_span padding);

#endif
