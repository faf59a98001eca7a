/* The thread that fills named contexts' memory tiers after a start, and deletes those that expire. Call these without
 * the store's lock. */
#ifndef HX_KVSTORE_CONTEXT_CONTEXT_THREAD_H
#define HX_KVSTORE_CONTEXT_CONTEXT_THREAD_H

#include "kvstore/context/named_context.h"

/* Does nothing without a disk, or in a store that is not served. */
hx_status hx_context_thread_start(hx_contexts *contexts);
/* Takes NULL. */
void hx_context_thread_stop(hx_contexts *contexts);

#endif
