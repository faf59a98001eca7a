/* Writes requests to a file as a trace in Mooncake's format. An id is a hash under a secret that is never stored, so it
 * says only which prefixes are equal. A thread does the hashing and the writing; if it falls behind or the file fails,
 * requests are left out and counted. Any thread; needs no lock of the store's. */
#ifndef HX_KVSTORE_EVENTS_TRACE_RECORDER_H
#define HX_KVSTORE_EVENTS_TRACE_RECORDER_H

#include "base/metrics.h"
#include "helixkv/status.h"
#include "kvstore/policy/history.h"

enum { HX_TRACE_BLOCK_TOKENS = 512 };

typedef struct hx_recorder hx_recorder;

/* Appends to the file, which is created if missing. `dropped` is borrowed. */
hx_status hx_recorder_open(const char *path, hx_counter *dropped, hx_recorder **recorder_out);
/* Writes what is still waiting. Takes NULL. */
void hx_recorder_close(hx_recorder *recorder);
/* A request, or more of one: `*number` starts at 0 and is kept between calls. The line has the longest context that it
 * was given, and waits a while for a longer one unless this is the `last`. Never waits for the file. */
void hx_recorder_note(hx_recorder *recorder, const hx_path_keys *keys, size_t token_count, bool last, uint64_t *number);

#endif
