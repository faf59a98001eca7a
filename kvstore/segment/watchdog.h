/* A thread that notices stalls, which the threads that are caught in them cannot. It sleeps while the disk is idle.
 * With the store's lock, unless a function says otherwise. */
#ifndef HX_KVSTORE_SEGMENT_WATCHDOG_H
#define HX_KVSTORE_SEGMENT_WATCHDOG_H

#include "kvstore/segment/segment.h"

/* These two are called without the lock. */
hx_status hx_watchdog_start(hx_disk *disk);
void hx_watchdog_stop(hx_disk *disk);
/* I/O is about to begin. */
void hx_watchdog_wake(hx_disk *disk);

#endif
