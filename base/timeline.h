/* The process's timeline: spans of work, written to a file in Chrome's trace format, which Perfetto opens. A thread of
 * its own writes it, ten times a second, and leaves whole JSON each time. Any thread, except as noted. */
#ifndef HX_BASE_TIMELINE_H
#define HX_BASE_TIMELINE_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stdint.h>

/* Before the threads that add spans start, and after they have ended. The file is replaced, and stops growing at
 * `limit_bytes`. `path` is borrowed. Closing does nothing unless it is open. */
hx_status hx_timeline_open(const char *path, uint64_t limit_bytes);
void hx_timeline_close(void);
bool hx_timeline_is_on(void);
/* For a signal handler that is about to end the process: waits, a second at most, for the last write. */
void hx_timeline_finish(void);

/* A row of the timeline. */
typedef struct hx_track {
    uint32_t group; /* 0 for the engine and the store, or a rank + 1 */
    uint32_t id;
} hx_track;

#define HX_STEP_TRACK ((hx_track){0, 1})
#define HX_LOAD_TRACK ((hx_track){0, 2}) /* the only one whose spans may overlap */

/* A new row for a rank. Here and in spans, texts are literals that need no escaping. */
hx_track hx_timeline_track(uint32_t rank, const char *name);

typedef struct hx_timeline_span {
    hx_track track;
    const char *name;
    int64_t start_ns, end_ns;
    struct {
        const char *name; /* NULL for none */
        uint64_t value;
    } counts[2];
} hx_timeline_span;

/* Never waits for the file: while the writer is far behind, spans are dropped and counted. */
void hx_timeline_add(const hx_timeline_span *span);

#endif
