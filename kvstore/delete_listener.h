/* Carries a store's deletes to copies of its blocks that lie under other keys, there or in other stores. A copy is
 * *marked* with its original's key (see hx_sequence_append_marked), so a delete needs no tokens to find it. Any thread,
 * without the store's lock. */
#ifndef HX_KVSTORE_DELETE_LISTENER_H
#define HX_KVSTORE_DELETE_LISTENER_H

#include "kvstore/schema/deletion.h"
#include "kvstore/store.h"

struct hx_delete_listener {
    /* Called by the thread that deletes, which may be the store's own, from its opening on. A failure fails the
     * delete, and leaves it so that it can be repeated. */
    hx_status (*tell)(hx_delete_listener *self, hx_store *store, const hx_deletion *deletion, int64_t deadline_ns);
};

/* Deletes the copies in the namespace that has this digest, as hx_chain_delete does, but tells no delete listener. */
hx_status hx_store_delete_marked(hx_store *store, const hx_key *digest, const hx_deletion *deletion,
                                 int64_t deadline_ns);

#endif
