/* What the arenas of all kinds of drive share: the queue of transfers, and the watch for silence. A back end takes
 * requests from the queue and performs them. Any thread. */
#ifndef HX_TIERS_FILE_DRIVE_ARENA_H
#define HX_TIERS_FILE_DRIVE_ARENA_H

#include "base/file.h"
#include "tiers/file/io_queue.h"

#include <pthread.h>

/* These block, and a sync makes them durable. Erasing makes a range read as zeros: by writing them, or without
 * `overwrite` by telling the filesystem where it can do that. Truncating cuts the file to its extents. */
hx_status hx_arena_erase(hx_arena *arena, uint64_t offset, uint64_t bytes, bool overwrite);
hx_status hx_arena_truncate(hx_arena *arena);
/* For how long reads, writes or syncs have been waiting with none of their kind ending; 0 if none is. */
int64_t hx_arena_silence_ns(hx_arena *arena, hx_operation operation);
const char *hx_arena_path(const hx_arena *arena);

/* ---- For back ends. */

enum { HX_DRIVE_QUEUE_DEPTH = 127 }; /* requests in flight */

/* A drive that a program gives to a store in place of a file. */
typedef struct hx_drive_backend {
    uint64_t bytes; /* what the file's size would be */
    /* Resizes it. The caller closes the arena, before it opens another. */
    hx_status (*open)(struct hx_drive_backend *backend, const char *path, uint64_t bytes, hx_arena **arena_out);
} hx_drive_backend;

typedef struct hx_drive_arena {
    hx_arena base;
    void (*wake)(struct hx_drive_arena *drive); /* a transfer was queued; without the mutex */
    hx_status (*erase)(struct hx_drive_arena *drive, uint64_t offset, uint64_t bytes, bool overwrite);
    hx_status (*truncate)(struct hx_drive_arena *drive);
    hx_path path;
    pthread_mutex_t mutex; /* guards the rest */
    hx_io_queue queue;
    size_t open_transfers[HX_SYNC + 1];
    int64_t heard_ns[HX_SYNC + 1]; /* when one last got further, or the first was submitted */
} hx_drive_arena;

/* For one that is zeroed but for its functions. Close it after a failure too. */
hx_status hx_drive_arena_init(hx_drive_arena *drive, const char *path, uint64_t bytes);
/* Without the mutex. Reports the request's transfer, if that was the last of it. */
void hx_drive_arena_end(hx_drive_arena *drive, const hx_io_request *request, hx_status status);

#endif
