/* The index's own thread, for what is too slow to do on a caller's: it backs the table's memory ahead of its use, and
 * removes the blocks of deleted namespaces. */
#ifndef HX_KVSTORE_INDEX_UPKEEP_H
#define HX_KVSTORE_INDEX_UPKEEP_H

#include "kvstore/index/block.h"

/* ---- Without the lock. The last two take NULL, and may be repeated. */

hx_status hx_upkeep_start(hx_index *index);
void hx_upkeep_stop(hx_index *index);
/* At the close, when nothing is pinned and before the disk closes: frees the copies in memory. */
void hx_upkeep_drop_copies(hx_index *index);

/* ---- With the lock */

/* In the same hold as the removal of its last name. Nobody finds its blocks from then on. */
void hx_upkeep_delete_namespace(hx_index *index, const hx_namespace *space);
/* Until all such blocks have gone. False at the deadline. */
bool hx_upkeep_await_sweep(hx_index *index, int64_t deadline_ns);

#endif
