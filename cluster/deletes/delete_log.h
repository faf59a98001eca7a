/* What each delete removed, kept in etcd by the transaction that counts it. So a member can learn any delete that it
 * missed, whatever has become of its sender. An entry holds keys, encrypted, and no tokens. Any thread. */
#ifndef HX_CLUSTER_DELETES_DELETE_LOG_H
#define HX_CLUSTER_DELETES_DELETE_LOG_H

#include "cluster/deletes/deletes.h"

/* The most that an entry may list, for a purge's two to fit a transaction. */
enum { HX_DELETE_LOG_BLOCKS = 8192 };

/* Numbers the request, and removes the key of the first of at most two conditions. HX_EXISTS if one does not hold. */
hx_status hx_delete_log_append(hx_pool_deletes *deletes, const char *change, const hx_etcd_condition *conditions,
                               size_t condition_count, int64_t deadline_ns, Helixkv__Internal__ForgetRequest *request);

typedef struct hx_delete_id {
    const char *tenant;
    bool purges; /* the number is that of a purge */
    uint64_t number;
} hx_delete_id;

/* `*request_out` is NULL if the log lacks it. The caller frees the message. */
hx_status hx_delete_log_read(hx_pool_deletes *deletes, hx_delete_id id, hx_freshness freshness,
                             Helixkv__Internal__ForgetRequest **request_out);
/* Asks a few other members, as one must that cannot reach etcd. NULL if none has it. */
Helixkv__Internal__ForgetRequest *hx_delete_log_recall(hx_pool_deletes *deletes, hx_delete_id id,
                                                       bool *all_answered_out);
/* Sends a RecallResponse. */
hx_status hx_delete_log_serve(hx_pool_deletes *deletes, hx_call *call, const Helixkv__Internal__RecallRequest *request);

#endif
