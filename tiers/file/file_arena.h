/* An arena that is one preallocated file on a drive, with threads of its own for the I/O. The caller closes it. */
#ifndef HX_TIERS_FILE_FILE_ARENA_H
#define HX_TIERS_FILE_FILE_ARENA_H

#include "tiers/common/arena.h"

/* Creates or resizes the file, and preallocates it. */
hx_status hx_arena_open_file(const char *path, uint64_t bytes, bool no_io_uring, hx_arena **arena_out);
/* The same for a file that is only read, and left as it is. If it is missing, its reads fail. */
hx_status hx_arena_inspect_file(const char *path, uint64_t bytes, hx_arena **arena_out);

/* These block, and a sync makes them durable. Erasing makes a range read as zeros: by writing them, or without
 * `overwrite` by telling the filesystem where it can do that. Truncating cuts the file to its extents. */
hx_status hx_arena_erase(hx_arena *arena, uint64_t offset, uint64_t bytes, bool overwrite);
hx_status hx_arena_truncate(hx_arena *arena);
/* For how long reads, writes or syncs have been waiting with none of their kind ending; 0 if none is. Any thread. */
int64_t hx_arena_silence_ns(hx_arena *arena, hx_operation operation);
const char *hx_arena_path(const hx_arena *arena);

#endif
