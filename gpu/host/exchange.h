/* One collective among host streams. Ranks share an address space, so each reads its peers' buffers between two
 * barriers. */
#ifndef HX_GPU_HOST_EXCHANGE_H
#define HX_GPU_HOST_EXCHANGE_H

#include "gpu/backend.h"
#include "gpu/host/signal.h"

typedef struct hx_exchange {
    hx_collective collective;
    hx_signal arrivals;
    atomic_uint holders; /* members that have not yet finished */
    hx_member members[];
} hx_exchange;

/* NULL when out of memory. */
hx_exchange *hx_exchange_create(const hx_collective *collective);
/* Does one member's part, once all have arrived. The last to finish frees the exchange. */
void hx_exchange_run(hx_exchange *exchange, uint32_t rank);

#endif
