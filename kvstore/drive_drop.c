#include "kvstore/drive_drop.h"

#include "kvstore/context/contexts.h"
#include "kvstore/private.h"
#include "kvstore/segment/data_dirs.h"

#include <stdlib.h>

static hx_status recover_remaining(const hx_data_dirs *dirs, uint32_t count, const hx_inspector *inspector,
                                   hx_loss *loss)
{
    hx_store_options options = {.inspector = inspector, .drops_missing = true};
    for (uint32_t i = 0; i < count; i++)
        options.data_dirs[i] = dirs->items[i].path.text;
    options.disk_bytes = hx_store_default_disk_bytes(options.data_dirs);
    hx_store *store;
    HX_TRY(hx_store_open(&options, &store));
    hx_lock_acquire(&store->lock);
    hx_status status = hx_contexts_drop_short(store->contexts, &loss->contexts, &loss->kept_contexts);
    loss->blocks = store->counters.disk.lost_blocks;
    loss->bytes = store->counters.disk.lost_bytes;
    hx_lock_release(&store->lock);
    hx_store_close(store);
    return status;
}

/* With an inspector, in memory only. */
static hx_status drop(const char *const *data_dirs, const hx_inspector *inspector, hx_loss *loss_out)
{
    hx_store_options options = {.inspector = inspector, .drops_missing = true};
    for (size_t i = 0; i < HX_MAX_DRIVES && data_dirs[i]; i++)
        options.data_dirs[i] = data_dirs[i];
    hx_data_dirs *dirs = calloc(1, sizeof *dirs);
    if (!dirs)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_data_dirs_claim(&options, dirs);
    hx_loss loss = {.drives = dirs->missing, .remaining_drives = dirs->count, .everything = dirs->items[0].number > 0};
    if (status == HX_OK && loss.everything && !inspector)
        status = hx_data_dirs_erase(dirs);
    hx_data_dirs_release(dirs);
    if (status == HX_OK && !loss.everything)
        status = recover_remaining(dirs, loss.remaining_drives, inspector, &loss);
    free(dirs);
    if (status == HX_OK)
        *loss_out = loss;
    return status;
}

hx_status hx_store_list_loss(const char *const *data_dirs, const hx_inspector *inspector, hx_loss *loss_out)
{
    return drop(data_dirs, inspector, loss_out);
}

hx_status hx_store_drop_lost(const char *const *data_dirs)
{
    return drop(data_dirs, NULL, &(hx_loss){0});
}
