/* What the other processes of a world run in place of a scheduler. It borrows the forward pass and the store, and takes
 * over the calling thread. */
#ifndef HX_ENGINE_DIST_FOLLOWER_H
#define HX_ENGINE_DIST_FOLLOWER_H

#include "engine/exec/forward.h"

/* Does what the leader's scheduler commands, on this thread, until that closes or the world fails. */
hx_status hx_follow(hx_forward *forward, hx_store *store);

#endif
