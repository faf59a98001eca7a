/* Carries the leader's orders to the followers, and their answers and logits back. The leader decides everything that
 * depends on time or chance, so processes cannot disagree on admission, order or roll-back. Orders that need no answer
 * travel with the next that does, so a decode step takes one round trip. Without a world, nothing is sent.
 *
 * One thread. A failure to carry something is the world's. */
#ifndef HX_ENGINE_DIST_CONTROL_CHANNEL_H
#define HX_ENGINE_DIST_CONTROL_CHANNEL_H

#include "engine/dist/sequence_shard.h"

typedef struct hx_relay {
    hx_forward *forward;
    hx_world *world;
    hx_buffer orders; /* each followed by its payload, in multiples of 8 bytes */
    hx_buffer slots;  /* a byte for each: whether it is taken */
    hx_buffer parcels, verdicts;
    hx_answer answers[HX_MAX_PROCESSES]; /* to the last question */
} hx_relay;

void hx_relay_open(hx_forward *forward, hx_relay *relay_out);
/* The leader's stops the followers. */
void hx_relay_close(hx_relay *relay);

/* ---- The leader */

hx_status hx_relay_take_slot(hx_relay *relay, uint32_t *slot_out);
void hx_relay_free_slot(hx_relay *relay, uint32_t slot);
/* Its payload is the two pieces, of which either may be empty. */
void hx_relay_queue(hx_relay *relay, hx_order order, hx_block_bytes head, hx_block_bytes tail);
void hx_relay_send(hx_relay *relay);

/* ---- A follower */

/* Waits for the next orders. */
hx_status hx_relay_receive(hx_relay *relay);

/* ---- Both */

/* Brings every process's answer to the leader. */
hx_status hx_relay_answer(hx_relay *relay, const hx_answer *own);
/* hx_forward_step in every process, for the items that were enlisted. The leader gets the results of all: the best
 * tokens, the logits, or which item lacked blocks. Any other failure is the world's. */
hx_status hx_relay_step(hx_relay *relay, hx_step_item *items, size_t count, int64_t load_timeout_ms);

#endif
