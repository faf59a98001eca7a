/* Hands the keys of the segments that a start has found to the disk's owner. A small store is loaded before it serves,
 * and a large one by a thread meanwhile. Until then a segment keeps its room, its record and a pin, so nothing can be
 * lost; but its blocks are misses, and a delete must wait, since it cannot tell which segments hold its keys. With the
 * store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_LOADER_H
#define HX_KVSTORE_SEGMENT_LOADER_H

#include "kvstore/segment/segment.h"

typedef struct hx_disk_loader hx_disk_loader;

/* Once the segments are in place, each with its `unloaded` slots and one pin. */
hx_status hx_loader_open(hx_disk *disk);
/* Loads all on the caller's thread, letting go of the lock meanwhile. It refuses to lose a named context's segment to a
 * fault that may pass. */
hx_status hx_loader_finish(hx_disk *disk);

/* These three are called without the lock. The first two take NULL. */

/* Starts the thread, if anything is left to load. */
hx_status hx_loader_start(hx_disk *disk);
/* What is not loaded yet stays for the next start. */
void hx_loader_stop(hx_disk *disk);
void hx_loader_close(hx_disk *disk);

/* Until every block is in the index. Lets go of the lock meanwhile, and takes NULL. */
hx_status hx_loader_await(hx_disk *disk, int64_t deadline_ns);

#endif
