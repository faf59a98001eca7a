/* Calls to one other member, or to this node's own server. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_PEER_H
#define HX_CLUSTER_MEMBERSHIP_PEER_H

#include "cluster/membership/delete_tracker.h"

/* What all of a node's peers share. It must outlive them. */
typedef struct hx_peer_settings {
    const hx_node *node;
    hx_delete_tracker *tracker;
    hx_credentials credentials; /* its texts are borrowed */
    bool stays_local;           /* no member beyond loopback is dialled, as the secret would go there in the clear */
    hx_transport_settings transports;
    hx_counter failures;
} hx_peer_settings;

typedef struct hx_peer {
    atomic_size_t users;
    hx_peer_settings *settings;
    uint64_t id;
    hx_address_text address;
    hx_channel *channel;
    hx_channel *put_channel; /* for puts, which wait for its disk */
    /* Its last call broke or stalled. Others are asked in its place, until it answers in the background. */
    atomic_bool suspect;
    /* It was silent for longer than a reader with a short deadline could wait. Only such readers pass over it, until it
     * answers in the background or becomes a suspect. */
    atomic_bool late;
} hx_peer;

hx_status hx_peer_open(hx_peer_settings *settings, uint64_t id, const char *address, hx_peer **peer_out);
void hx_peer_release(hx_peer *peer);

/* Takes note of a call's result, names the peer in a failure's text, and returns the status. A call that failed at
 * the caller's own deadline says nothing of the member. */
hx_status hx_peer_note_result(hx_peer *peer, hx_status status, int64_t deadline_ns);
/* For a call that was given less than the peer timeout. Whether it ran out of time, which makes the member late. */
bool hx_peer_note_lateness(hx_peer *peer, hx_status status);
/* Reads a call's responses to its end. The caller frees the last, which is the result. */
hx_status hx_peer_receive_result(hx_call *call, const ProtobufCMessageDescriptor *type, void *response_out);
/* A whole call with one request, whose result is noted. */
hx_status hx_peer_ask(hx_peer *peer, const char *method, const ProtobufCMessage *request,
                      const ProtobufCMessageDescriptor *type, int64_t deadline_ns, void *response_out);

/* NULL, with an error text, if it does not answer. The delete tracker learns what the member knows. */
Helixkv__Internal__DescribeResponse *hx_peer_describe(hx_peer *peer);

/* Runs `step` for each index on a few threads, so that slow peers are waited for side by side. */
void hx_for_each_peer(size_t count, void (*step)(void *context, size_t index), void *context);

#endif
