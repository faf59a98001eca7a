/* A sequence as the scheduler sees it: the portions of all processes, moved together. Each call does in every process
 * what its namesake in kvstore/transfer/sequence.h does, and only those with a timeout wait for a store. For the
 * scheduler's thread, except that any may open one, and close one that was never announced. */
#ifndef HX_ENGINE_DIST_DIST_SEQUENCE_H
#define HX_ENGINE_DIST_DIST_SEQUENCE_H

#include "engine/dist/control_channel.h"
#include "engine/sched/scheduler.h"

/* Blocks on their way between the whole context and the stripes. */
typedef struct hx_joint_transfer {
    hx_chain *whole; /* NULL while there is no transfer */
    bool to_whole;
    size_t had, end;
} hx_joint_transfer;

/* Zeroed is closed. Others only read it. */
typedef struct hx_joint {
    hx_relay *relay;
    hx_store *store;
    hx_portion own;
    hx_opening opening;
    bool is_announced; /* to the followers, under: */
    uint32_t slot;
    size_t reserved_tokens;
    hx_joint_transfer transfer;
    /* As of the last order that was answered: */
    size_t known_tokens; /* the prefix that every process has */
    hx_match match;
    uint32_t loaded_layers; /* summed */
    bool at_quota, expects_room;
    uint64_t streaming, short_of_room; /* a bit for each process */
} hx_joint;

/* Close it even if this fails. */
hx_status hx_joint_open(hx_relay *relay, hx_store *store, const hx_request *request, hx_joint *joint);
void hx_joint_close(hx_joint *joint);
const uint32_t *hx_joint_tokens(const hx_joint *joint, size_t *count_out);

/* Before the first load. Tells the followers of it, and starts a transfer that deals them what the leader's store has
 * of the whole context beyond their stripes. */
hx_status hx_joint_announce(hx_joint *joint);
/* Starts a transfer that copies the stripes' full blocks into the whole context. */
void hx_joint_start_gather(hx_joint *joint);
/* Moves the next few blocks of a transfer. HX_OK ends it: all have moved that the stores allow. Otherwise call again;
 * HX_BUSY if it got further, and HX_TIMEOUT if a store was too slow. */
hx_status hx_joint_move_some(hx_joint *joint, int64_t timeout_ms);
void hx_joint_end_transfer(hx_joint *joint);

/* After these two, no process has more than `known_tokens`. */
hx_status hx_joint_load(hx_joint *joint);
hx_status hx_joint_rewind(hx_joint *joint);
hx_status hx_joint_poll(hx_joint *joint);
/* After a failure, some processes may have the blocks. */
hx_status hx_joint_reserve(hx_joint *joint, size_t global_tokens);
/* In the processes that were last short of room, or else in those that stream. It succeeds if any does. */
hx_status hx_joint_shed(hx_joint *joint, size_t blocks);
hx_status hx_joint_append(hx_joint *joint, uint32_t token);
void hx_joint_commit(hx_joint *joint, size_t global_tokens);
void hx_joint_park(hx_joint *joint);
/* Puts the item's tokens in the next hx_relay_step, and gives the item this process's portion. */
void hx_joint_enlist(hx_joint *joint, hx_step_item *item);

#endif
