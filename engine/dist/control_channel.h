/* Carries the leader's commands to the followers, and their answers back. The leader decides everything that
 * depends on time or chance, so processes cannot disagree on admission, order or roll-back. Commands that need no
 * answer travel with the next that does, so a decode step takes one round trip. Without a world, nothing is sent.
 *
 * One thread. A failure to carry something is the world's. */
#ifndef HX_ENGINE_DIST_CONTROL_CHANNEL_H
#define HX_ENGINE_DIST_CONTROL_CHANNEL_H

#include "base/buffer.h"
#include "engine/dist/command.h"

typedef struct hx_control_channel {
    hx_forward *forward;
    hx_world *world;
    hx_shard_map shard_map; /* this process's */
    hx_buffer commands;     /* each followed by its payload, in multiples of 8 bytes */
    hx_buffer slots;        /* a byte for each: whether it is taken */
    hx_buffer messages, item_results;
    hx_shard_answer answers[HX_MAX_PROCESSES]; /* to the last command that has answers */
} hx_control_channel;

void hx_control_channel_open(hx_forward *forward, hx_control_channel *channel_out);
/* The leader's stops the followers. */
void hx_control_channel_close(hx_control_channel *channel);

/* ---- The leader */

hx_status hx_control_channel_take_slot(hx_control_channel *channel, uint32_t *slot_out);
void hx_control_channel_free_slot(hx_control_channel *channel, uint32_t slot);

/* Borrowed for the call. */
typedef struct hx_payload {
    const void *bytes;
    size_t size;
} hx_payload;
#define HX_NO_PAYLOAD ((hx_payload){0})

/* Its payload is the two pieces, of which either may be empty. */
void hx_control_channel_queue(hx_control_channel *channel, hx_shard_command command, hx_payload head, hx_payload tail);
void hx_control_channel_send(hx_control_channel *channel);

/* ---- A follower */

/* Waits for the next commands. */
hx_status hx_control_channel_receive(hx_control_channel *channel);

/* ---- Both */

/* Brings every process's answer to the leader. */
hx_status hx_control_channel_answer(hx_control_channel *channel, const hx_shard_answer *own);
/* hx_forward_step in every process, for the items that were added to it. The leader gets the results of all: the best
 * tokens, or which item lacked blocks. Any other failure is the world's. */
hx_status hx_control_channel_step(hx_control_channel *channel, hx_step_item *items, size_t count,
                                  int64_t load_timeout_ms);

#endif
