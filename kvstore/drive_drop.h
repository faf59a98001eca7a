/* Gives up what a stopped store has lost: drives that are missing, and files that are missing or short on the others. A
 * start refuses such a store, since they may yet come back. */
#ifndef HX_KVSTORE_DRIVE_DROP_H
#define HX_KVSTORE_DRIVE_DROP_H

#include "kvstore/check.h"

typedef struct hx_loss {
    uint32_t drives, remaining_drives;
    bool everything; /* the catalog's drive is among them, so nothing below is known */
    uint64_t contexts, kept_contexts;
    uint64_t blocks, bytes; /* that the catalog lists; blocks that follow them in a context are of no use either */
} hx_loss;

/* `data_dirs` is as in hx_store_options, and holds the drives that remain. Changes nothing, and tells the inspector of
 * each named context that would be lost. */
hx_status hx_store_list_loss(const char *const *data_dirs, const hx_inspector *inspector, hx_loss *loss_out);
/* Makes that loss final, and removes those contexts. After a crash it can be repeated. */
hx_status hx_store_drop_lost(const char *const *data_dirs);

#endif
