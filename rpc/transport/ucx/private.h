/* What a link needs of its hx_ucx. */
#ifndef HX_RPC_TRANSPORT_UCX_PRIVATE_H
#define HX_RPC_TRANSPORT_UCX_PRIVATE_H

#include "base/list.h"
#include "rpc/transport/ucx/library.h"
#include "rpc/transport/ucx/ucx.h"

#include <pthread.h>

struct hx_ucx {
    hx_ucx_devices devices;
    ucp_context_h contexts[HX_MAX_NIC_GROUPS];
    pthread_t thread;
    pthread_mutex_t mutex; /* guards all below. Under it, a link's mutex is only ever tried. */
    pthread_cond_t changed;
    hx_link busy_links;
    bool stopping;
};

/* For the thread, under the mutex: advances each of `busy_links` that nobody is using, and removes those that are idle.
 */
void hx_ucx_advance_busy_links(hx_ucx *ucx);

#endif
