/* A store's event logs (kvstore/events/event_log.h). Each observes the blocks of one namespace, and keeps them in a
 * tree. */
#ifndef HX_KVSTORE_EVENTS_BLOCK_TREE_H
#define HX_KVSTORE_EVENTS_BLOCK_TREE_H

#include "base/wait_queue.h"
#include "kvstore/events/event_log.h"
#include "kvstore/index/block.h"

typedef struct hx_event_logs hx_event_logs;

/* Without the lock: before recovery, and before the names are freed. It borrows its arguments. The close takes NULL. */
hx_status hx_event_logs_open(const hx_store_options *options, hx_lock *lock, const hx_index *index,
                             hx_event_logs **logs_out);
void hx_event_logs_close(hx_event_logs *logs);
hx_event_log *hx_event_logs_at(hx_event_logs *logs, size_t number);

/* With the lock, as names come and go. A log follows a name, which need not exist yet. */
void hx_event_logs_attach(hx_event_logs *logs, const hx_name *name);
void hx_event_logs_detach(hx_event_logs *logs, const hx_name *name);

#endif
