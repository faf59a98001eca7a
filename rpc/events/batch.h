/* An event log's changes as one msgpack batch of KV events, in the array form that docs/reference/protocols.md gives.
 * Pure; any thread. */
#ifndef HX_RPC_EVENTS_BATCH_H
#define HX_RPC_EVENTS_BATCH_H

#include "kvstore/events/event_log.h"

/* At worst every change is an event of its own in each tier, and a token takes five bytes. */
enum { HX_MAX_BATCH_BYTES = 64 + HX_TIERS * (64 * HX_MAX_CHANGES + 5 * HX_MAX_CHANGE_TOKENS) };

/* Returns the size. */
size_t hx_batch_encode(const hx_changes *changes, double unix_seconds, uint8_t bytes_out[HX_MAX_BATCH_BYTES]);

#endif
