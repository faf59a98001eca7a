/* The thread that carries out loads from disk. It keeps large reads in flight, first layers first, verifies every
 * (block, layer) in a staging buffer, and only then copies it to its place. */
#ifndef HX_KVSTORE_READER_H
#define HX_KVSTORE_READER_H

#include "kvstore/load.h"

/* These two are called without the lock; the stop, once no load is running. */
hx_status hx_reader_start(hx_store *store);
void hx_reader_stop(hx_store *store);

/* Takes on a load from disk, and settles all its moves in time. */
hx_status hx_reader_add(hx_load *load);

#endif
