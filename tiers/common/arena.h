/* An arena is where some of a tier's bytes live: one device's memory, DRAM or a file on a drive. It is a fixed span of
 * bytes, handed out in extents, and moves them to and from host memory asynchronously. It knows nothing of keys or
 * policy.
 *
 * Any thread may submit. The owner serialises its use of `extents`. */
#ifndef HX_TIERS_COMMON_ARENA_H
#define HX_TIERS_COMMON_ARENA_H

#include "base/scatter.h"
#include "gpu/device/device.h"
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

/* Pairs host bytes with an arena's from `offset` on: hx_scatter_count pieces. Returns the end of the list. */
hx_piece *hx_pieces_add(hx_piece *pieces, hx_scatter host, uint64_t offset);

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

/* After all that was submitted has completed. NULL is ignored. */
void hx_arena_close(hx_arena *arena);

#endif
