/* A feed tells one reader what a namespace gains and loses, for routers that hash tokens themselves.
 *
 * It has no queue of events to overflow. It keeps what it last told of each block, and the reader takes the difference
 * to the present, so a slow reader only skips states. It tells of a block only while Lookup would reach it from the
 * tokens alone: all its ancestors are cached, and none has a salt or extra bytes. Parents come before their children,
 * and go after them. */
#ifndef HX_KVSTORE_FEED_H
#define HX_KVSTORE_FEED_H

#include "kvstore/store.h"

typedef struct hx_feed hx_feed;

typedef struct hx_change {
    uint64_t hash, parent_hash; /* the prefixes of their keys */
    bool is_first;              /* it has no parent */
    uint8_t gained, lost;       /* a bit for each hx_level */
} hx_change;

enum { HX_MAX_CHANGES = 1024, HX_MAX_CHANGE_TOKENS = 16 * HX_MAX_CHANGES };

typedef struct hx_changes {
    bool cleared; /* first forget all that came before */
    uint32_t block_tokens;
    size_t count;
    hx_change items[HX_MAX_CHANGES];
    uint32_t tokens[HX_MAX_CHANGE_TOKENS]; /* each item's in turn */
} hx_changes;

/* One of the options' `feeds`. It lives as long as the store. The two calls below take the store's lock briefly. */
hx_feed *hx_store_feed(hx_store *store, size_t index);
/* Never waits. True if more may be ready. */
bool hx_feed_take(hx_feed *feed, hx_changes *changes_out);
/* The next changes are `cleared`, and then tell of every block again. A feed begins that way. */
void hx_feed_restart(hx_feed *feed);

#endif
