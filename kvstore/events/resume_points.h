/* With layer groups an event log follows the first full group, and tells only of its blocks that lead to a resume
 * point, since a router takes any prefix for a hit. For this folder's files alone, with the store's lock. */
#ifndef HX_KVSTORE_EVENTS_RESUME_POINTS_H
#define HX_KVSTORE_EVENTS_RESUME_POINTS_H

#include "kvstore/events/private.h"

/* How many blocks of the followed group lie within the longest window. */
uint32_t hx_event_log_window_blocks(const hx_event_log *log);
/* The key of the followed group's last block in the step that has this block of another group. */
hx_key hx_event_log_step_key(const hx_event_log *log, const hx_namespace_spec *group, const hx_block *block);
/* Whether the other full groups keep up with the entry, and a resume point lies at it or below it. */
bool hx_event_log_finds_resume_point(const hx_event_log *log, const hx_event_log_entry *entry);

#endif
