/* What the files of the etcd client share. Nothing outside this folder includes it. */
#ifndef HX_CLUSTER_ETCD_CLIENT_H
#define HX_CLUSTER_ETCD_CLIENT_H

#include "base/worker.h"
#include "cluster/etcd/copy.h"
#include "cluster/etcd/endpoints.h"

enum { HX_ETCD_FIRST_PAUSE_MS = 50, HX_ETCD_LONGEST_PAUSE_MS = 500 };

struct hx_etcd {
    hx_job notice; /* calls `on_change` on the notifier's thread, so that a slow caller holds up no renewal */
    hx_worker *notifier;
    hx_etcd_options options; /* without its texts */
    char *root;
    hx_endpoints *endpoints;
    pthread_t threads[2];
    size_t thread_count;

    atomic_bool is_up, notice_is_posted;
    atomic_bool must_list; /* the mirror may not lead up to what etcd has now */
    atomic_bool must_announce;
    atomic_bool is_refused;   /* by `check_listing` */
    atomic_bool is_displaced; /* another node has the announced key */
    _Atomic int64_t lease, dead_lease;
    _Atomic int64_t heard_ns, listings;
    hx_etcd_copy copy; /* the watch's thread's */

    pthread_mutex_t announcing; /* guards the next, and is held while it is put, so that the last value stays */
    hx_etcd_change announcement;

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t mirror_moved, keeper_called;
    hx_mirror mirror;       /* only the watch's thread changes it */
    int64_t saved_revision; /* up to which the copy has been seen to */
    bool is_checked;        /* etcd still has the data that the mirror came from */
    bool renewal_is_due, closing;
};

/* client.c */
void hx_etcd_notify(hx_etcd *etcd);

/* keys.c. A key with its root, or an end of a range of them. */
typedef struct hx_whole_key {
    uint8_t bytes[HX_ETCD_KEY_BYTES];
    size_t size;
} hx_whole_key;

hx_status hx_etcd_prefix_range(const hx_etcd *etcd, const char *prefix, hx_whole_key *first_out, hx_whole_key *end_out);
/* A linearizable read, in pages of one revision. */
hx_status hx_etcd_fetch(hx_etcd *etcd, const hx_etcd_query *query, int64_t limit_ms, hx_mirror *found_out);

static inline ProtobufCBinaryData hx_whole_key_data(hx_whole_key *key)
{
    return (ProtobufCBinaryData){key->size, key->bytes};
}

/* watch.c */
hx_status hx_etcd_list_all(hx_etcd *etcd);
void *hx_etcd_keep_mirror(void *argument);
/* Waits a little, if etcd may have lost its data, for the check of that. */
hx_status hx_etcd_await_check(hx_etcd *etcd);
/* Waits a little for the mirror to have this revision. */
void hx_etcd_await_mirror(hx_etcd *etcd, int64_t revision);

/* lease.c */
hx_status hx_etcd_grant(hx_etcd *etcd);
void *hx_etcd_keep_lease(void *argument);
/* Has the lease renewed now, which finds out whether etcd is up and moves to an endpoint that is. */
void hx_etcd_check_soon(hx_etcd *etcd);
void hx_etcd_revoke(hx_etcd *etcd);

#endif
