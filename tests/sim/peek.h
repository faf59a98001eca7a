/* All that the simulator needs from inside the store. Without the store's lock. */
#ifndef HX_TESTS_SIM_PEEK_H
#define HX_TESTS_SIM_PEEK_H

#include "kvstore/store.h"

/* Nothing public says which blocks were evicted. */
bool peek_is_kept_on_disk(hx_store *owner, const hx_chain *chain, size_t depth);
/* Slices that are still alone hold pins, which are no leak. */
void peek_drop_lone_slices(hx_store *owner);

#endif
