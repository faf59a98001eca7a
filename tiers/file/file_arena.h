/* An arena that is one preallocated file on a drive, with threads of its own for the I/O. The caller closes it. */
#ifndef HX_TIERS_FILE_FILE_ARENA_H
#define HX_TIERS_FILE_FILE_ARENA_H

#include "tiers/file/drive_arena.h"

/* Creates or resizes the file, and preallocates it. */
hx_status hx_arena_open_file(const char *path, uint64_t bytes, bool no_io_uring, hx_arena **arena_out);
/* The same for a file that is only read, and left as it is. If it is missing, its reads fail. */
hx_status hx_arena_inspect_file(const char *path, uint64_t bytes, hx_arena **arena_out);

#endif
