/* One collective among host streams. Ranks share an address space, so each reads its peers' buffers between two
 * barriers. In an all-to-all that overlaps they only announce themselves, and a delivery thread copies the bytes.
 * Members in other processes are left to gpu/host/cross_process.h. */
#ifndef HX_GPU_HOST_EXCHANGE_H
#define HX_GPU_HOST_EXCHANGE_H

#include "base/worker.h"
#include "gpu/host/cross_process.h"

#include <stdatomic.h>

typedef struct hx_exchange hx_exchange;

/* A stream's side of its collectives. Zeroed is ready for use. */
typedef struct hx_exchange_port {
    hx_exchange *in_flight; /* the latest that overlaps */
    /* For those in which this stream is this process's first member: */
    hx_cross_process cross_process;
    hx_worker *delivery_thread; /* sleeps unless it has work */
    atomic_uint undelivered;
    atomic_bool slow; /* the last crossing took longer than waking the delivery thread does */
} hx_exchange_port;

hx_status hx_exchange_create(const hx_collective *collective, hx_exchange_port *first, hx_exchange **exchange_out);
/* Does one member's part, on its stream's thread. The exchange frees itself. */
void hx_exchange_run(hx_exchange *exchange, uint32_t rank, hx_exchange_port *own);
/* After the stream's thread has ended. */
void hx_exchange_port_close(hx_exchange_port *port);

#endif
