/* What the object tier's files in this folder share with each other and with the store. Without the store's lock. */
#ifndef HX_KVSTORE_OBJECT_STATE_H
#define HX_KVSTORE_OBJECT_STATE_H

#include "base/worker.h"
#include "kvstore/context.h"
#include "kvstore/transfer/object_hooks.h"

enum { HX_OBJECT_WRITERS = 4, HX_NAME_LOCKS = 256 };

struct hx_object_tier {
    hx_store *store;
    hx_bucket *bucket;
    hx_bucket_counters *counters;
    hx_object_hooks hooks;
    hx_worker *promoters, *putters;
    pthread_t writers[HX_OBJECT_WRITERS], expirer;
    size_t writer_count;
    bool has_expirer;
    hx_long_lock
        name_locks[HX_NAME_LOCKS]; /* one is held while a name changes in both the bucket and the tiers above */
    pthread_mutex_t gathering; /* a writer holds it until its pack is reserved, so that no other takes those blocks */

    hx_lock lock; /* guards the rest, and is never held with another */
    bool is_running;
    int64_t stop_ns; /* 0 until it is stopping */
    hx_link writes;  /* oldest first */
    size_t write_count, write_key_count, promotions, put_packs;
    uint64_t write_bytes;
    hx_wait_queue writer_wake, expirer_wake, put_progress;
};

/* ---- object_tier.c. The store calls these as it opens and closes. */

hx_status hx_object_tier_open(hx_store *store, hx_object_tier **tier_out);
/* Takes NULL. */
void hx_object_tier_close(hx_object_tier *tier);
/* With the store's lock, which it lets go of meanwhile: deletes the blocks of a spec whose last name is going. */
hx_status hx_object_delete_namespace(hx_object_tier *tier, const hx_namespace_spec *spec);

/* ---- object_writes.c */

/* Queues the chain's needed blocks before `end_block`, or drops them if the queue is full. */
void hx_object_write_behind(hx_object_tier *tier, const hx_chain *chain, size_t end_block);
/* A thread's function, whose argument is the tier. */
void *hx_object_writer_serve(void *argument);
/* A clone of the chain's group that reads the tiers above the bucket. hx_chain_free takes it. */
hx_status hx_chain_clone_above_bucket(const hx_chain *chain, size_t steps, hx_chain **clone_out);

/* ---- object_promotion.c */

void hx_object_promote(hx_object_tier *tier, const hx_chain *chain, size_t end_block);
void hx_object_prepare_put(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options);

/* ---- object_put.c, as in hx_object_hooks */

hx_status hx_object_put_start(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options,
                              hx_object_put **put_out);
hx_status hx_object_put_fill(hx_object_put *put, size_t size, hx_put_filler *fill, void *context);
hx_status hx_object_put_finish(hx_object_put *put, hx_put_result *result_out);
void hx_object_put_free(hx_object_put *put);

/* ---- context.c: as those of kvstore/context.h, for the contexts of the store or its pool alone */

hx_status hx_context_open_above_bucket(hx_store *store, const char *tenant, const char *name, hx_context_info *info_out,
                                       hx_chain **chain_out);
/* With `only`, it spares a version that another member of the pool has put since. */
hx_status hx_context_delete_above_bucket(hx_store *store, const char *tenant, const char *name,
                                         const hx_context_info *only, bool purge, int64_t deadline_ns,
                                         size_t *deleted_blocks_out);

/* ---- object_contexts.c: the same for the bucket's. A name that is in both means the store's. */

hx_status hx_object_context_open(hx_object_tier *tier, const char *tenant, const char *name, hx_context_info *info_out,
                                 hx_chain **chain_out);
hx_status hx_object_context_check(hx_object_tier *tier, const char *tenant, const char *name);
/* Merges the bucket's into the `count` that are there, and returns how many that makes. */
size_t hx_object_context_list(hx_object_tier *tier, const char *tenant, const char *after, size_t most, size_t count,
                              hx_context_info *infos);
/* Moves a context into the bucket or out of it, or changes one that stays there. */
hx_status hx_object_context_update(hx_object_tier *tier, const char *tenant, const char *name, const hx_tier *pin,
                                   const int64_t *ttl_ms, int64_t deadline_ns);
/* From the other tiers too. */
hx_status hx_object_context_delete(hx_object_tier *tier, const char *tenant, const char *name, bool purge,
                                   int64_t deadline_ns, size_t *deleted_blocks_out);
/* These commit a put's name: in the bucket, and as in hx_object_hooks. Each then removes the version that the other
 * place had before, and no later one, so that two puts at once never remove each other's. */
hx_status hx_object_name_in_bucket(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options);
hx_status hx_object_name_above(hx_object_tier *tier, const hx_chain *chain, const hx_put_options *options,
                               hx_put_finisher *finish, hx_put *put, hx_put_result *result_out);
/* As hx_object_writer_serve. */
void *hx_object_expirer_serve(void *argument);
/* Creates the namespaces of the bucket's contexts that the store lacks: the one of this name, or with NULL all. */
void hx_object_adopt_namespaces(hx_object_tier *tier, const char *tenant, const char *name);
/* Refuses a namespace that has contexts in the bucket. */
hx_status hx_object_check_unused(hx_object_tier *tier, const char *tenant, const char *name);

#endif
