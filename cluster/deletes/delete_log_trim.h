/* Keeping the log of deletes short. One thread. */
#ifndef HX_CLUSTER_DELETES_DELETE_LOG_TRIM_H
#define HX_CLUSTER_DELETES_DELETE_LOG_TRIM_H

#include "cluster/deletes/deletes.h"

/* Once the log is long, tells in etcd which deletes this member has applied. If it `leads`, it also removes the entries
 * that nobody needs, or that there is no room for. */
hx_status hx_delete_log_trim(hx_pool_deletes *deletes, bool leads);

#endif
