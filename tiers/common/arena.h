/* Where bytes live: one device's memory, DRAM or a file on a drive. An arena is a fixed span of bytes, handed out in
 * extents, and moves them to and from host memory asynchronously. It knows nothing of keys or policy.
 *
 * Any thread may submit. The owner serialises its use of `extents`. */
#ifndef HX_TIERS_COMMON_ARENA_H
#define HX_TIERS_COMMON_ARENA_H

#include "gpu/gpu.h"
#include "tiers/common/extents.h"

/* Offsets, sizes and host addresses given to a disk arena are multiples of this. */
enum { HX_DISK_ALIGNMENT = 4096 };

typedef enum hx_operation {
    HX_READ,          /* arena to host memory */
    HX_WRITE,         /* host memory to arena */
    HX_SYNC,          /* disk only, with no pieces: makes the writes that have completed survive a power cut */
    HX_READ_FOR_WRITE /* disk only: a read that nobody waits for, and so is no reason to hold writes back */
} hx_operation;

/* For a device arena, `host` lies in a DRAM arena. A disk merges the pieces of one submit that follow each other. */
typedef struct hx_piece {
    void *host;
    uint64_t offset;
    size_t bytes;
} hx_piece;

typedef struct hx_arena hx_arena;

/* The list is free on return. `done` is called exactly once, on any thread and perhaps before this returns, when no
 * piece is in use any more; so hold no lock that it takes. */
typedef void hx_arena_submit_function(hx_arena *arena, hx_operation operation, const hx_piece *pieces, size_t count,
                                      hx_done *done, void *context);

struct hx_arena {
    hx_arena_submit_function *submit;
    void (*close)(hx_arena *arena);
    hx_extents extents;
    char *memory;       /* the address of offset 0, on the host or the device; NULL for a disk */
    const char *method; /* for the user: how a disk is reached */
};

/* `gpu` may be NULL. Pages are backed as they are used. */
hx_status hx_arena_open_dram(hx_gpu *gpu, int numa_node, uint64_t bytes, uint64_t alignment, hx_arena **arena_out);
hx_status hx_arena_open_device(hx_gpu *gpu, uint32_t device, uint64_t bytes, hx_arena **arena_out);
/* Creates or resizes the file, and preallocates it. */
hx_status hx_arena_open_file(const char *path, uint64_t bytes, bool no_io_uring, hx_arena **arena_out);
/* The same for a file that is only read, and left as it is. If it is missing, its reads fail. */
hx_status hx_arena_inspect_file(const char *path, uint64_t bytes, hx_arena **arena_out);
/* After all that was submitted has completed. NULL is ignored. */
void hx_arena_close(hx_arena *arena);

/* Disk tiers only; these block, and a sync makes them durable. Erasing makes a range read as zeros: by writing them,
 * or without `overwrite` by telling the filesystem where it can do that. Truncating cuts the file to its extents. */
hx_status hx_arena_erase(hx_arena *arena, uint64_t offset, uint64_t bytes, bool overwrite);
hx_status hx_arena_truncate(hx_arena *arena);
/* For how long reads, writes or syncs have been waiting with none of their kind ending; 0 if none is. Any thread. */
int64_t hx_arena_silence_ns(hx_arena *arena, hx_operation operation);
const char *hx_arena_path(const hx_arena *arena);

/* Device tiers only. A mark stands for the writes submitted so far, and makes a stream of that device wait for them
 * without the host doing so. The caller numbers its marks upwards; an old one may come to stand for later writes too.
 */
hx_status hx_arena_mark(hx_arena *arena, uint64_t mark);
hx_status hx_arena_hold_stream(hx_arena *arena, uint64_t mark, hx_stream *stream);

#endif
