/* Where bytes live: one device's memory, DRAM or a file on a drive. A tier is a fixed span of bytes, handed out in
 * extents, and moves them to and from host memory asynchronously. It knows nothing of keys or policy.
 *
 * Any thread may submit. The owner serialises its use of `extents`. */
#ifndef HX_TIERS_TIER_H
#define HX_TIERS_TIER_H

#include "gpu/gpu.h"
#include "tiers/extents.h"

/* Offsets, sizes and host addresses given to a disk tier are multiples of this. */
enum { HX_DISK_ALIGNMENT = 4096 };

typedef enum hx_operation {
    HX_READ,          /* tier to host memory */
    HX_WRITE,         /* host memory to tier */
    HX_SYNC,          /* disk only, with no pieces: makes the writes that have completed survive a power cut */
    HX_READ_FOR_WRITE /* disk only: a read that nobody waits for, and so is no reason to hold writes back */
} hx_operation;

/* For a device tier, `host` lies in a DRAM tier. A disk merges the pieces of one submit that follow each other. */
typedef struct hx_piece {
    void *host;
    uint64_t offset;
    size_t bytes;
} hx_piece;

typedef struct hx_tier hx_tier;

/* The list is free on return. `done` is called exactly once, on any thread and perhaps before this returns, when no
 * piece is in use any more; so hold no lock that it takes. */
typedef void hx_tier_submit_function(hx_tier *tier, hx_operation operation, const hx_piece *pieces, size_t count,
                                     hx_done *done, void *context);

struct hx_tier {
    hx_tier_submit_function *submit;
    void (*close)(hx_tier *tier);
    hx_extents extents;
    char *memory;       /* the address of offset 0, on the host or the device; NULL for a disk */
    const char *method; /* for the user: how a disk is reached */
};

/* `gpu` may be NULL. Pages are backed as they are used. */
hx_status hx_tier_open_dram(hx_gpu *gpu, int numa_node, uint64_t bytes, uint64_t alignment, hx_tier **tier_out);
hx_status hx_tier_open_device(hx_gpu *gpu, uint32_t device, uint64_t bytes, hx_tier **tier_out);
/* Creates or resizes the file, and preallocates it. */
hx_status hx_tier_open_disk(const char *path, uint64_t bytes, bool no_io_uring, hx_tier **tier_out);
/* The same for a file that is only read, and left as it is. If it is missing, its reads fail. */
hx_status hx_tier_inspect_disk(const char *path, uint64_t bytes, hx_tier **tier_out);
/* After all that was submitted has completed. NULL is ignored. */
void hx_tier_close(hx_tier *tier);

/* Disk tiers only; these block, and a sync makes them durable. Erasing makes a range read as zeros: by writing them,
 * or without `overwrite` by telling the filesystem where it can do that. Truncating cuts the file to its extents. */
hx_status hx_tier_erase(hx_tier *tier, uint64_t offset, uint64_t bytes, bool overwrite);
hx_status hx_tier_truncate(hx_tier *tier);
/* For how long reads, writes or syncs have been waiting with none of their kind ending; 0 if none is. Any thread. */
int64_t hx_tier_silence_ns(hx_tier *tier, hx_operation operation);
const char *hx_tier_path(const hx_tier *tier);

/* Device tiers only. A mark stands for the writes submitted so far, and makes a stream of that device wait for them
 * without the host doing so. The caller numbers its marks upwards; an old one may come to stand for later writes too.
 */
hx_status hx_tier_mark(hx_tier *tier, uint64_t mark);
hx_status hx_tier_hold_stream(hx_tier *tier, uint64_t mark, hx_stream *stream);

#endif
