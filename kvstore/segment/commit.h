/* The catalog's thread. It works in rounds, each of which writes all the records that are queued, and so serves all who
 * have asked by then. With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_COMMIT_H
#define HX_KVSTORE_SEGMENT_COMMIT_H

#include "kvstore/segment/segment.h"

/* A request for the records so far to survive the process, and with `durably` a power cut. The caller owns it. Its
 * functions are called with the lock. */
typedef struct hx_commit {
    hx_link link;
    bool durably;
    bool outlasts_stalls;                     /* else it fails once the catalog has stalled */
    void (*before)(struct hx_commit *commit); /* or NULL */
    hx_done *done;
    void *context;
} hx_commit;

/* Once the catalog is open. The stop is without the lock, and once nobody asks any more. */
hx_status hx_committer_start(hx_disk *disk);
void hx_committer_stop(hx_disk *disk);

/* Asks for a round, and does not wait. */
void hx_commit_soon(hx_disk *disk, bool durably);
/* `done` may be called before this returns. */
void hx_commit_post(hx_disk *disk, hx_commit *commit);
/* For the watchdog. */
void hx_commits_give_up(hx_disk *disk);

/* ---- These wait, and let go of the lock meanwhile. */

hx_status hx_disk_commit_until(hx_disk *disk, bool durably, int64_t deadline_ns);
hx_status hx_disk_commit(hx_disk *disk, bool durably);
/* A durable commit, for blocks that move. Both functions run on the catalog's thread. No record that is queued after
 * `before` is written until the commit has ended, and no later commit ends without those that `after` queues. So an old
 * copy is never given up before the new one is durable, and a delete is never undone by the old one. `before` may be
 * NULL, and must keep the lock. */
hx_status hx_disk_commit_between(hx_disk *disk, void (*before)(void *context), hx_done *after, void *context);

#endif
