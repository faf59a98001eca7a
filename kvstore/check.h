/* Verifies the data directories of a store that is not running. It recovers them as a start would, but in memory only,
 * and then reads everything that they hold. */
#ifndef HX_KVSTORE_CHECK_H
#define HX_KVSTORE_CHECK_H

#include "kvstore/segment/verify.h"
#include "kvstore/store.h"

/* `data_dirs` is as in hx_store_options. Damage is not a failure, unless it keeps the store from opening. It changes
 * nothing, except that `rebuild_index` replaces the index rather than verifying it. */
hx_status hx_store_check(const char *const *data_dirs, bool rebuild_index, const hx_inspector *inspector,
                         hx_check_totals *totals_out);

#endif
