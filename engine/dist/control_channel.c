#include "engine/dist/control_channel.h"

#include <stdlib.h>

void hx_control_channel_open(hx_forward *forward, hx_control_channel *channel_out)
{
    *channel_out = (hx_control_channel){
        .forward = forward, .world = hx_forward_world(forward), .shard_map = hx_forward_shard_map(forward)};
}

void hx_control_channel_close(hx_control_channel *channel)
{
    if (hx_world_index(channel->world) == 0) {
        hx_control_channel_queue(channel, (hx_shard_command){.kind = HX_COMMAND_STOP}, HX_NO_PAYLOAD, HX_NO_PAYLOAD);
        hx_control_channel_send(channel);
    }
    free(channel->commands.bytes);
    free(channel->slots.bytes);
    free(channel->messages.bytes);
    free(channel->item_results.bytes);
}

/* A process that drops part of a message is out of step for good. */
static hx_status add(const hx_control_channel *channel, hx_buffer *buffer, const void *bytes, size_t size)
{
    hx_status status = hx_buffer_append(buffer, bytes, size);
    return status == HX_OK ? HX_OK : hx_world_fail(channel->world, status);
}

static void add_message(hx_control_channel *channel, hx_world_message message)
{
    add(channel, &channel->messages, &message, sizeof message);
}

static hx_status sendrecv_messages(hx_control_channel *channel)
{
    size_t count = channel->messages.size / sizeof(hx_world_message);
    channel->messages.size = 0;
    return hx_world_sendrecv(channel->world, HX_CONTROL_CHANNEL, channel->messages.bytes, count);
}

/* ---- Commands */

hx_status hx_control_channel_take_slot(hx_control_channel *channel, uint32_t *slot_out)
{
    HX_TRY(add(channel, &channel->slots, NULL, 1));
    char *vacant = memchr(channel->slots.bytes, 0, channel->slots.size);
    *vacant = 1;
    *slot_out = (uint32_t)(vacant - (char *)channel->slots.bytes);
    channel->slots.size -= *slot_out + 1 < channel->slots.size;
    return HX_OK;
}

void hx_control_channel_free_slot(hx_control_channel *channel, uint32_t slot)
{
    ((char *)channel->slots.bytes)[slot] = 0;
}

void hx_control_channel_queue(hx_control_channel *channel, hx_shard_command command, hx_payload head, hx_payload tail)
{
    if (!channel->world || hx_world_check(channel->world) != HX_OK)
        return;
    command.payload_bytes = hx_round_up(head.size + tail.size, sizeof(uint64_t));
    add(channel, &channel->commands, &command, sizeof command);
    add(channel, &channel->commands, head.bytes, head.size);
    add(channel, &channel->commands, tail.bytes, tail.size);
    add(channel, &channel->commands, NULL, command.payload_bytes - head.size - tail.size);
}

void hx_control_channel_send(hx_control_channel *channel)
{
    uint64_t size = channel->commands.size;
    if (!size)
        return;
    for (uint32_t process = 1; process < hx_world_count(channel->world); process++) {
        add_message(channel, (hx_world_message){process, .from = &size, .bytes = sizeof size});
        add_message(channel, (hx_world_message){process, .from = channel->commands.bytes, .bytes = size});
    }
    sendrecv_messages(channel);
    channel->commands.size = 0;
}

hx_status hx_control_channel_receive(hx_control_channel *channel)
{
    uint64_t size = 0;
    channel->commands.size = 0;
    HX_TRY(hx_world_await_leader(channel->world, HX_CONTROL_CHANNEL, &size, sizeof size));
    HX_TRY(add(channel, &channel->commands, NULL, size));
    return hx_world_await_leader(channel->world, HX_CONTROL_CHANNEL, channel->commands.bytes, size);
}

/* ---- Answers */

/* These bytes of `process` go to the leader, which has them at the same place. */
static void send_to_leader(hx_control_channel *channel, uint32_t process, void *bytes, size_t size)
{
    if (hx_world_index(channel->world) == 0)
        add_message(channel, (hx_world_message){process, .to = bytes, .bytes = size});
    else if (hx_world_index(channel->world) == process)
        add_message(channel, (hx_world_message){0, .from = bytes, .bytes = size});
}

hx_status hx_control_channel_answer(hx_control_channel *channel, const hx_shard_answer *own)
{
    channel->answers[hx_world_index(channel->world)] = *own;
    for (uint32_t process = 1; process < hx_world_count(channel->world); process++)
        send_to_leader(channel, process, &channel->answers[process], sizeof(hx_shard_answer));
    return channel->world ? sendrecv_messages(channel) : HX_OK;
}

/* ---- Steps */

/* What a process has of one item. */
typedef struct item_result {
    hx_best best;
    uint32_t lacks_blocks;
} item_result;

/* The first of equals wins, as among threads. One process's missing blocks are dealt with at a time; another shows
 * again. */
static hx_status join_item_results(const hx_control_channel *channel, hx_step_item *items, size_t count)
{
    const item_result *each = channel->item_results.bytes;
    for (uint32_t process = 0; process < hx_world_count(channel->world); process++, each += count) {
        for (size_t i = 0; i < count; i++) {
            items[i].lacks_blocks = each[i].lacks_blocks;
            items[i].best = each[i].best.value > items[i].best.value ? each[i].best : items[i].best;
        }
        HX_TRY(hx_error_restore(&channel->answers[process].result));
    }
    return HX_OK;
}

hx_status hx_control_channel_step(hx_control_channel *channel, hx_step_item *items, size_t count,
                                  int64_t load_timeout_ms)
{
    if (!channel->world)
        return hx_forward_step(channel->forward, items, count, load_timeout_ms);
    uint32_t self = hx_world_index(channel->world), processes = hx_world_count(channel->world);
    if (self == 0) {
        hx_shard_command command = {.kind = HX_COMMAND_STEP, .timeout_ms = load_timeout_ms};
        hx_control_channel_queue(channel, command, HX_NO_PAYLOAD, HX_NO_PAYLOAD);
        hx_control_channel_send(channel);
    }
    HX_TRY(hx_world_check(channel->world));
    channel->item_results.size = 0;
    HX_TRY(add(channel, &channel->item_results, NULL, processes * count * sizeof(item_result)));
    item_result *item_results = channel->item_results.bytes;
    hx_shard_answer own = {0};
    hx_error_save(&own.result, hx_forward_step(channel->forward, items, count, load_timeout_ms));
    if (own.result.status != HX_OK && own.result.status != hx_forward_missing_blocks(channel->forward)) {
        hx_world_fail(channel->world, own.result.status);
        return hx_world_check(channel->world); /* the first cause, which may be elsewhere */
    }
    for (size_t i = 0; i < count; i++)
        item_results[self * count + i] = (item_result){items[i].best, items[i].lacks_blocks};
    for (uint32_t process = 1; process < processes; process++)
        send_to_leader(channel, process, item_results + process * count, count * sizeof(item_result));
    HX_TRY(hx_control_channel_answer(channel, &own));
    return self == 0 ? join_item_results(channel, items, count) : HX_OK;
}
