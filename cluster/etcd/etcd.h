/* A pool's keys in etcd: reads, transactions, a lease, and a mirror of every key that a watch keeps current, so that
 * reads can go on while etcd is down. Keys are texts, and are given without the root. Any thread. */
#ifndef HX_CLUSTER_ETCD_ETCD_H
#define HX_CLUSTER_ETCD_ETCD_H

#include "rpc/transport/credentials.h"
#include "rpc/transport/span.h"

typedef struct hx_etcd hx_etcd;

typedef struct hx_etcd_entry {
    char *key;
    hx_span value;    /* a NUL follows it */
    int64_t version;  /* counts the key's puts since it was created */
    int64_t revision; /* of the last one */
    int64_t lease;    /* or 0 */
} hx_etcd_entry;

typedef struct hx_etcd_list {
    hx_etcd_entry *entries; /* sorted by key */
    size_t count;
    int64_t revision; /* it has every change up to this one */
} hx_etcd_list;

/* NULL if the list lacks it. */
const hx_etcd_entry *hx_etcd_list_find(const hx_etcd_list *list, const char *key);
/* The keys with this prefix. It borrows them. */
hx_etcd_list hx_etcd_list_part(const hx_etcd_list *list, const char *prefix);
/* Adds or replaces a key, which it copies with its value. */
hx_status hx_etcd_list_put(hx_etcd_list *list, const char *key, hx_span value);
/* Takes a zeroed list. */
void hx_etcd_list_free(hx_etcd_list *list);

typedef struct hx_etcd_options {
    const char *endpoints;             /* HOST:PORT, with or without http:// or https://, and commas between */
    const hx_credentials *credentials; /* borrowed */
    const char *root;
    int64_t timeout_ms; /* for one endpoint's answer */
    int64_t lease_s;
    /* After the mirror has changed, or etcd has come back. It runs on a thread of its own with no lock held,
     * one call for any number of changes, and perhaps before hx_etcd_open returns, but after it has set `*etcd_out`. */
    void (*on_change)(void *context);
    void *context;
    const char *user, *password; /* borrowed; NULL for none */
    const char *copy_path;       /* borrowed; a file that keeps the mirror's keys that have no lease, or NULL */
    /* May be NULL. Whenever etcd may have lost its data, this decides whether what it now holds may replace the mirror,
     * and until then only this function's thread can use etcd. It may change etcd and fail with HX_EXISTS, to be asked
     * again. */
    hx_status (*check_listing)(void *context, const hx_etcd_list *mirror, const hx_etcd_list *listing);
    const char *vital_key; /* static, with `check_listing`: its removal means that etcd has lost its data */
} hx_etcd_options;

/* Refuses a list of endpoints that is malformed. */
hx_status hx_etcd_check_endpoints(const char *endpoints);
/* Whether some endpoint is beyond loopback, and does not say https://. */
bool hx_etcd_is_exposed(const char *endpoints);
/* Returns with the mirror filled and a lease granted, or fails after a few tries, naming the endpoints. */
hx_status hx_etcd_open(const hx_etcd_options *options, hx_etcd **etcd_out);
/* Revokes the lease, if etcd answers soon. Takes NULL. */
void hx_etcd_close(hx_etcd *etcd);
/* Whether the lease's last renewal succeeded, and neither etcd's listing nor the announcement was refused. While not,
 * what needs etcd fails with HX_UNAVAILABLE within about one timeout, and HX_FRESH_OR_MIRRORED does not wait for it. */
bool hx_etcd_is_up(hx_etcd *etcd);
/* When the mirror was last known to follow etcd. */
int64_t hx_etcd_heard_ns(hx_etcd *etcd);

typedef enum hx_freshness { HX_MIRRORED, HX_FRESH, HX_FRESH_OR_MIRRORED } hx_freshness;

typedef struct hx_etcd_query {
    const char *key;
    hx_freshness freshness; /* a fresh read is linearizable */
    bool is_prefix;
    const char *after; /* with a prefix: only keys that come after this whole key; may be NULL */
    size_t most;       /* 0 for all */
    bool only_sizes;   /* from the mirror: the values have their sizes, and no bytes */
} hx_etcd_query;

/* No such key is HX_OK and an empty list. */
hx_status hx_etcd_read(hx_etcd *etcd, const hx_etcd_query *query, hx_etcd_list *list_out);

/* In place of a revision: the key must exist. */
enum { HX_ETCD_PRESENT = -1, HX_ETCD_MAX_STEPS = 64 };

typedef struct hx_etcd_condition {
    const char *key;
    int64_t revision; /* that the key must have; 0 if it must be absent */
} hx_etcd_condition;

typedef struct hx_etcd_change {
    const char *key;
    hx_span value;
    bool removes;
    bool leased;     /* the key goes when this node's present lease does */
    int64_t version; /* set on success: the key's new one */
} hx_etcd_change;

/* Makes all of the changes, or none and fails with HX_EXISTS if a condition does not hold. It goes to another endpoint
 * only if the first cannot have acted, so after HX_UNAVAILABLE the changes may have been made, but never twice.
 * It then waits up to a second for the mirror to show them. */
hx_status hx_etcd_commit(hx_etcd *etcd, const hx_etcd_condition *conditions, size_t condition_count,
                         hx_etcd_change *changes, size_t change_count);

/* Sets the one leased key that is put again whenever etcd lacks it. A later call replaces its value. After a failure
 * it is put as soon as etcd allows. HX_EXISTS while another node's lease has the key. */
hx_status hx_etcd_announce(hx_etcd *etcd, const char *key, hx_span value);
/* Lets the announcement replace a key of this lease, once its holder has missed a renewal. HX_EXISTS if it renews it.
 * With `is_known_dead` it does not wait to see. */
hx_status hx_etcd_take_over(hx_etcd *etcd, int64_t lease, bool is_known_dead);

/* Drops the history before this revision, of all keys, also outside the root. */
hx_status hx_etcd_compact(hx_etcd *etcd, int64_t revision);
/* Whether etcd has keys outside the root, or will not say. */
bool hx_etcd_is_shared(hx_etcd *etcd);

#endif
