/* The UCX links of a channel and of a listener. A link is set up by a gRPC call of its own, and lasts as long as that.
 * It serves one call at a time, and one that is given back unfit for another is closed. Any thread. */
#ifndef HX_RPC_TRANSPORT_UCX_LINKS_H
#define HX_RPC_TRANSPORT_UCX_LINKS_H

#include "rpc/transport/core.h"
#include "rpc/transport/ucx/ucx.h"

enum { HX_UCX_ID_BYTES = 16 };

typedef struct hx_ucx_links {
    hx_lock lock; /* guards all below, and the links' places and states */
    hx_wait_queue changed;
    hx_link all;
    size_t count;
    int64_t retry_ns; /* a channel's, after a link could not be made; 0 while all is well */
} hx_ucx_links;

typedef struct hx_shared_link {
    hx_ucx_link *link;
    uint8_t id[HX_UCX_ID_BYTES];

    /* The list's own. */
    hx_link place;
    hx_ucx_links *list;
    hx_grpc_call *call;
    const void *owner;
    bool is_free;
    int64_t freed_ns;
} hx_shared_link;

void hx_ucx_links_init(hx_ucx_links *links);
/* A channel's are closed. A listener's close by themselves once their calls are cancelled, and this waits for that. */
void hx_ucx_links_close(hx_ucx_links *links);

/* For a client's call, within whose limits it may make a link. NULL if it gets none. */
hx_shared_link *hx_ucx_links_take(hx_grpc_call *call);
/* For a server's call. NULL unless `owner` has a link of this id that is free. */
hx_shared_link *hx_ucx_links_find(const hx_grpc_call *call, const uint8_t id[HX_UCX_ID_BYTES], const void *owner);
/* Unless `is_fit`, the link is broken on return. */
void hx_ucx_links_give_back(hx_shared_link *shared, bool is_fit);

#endif
