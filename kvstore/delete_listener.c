#include "kvstore/delete_listener.h"

#include "kvstore/private.h"
#include "kvstore/transfer/deletion.h"

#include <stdlib.h>

hx_status hx_store_delete_marked(hx_store *store, const hx_key *digest, const hx_deletion *deletion,
                                 int64_t deadline_ns)
{
    hx_key *keys = malloc((deletion->count + 1) * sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < deletion->count; i++)
        keys[i] = hx_key_of_mark(digest, &deletion->keys[i]);
    hx_status status = HX_OK;
    hx_lock_acquire(&store->lock);
    hx_namespace *space = hx_namespace_with_digest(&store->names, digest);
    if (space) {
        hx_delete_set set = {
            hx_namespace_hold(space), keys, {0, (uint32_t)deletion->count}, .scattered = true, .silent = true};
        status = deletion->everything
                     ? hx_delete_unpinned(store->transfers, space, deletion->purge, true, deadline_ns)
                     : hx_delete_blocks(store->transfers, &set, deletion->purge, deadline_ns, &(size_t){0});
        hx_namespace_release(space);
    }
    hx_lock_release(&store->lock);
    free(keys);
    return status;
}
