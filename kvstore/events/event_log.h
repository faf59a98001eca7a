/* An event log tells one reader what a namespace gains and loses, for routers that hash tokens themselves.
 *
 * It has no queue of events to overflow. It keeps what it last told of each block, and the reader takes the difference
 * to the present, so a slow reader only skips states. It tells of a block only while Lookup would reach it from the
 * tokens alone: all its ancestors are cached, and none has a salt or extra bytes. Parents come before their children,
 * and go after them. */
#ifndef HX_KVSTORE_EVENTS_EVENT_LOG_H
#define HX_KVSTORE_EVENTS_EVENT_LOG_H

#include "kvstore/schema/store_options.h"

typedef struct hx_event_log hx_event_log;

typedef struct hx_change {
    uint64_t hash, parent_hash; /* the prefixes of their keys */
    bool is_first;              /* it has no parent */
    uint8_t gained, lost;       /* a bit for each hx_tier */
} hx_change;

enum { HX_MAX_CHANGES = 1024, HX_MAX_CHANGE_TOKENS = 16 * HX_MAX_CHANGES };

typedef struct hx_changes {
    bool cleared; /* first forget all that came before */
    uint32_t block_tokens;
    size_t count;
    hx_change items[HX_MAX_CHANGES];
    uint32_t tokens[HX_MAX_CHANGE_TOKENS]; /* each item's in turn */
} hx_changes;

/* These two take the store's lock briefly. The first never waits for more. True if more may be ready. */
bool hx_event_log_take(hx_event_log *log, hx_changes *changes_out);
/* The next changes are `cleared`, and then tell of every block again. An event log begins that way. */
void hx_event_log_restart(hx_event_log *log);

#endif
