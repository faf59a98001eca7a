#include "engine/dist/follower.h"

#include "base/time_slice.h"
#include "engine/dist/reshard.h"

#include <assert.h>
#include <stdlib.h>

typedef struct follower {
    hx_control_channel channel;
    hx_store *store;
    hx_buffer shards; /* by slot */
    hx_buffer items;  /* of the next step */
    bool stopped;
} follower;

static hx_status find_shard(follower *self, uint32_t slot, hx_sequence_shard **shard_out)
{
    size_t bytes = ((size_t)slot + 1) * sizeof(hx_sequence_shard);
    HX_TRY(hx_buffer_append(&self->shards, NULL, bytes - HX_MIN(bytes, self->shards.size)));
    *shard_out = (hx_sequence_shard *)self->shards.bytes + slot;
    return HX_OK;
}

static hx_status step(follower *self, int64_t load_timeout_ms)
{
    size_t count = self->items.size / sizeof(hx_step_item);
    self->items.size = 0;
    return hx_control_channel_step(&self->channel, self->items.bytes, count, load_timeout_ms);
}

static hx_status apply(follower *self, const hx_shard_command *command)
{
    const void *payload = command + 1;
    const hx_sequence_identity *identity = payload;
    hx_sequence_shard *shard;
    HX_TRY(find_shard(self, command->slot, &shard));
    hx_status status = HX_OK;
    if (command->kind == HX_COMMAND_STOP) {
        self->stopped = true;
    } else if (command->kind == HX_COMMAND_STEP) {
        status = step(self, command->timeout_ms);
    } else if (command->kind == HX_COMMAND_RESHARD) {
        status = hx_reshard(&self->channel, shard, NULL, payload, command->timeout_ms);
    } else if (command->kind == HX_COMMAND_ADD_TO_STEP) {
        hx_step_item item = hx_sequence_shard_item(shard, payload);
        status = hx_buffer_append(&self->items, &item, sizeof item);
    } else if (command->kind == HX_COMMAND_OPEN) {
        status = hx_sequence_shard_open(self->store, self->channel.shard_map, identity,
                                        (const uint32_t *)(identity + 1), command->amount, shard);
    } else if (shard->sequence ||
               command->kind == HX_COMMAND_CLOSE) { /* one that did not open is preempted and closed */
        status = hx_sequence_shard_apply(shard, command, hx_world_index(self->channel.world));
    }
    if (command->kind > HX_COMMAND_OPEN)
        return status;
    hx_shard_answer answer = hx_sequence_shard_answer(shard, status);
    return hx_control_channel_answer(&self->channel, &answer);
}

static hx_status apply_next(follower *self)
{
    HX_TRY(hx_control_channel_receive(&self->channel));
    const hx_buffer *commands = &self->channel.commands;
    for (size_t at = 0; at < commands->size;) {
        const hx_shard_command *command = (const void *)((const char *)commands->bytes + at);
        at += sizeof *command + command->payload_bytes;
        assert(at <= commands->size);
        HX_TRY(apply(self, command));
    }
    return HX_OK;
}

hx_status hx_follow(hx_forward *forward, hx_store *store)
{
    follower self = {.store = store};
    hx_control_channel_open(forward, &self.channel);
    hx_time_slice_set(HX_SLICE_SHORT_US);
    hx_status status = HX_OK;
    while (status == HX_OK && !self.stopped)
        status = apply_next(&self);
    if (status != HX_OK)
        hx_world_fail(self.channel.world, status);
    for (size_t slot = 0; slot < self.shards.size / sizeof(hx_sequence_shard); slot++)
        hx_sequence_shard_close((hx_sequence_shard *)self.shards.bytes + slot);
    free(self.shards.bytes);
    free(self.items.bytes);
    hx_control_channel_close(&self.channel);
    return status;
}
