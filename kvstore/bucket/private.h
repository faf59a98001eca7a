/* What a bucket's files share. Its lock guards it, unless a comment says otherwise, and is never held with another. */
#ifndef HX_KVSTORE_BUCKET_PRIVATE_H
#define HX_KVSTORE_BUCKET_PRIVATE_H

#include "base/file.h"
#include "base/wait_queue.h"
#include "base/worker.h"
#include "kvstore/bucket/bucket.h"
#include "kvstore/bucket/catalog.h"
#include "kvstore/bucket/pack.h"
#include "kvstore/bucket/upload.h"
#include "tiers/object/s3.h"

#define HX_LOG_FOLDER "log/"

/* How the budget is shared. Two checkpoints and the entries after each may exist at once. */
typedef struct hx_bucket_limits {
    uint64_t pack_bytes;                                            /* of one, unless a single block is larger */
    uint64_t all_packs_bytes;                                       /* one pack's worth of it is kept for rewrites */
    uint64_t log_bytes;                                             /* of a checkpoint, and of the entries after it */
    uint64_t pack_record_bytes, context_record_bytes, delete_bytes; /* of a checkpoint */
    uint64_t pinned_bytes;
} hx_bucket_limits;

/* A record on its way to the log. */
typedef struct hx_log_change {
    hx_link link;
    hx_buffer record;
    uint64_t number;
    bool must_arrive; /* it is a delete, which is tried until it does */
    bool is_overdue;  /* and its caller has been told that it is done */
    bool has_waiter, is_done;
    hx_error result;
} hx_log_change;

/* The last entry that a catalog has. */
typedef struct hx_log_position {
    uint64_t log_id, sequence, checksum, checkpoint;
    uint64_t checkpoint_bytes, later_bytes;
    hx_s3_object object;
} hx_log_position;

/* What the data directory keeps. */
typedef struct hx_bucket_state {
    uint64_t writer;
    uint64_t log_id, applied; /* the last entry whose deletes the server's own tiers have had */
} hx_bucket_state;

enum { HX_SPARE_BUFFERS = 8 };

struct hx_bucket {
    /* These do not change. */
    hx_bucket_setup setup;
    int64_t timeout_ms;
    hx_bucket_limits limits;
    hx_s3 *s3;
    hx_path dir; /* empty without a data directory */
    hx_worker *readers;
    pthread_t log_thread, collector_thread;
    bool has_log_thread, has_collector_thread;
    pthread_mutex_t collecting; /* held across requests, and never by a fiber */
    _Atomic int64_t sweep_pause_ms;

    /* The log's thread alone changes these. */
    hx_log_position position;
    hx_bucket_state state;

    hx_lock lock;
    hx_bucket_catalog *catalog;
    /* The catalog is known to be the log's up to here; 0 until it has been read. */
    uint64_t confirmed;
    bool is_up, stopping;
    hx_error failure; /* of the last round */
    int64_t slow_until_ns, last_use_us;

    hx_link changes; /* in order of number */
    uint64_t last_change, overdue_changes, overdue_bytes;
    /* In a round, the log's thread reads the log to its end and adds the changes that were waiting. */
    uint64_t started_rounds, ended_rounds, last_good_round, wanted_round;
    uint64_t checkpoint, wanted_checkpoint, trimmed; /* no entry is left before the last of these */
    int64_t trim_due_ns;
    hx_wait_queue log_wake, collector_wake, progress;
    bool has_garbage;

    hx_link uploads; /* that this process has under way */
    size_t running_deletes, running_copies;
    hx_wait_queue gate;
    uint64_t buffer_bytes, tenant_buffer_bytes[HX_MAX_TENANTS + 1]; /* that reads hold */
    char *spare_buffers[HX_SPARE_BUFFERS];
    size_t spare_count;
};

/* ---- bucket.c */

/* Never 0. */
uint64_t hx_bucket_random_id(void);
/* With the lock. */
bool hx_bucket_is_readable(const hx_bucket *bucket, bool is_named);
void hx_bucket_note_slowness(hx_bucket *bucket);
hx_status hx_bucket_fail_away(const hx_bucket *bucket);

/* ---- log.c. These two need the lock. */

/* The round that will have all that is in the log now. */
uint64_t hx_log_request_round(hx_bucket *bucket);
hx_status hx_log_await_round(hx_bucket *bucket, uint64_t round, int64_t deadline_ns);
/* These take over the bytes, which are one record. The first gives the catalog's answer, or HX_UNAVAILABLE if that is
 * not known. The second is as hx_bucket_delete. */
hx_status hx_log_append(hx_bucket *bucket, hx_buffer record, int64_t deadline_ns);
hx_status hx_log_append_delete(hx_bucket *bucket, hx_buffer record);
/* Before the thread starts: one that the journal had. */
hx_status hx_log_restore_delete(hx_bucket *bucket, uint64_t number, hx_buffer record);
/* The first, for a record that is made of these pieces. */
hx_status hx_log_append_pieces(hx_bucket *bucket, hx_bucket_record_type type, const hx_digest_field *pieces,
                               size_t count);
/* A thread's function, whose argument is the bucket. */
void *hx_log_serve(void *argument);

/* ---- log_entries.c, on the log's thread */

/* An entry that this server has tried to add. */
typedef struct hx_log_attempt {
    hx_buffer entry;
    bool was_written;        /* the bucket has said so */
    hx_log_change **changes; /* of its records, which get their results */
    bool was_applied;
} hx_log_attempt;

/* Brings the catalog to the log's end. `attempt` may be NULL. */
hx_status hx_log_catch_up(hx_bucket *bucket, hx_log_attempt *attempt);
/* Tries to make these changes the next entry, or with none a checkpoint, and then catches up. */
hx_status hx_log_write(hx_bucket *bucket, hx_log_change **changes, size_t count, bool *was_applied_out);
/* Deletes the entries before the latest checkpoint. On the collector's thread too. */
hx_status hx_log_trim(hx_bucket *bucket);

/* ---- journal.c: the data directory's part. Without one these do nothing. No lock. */

/* Sets the directory and the state, and restores the deletes. */
hx_status hx_journal_open(hx_bucket *bucket, const char *data_dir);
hx_status hx_journal_save_state(const hx_bucket *bucket, hx_bucket_state state);
hx_status hx_journal_add(const hx_bucket *bucket, const hx_log_change *change);
hx_status hx_journal_remove(const hx_bucket *bucket, uint64_t number);

/* ---- collector.c. No lock, and no fiber. */

/* Evicts until a pack of this size fits, but nothing that was last used at exactly `spared_us`. */
hx_status hx_bucket_make_room(hx_bucket *bucket, uint64_t bytes, uint64_t record_bytes, int64_t spared_us);
/* As hx_log_serve. */
void *hx_collector_serve(void *argument);

/* ---- upload.c */

struct hx_upload {
    hx_link link;
    hx_bucket *bucket;
    hx_pack_record record;
    hx_commit_record commit;
    uint32_t capacity;
    unsigned value_bytes;
    char *blocks;
    hx_key keys[HX_MAX_PACK_SLOTS];
};

/* Copies a pack's live blocks to a new one, which takes its place. */
hx_status hx_pack_rewrite(hx_bucket *bucket, uint64_t id);

#endif
