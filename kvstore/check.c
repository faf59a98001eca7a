#include "kvstore/check.h"

#include "kvstore/context/contexts.h"
#include "kvstore/private.h"

hx_status hx_store_check(const char *const *data_dirs, bool rebuild_index, const hx_inspector *inspector,
                         hx_check_totals *totals_out)
{
    hx_store_options options = {.disk_bytes = hx_store_default_disk_bytes(data_dirs), .inspector = inspector};
    for (size_t i = 0; i < HX_MAX_DRIVES && data_dirs[i]; i++)
        options.data_dirs[i] = data_dirs[i];
    hx_store *store;
    HX_TRY(hx_store_open(&options, &store));
    hx_lock_acquire(&store->lock);
    hx_status status = hx_disk_verify(store->disk, rebuild_index, totals_out);
    if (status == HX_OK) {
        totals_out->namespaces = store->names.count;
        totals_out->contexts = hx_contexts_verify(store->contexts);
    }
    hx_lock_release(&store->lock);
    hx_store_close(store);
    return status;
}
