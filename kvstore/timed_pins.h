/* Keeps prompts cached for a time, for callers who ask for that. Unlike a named context, such a pin has no name and no
 * file, so it ends with the process. Its blocks stay as ordinary cache when it expires, and it never stands in the way
 * of a delete. docs/guides/serving.md states the limits. Any thread but a fiber, without the store's lock. */
#ifndef HX_KVSTORE_TIMED_PINS_H
#define HX_KVSTORE_TIMED_PINS_H

#include "kvstore/store.h"

typedef struct hx_timed_pins hx_timed_pins;

/* Borrows the store. */
hx_status hx_timed_pins_open(hx_store *store, hx_timed_pins **pins_out);
/* Releases them all. Takes NULL. */
void hx_timed_pins_close(hx_timed_pins *pins);

/* Pins the chain's blocks in the lowest tier, whether they have arrived or not. HX_NO_SPACE if its tenant's timed pins
 * would then be over their limits; those that were taken earlier are never given up for it. */
hx_status hx_timed_pins_add(hx_timed_pins *pins, const hx_chain *chain, int64_t ttl_ms);

#endif
