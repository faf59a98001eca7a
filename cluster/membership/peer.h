/* Calls to one other member, or to this node's own server. Any thread. */
#ifndef HX_CLUSTER_MEMBERSHIP_PEER_H
#define HX_CLUSTER_MEMBERSHIP_PEER_H

#include "cluster/state.h"

typedef struct hx_peer {
    atomic_size_t users;
    hx_cluster *cluster;
    uint64_t id;
    hx_address_text address;
    hx_channel *channel;
    hx_channel *put_channel; /* for puts, which wait for its disk */
    /* Its last call broke or stalled. Others are asked in its place, until it answers in the background. */
    atomic_bool suspect;
} hx_peer;

hx_status hx_peer_open(hx_cluster *cluster, uint64_t id, const char *address, hx_peer **peer_out);
void hx_peer_release(hx_peer *peer);

/* Takes note of a call's result, names the peer in a failure's text, and returns the status. */
hx_status hx_peer_judge(hx_peer *peer, hx_status status);
/* Reads a call's responses to its end. The caller frees the last, which is the result. */
hx_status hx_peer_conclude(hx_call *call, const ProtobufCMessageDescriptor *type, void *response_out);
/* A whole call with one request, judged. */
hx_status hx_peer_ask(hx_peer *peer, const char *method, const ProtobufCMessage *request,
                      const ProtobufCMessageDescriptor *type, int64_t deadline_ns, void *response_out);

/* NULL, with an error text, if it does not answer. The tracker hears of the deletes that it knows. */
Helixkv__Internal__DescribeResponse *hx_peer_describe(hx_peer *peer);

/* Runs `step` for each index on a few threads, so that slow peers are waited for side by side. */
void hx_for_each_peer(size_t count, void (*step)(void *context, size_t index), void *context);

#endif
