/* Finds the named contexts at the start, and has the thread that then fills their memory tiers and deletes those that
 * expire. */
#ifndef HX_KVSTORE_CONTEXT_CONTEXT_THREAD_H
#define HX_KVSTORE_CONTEXT_CONTEXT_THREAD_H

#include "kvstore/state.h"

/* With the lock, once the namespaces are known and before any block is. */
hx_status hx_contexts_load(hx_store *store, const char *data_dir);
/* Whether the directory has a file of one. Needs no lock. */
bool hx_contexts_exist(const char *data_dir);
/* For kvstore/drive_drop.h: tells the store's inspector of a context that is lost, or without one removes its file. */
hx_status hx_context_give_up(hx_store *store, const char *path, const char *tenant, const char *name);

/* These are called without the lock, and do nothing where no contexts were loaded. */
hx_status hx_context_thread_start(hx_store *store);
void hx_context_thread_stop(hx_store *store);
void hx_contexts_close(hx_store *store);

#endif
