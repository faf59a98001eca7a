#include "engine/dist/dist_sequence.h"

#include "base/clock.h"
#include "engine/dist/reshard.h"
#include "kvstore/remote_source.h"

#include <stdio.h>

hx_status hx_dist_sequence_open(hx_control_channel *channel, hx_store *store, const hx_dist_prompt *prompt,
                                hx_dist_sequence *sequence)
{
    hx_namespace_info space;
    HX_TRY(hx_store_get_namespace(store, prompt->tenant, prompt->namespace_name, &space));
    if (prompt->salt_bytes > HX_MAX_SALT_BYTES)
        return HX_FAIL(HX_INVALID, "a salt has at most %d bytes, not %zu", HX_MAX_SALT_BYTES, prompt->salt_bytes);
    *sequence = (hx_dist_sequence){
        .channel = channel, .store = store, .identity = {.spec = space.spec, .salt_bytes = prompt->salt_bytes}};
    snprintf(sequence->identity.namespace_name, sizeof sequence->identity.namespace_name, "%s", space.name);
    if (prompt->salt_bytes)
        memcpy(sequence->identity.salt, prompt->salt, prompt->salt_bytes);
    HX_TRY(hx_sequence_shard_open(store, channel->shard_map, &sequence->identity, prompt->tokens, prompt->token_count,
                                  &sequence->own));
    hx_chain_source tokens = {prompt->tokens, prompt->token_count, prompt->salt, .salt_bytes = prompt->salt_bytes};
    if (prompt->pool_deadline_ns)
        hx_store_pull(store, prompt->tenant, prompt->namespace_name, &tokens,
                      channel->world ? NULL : sequence->own.sequence, prompt->pool_deadline_ns);
    return HX_OK;
}

const uint32_t *hx_dist_sequence_tokens(const hx_dist_sequence *sequence, size_t *count_out)
{
    *count_out = sequence->own.tokens.size / sizeof(uint32_t);
    return *count_out ? sequence->own.tokens.bytes : hx_sequence_tokens(sequence->own.sequence, count_out);
}

static hx_status apply_unanswered(hx_dist_sequence *sequence, hx_shard_command command)
{
    command.slot = sequence->slot;
    if (sequence->is_announced)
        hx_control_channel_queue(sequence->channel, command, HX_NO_PAYLOAD, HX_NO_PAYLOAD);
    return hx_sequence_shard_apply(&sequence->own, &command, 0);
}

/* Which answer speaks for all. A poll waits for the slowest before it gives any up; elsewhere being busy is mildest. */
static int severity(hx_command_kind kind, hx_status status)
{
    if (status == HX_BUSY)
        return kind == HX_COMMAND_POLL ? 4 : 1;
    return status == HX_OK ? 0 : status == HX_NO_SPACE ? 2 : 3;
}

static hx_status worst_result(const hx_control_channel *channel, hx_command_kind kind)
{
    uint32_t chosen = 0;
    for (uint32_t process = 1; process < hx_world_count(channel->world); process++)
        if (severity(kind, channel->answers[process].result.status) >
            severity(kind, channel->answers[chosen].result.status))
            chosen = process;
    const hx_error *result = &channel->answers[chosen].result;
    return chosen ? HX_FAIL(result->status, "%s (in process %u)", result->text, chosen) : hx_error_restore(result);
}

static void take_answers(hx_dist_sequence *sequence)
{
    sequence->known_tokens = SIZE_MAX;
    sequence->match = (hx_match){0};
    sequence->streaming = sequence->loaded_layers = sequence->at_quota = sequence->expects_room = 0;
    for (uint32_t process = 0; process < hx_world_count(sequence->channel->world); process++) {
        const hx_shard_answer *answer = &sequence->channel->answers[process];
        sequence->known_tokens = HX_MIN(sequence->known_tokens, answer->known_tokens);
        sequence->match.blocks += answer->match.blocks;
        for (hx_tier level = HX_DEVICE; level < HX_TIERS; level++)
            sequence->match.blocks_at[level] += answer->match.blocks_at[level];
        sequence->loaded_layers += answer->loaded_layers;
        sequence->at_quota |= answer->at_quota;
        sequence->expects_room |= answer->expects_room && answer->result.status == HX_BUSY;
        sequence->streaming |= (uint64_t)answer->is_streamed << process;
    }
}

/* A failure is the world's; the processes' own results are in the control channel's answers. */
static hx_status apply_everywhere(hx_dist_sequence *sequence, hx_shard_command command)
{
    command.slot = sequence->slot;
    hx_control_channel_queue(sequence->channel, command, HX_NO_PAYLOAD, HX_NO_PAYLOAD);
    hx_control_channel_send(sequence->channel);
    hx_shard_answer own =
        hx_sequence_shard_answer(&sequence->own, hx_sequence_shard_apply(&sequence->own, &command, 0));
    HX_TRY(hx_control_channel_answer(sequence->channel, &own));
    take_answers(sequence);
    return HX_OK;
}

static uint64_t who_failed(const hx_control_channel *channel)
{
    uint64_t processes = 0;
    for (uint32_t process = 0; process < hx_world_count(channel->world); process++)
        processes |= (uint64_t)(channel->answers[process].result.status != HX_OK) << process;
    return processes;
}

static hx_status open_whole(const hx_dist_sequence *sequence, hx_chain **chain_out)
{
    const hx_sequence_identity *identity = &sequence->identity;
    size_t count;
    const uint32_t *tokens = hx_dist_sequence_tokens(sequence, &count);
    hx_chain *chain;
    HX_TRY(hx_chain_create(sequence->store, identity->spec.tenant, identity->namespace_name, tokens, count,
                           identity->salt, identity->salt_bytes, &chain));
    hx_key then = hx_spec_digest(&identity->spec), now = hx_spec_digest(hx_chain_spec(chain));
    if (!hx_key_equal(&then, &now)) {
        hx_chain_free(chain);
        return HX_FAIL(HX_NOT_FOUND, "the namespace '%s' has been replaced by another model's",
                       identity->namespace_name);
    }
    *chain_out = chain;
    return HX_OK;
}

/* Gives the blocks that all the shards then have, or 0 if the world has failed. */
static size_t reshard(hx_dist_sequence *sequence, const hx_chain *whole, bool to_whole, size_t first, size_t end,
                      int64_t timeout_ms)
{
    hx_control_channel *channel = sequence->channel;
    uint32_t capacity = hx_reshard_capacity(&sequence->identity.spec);
    hx_reshard_range range = {{(uint32_t)first, (uint32_t)HX_MIN(end - first, capacity)}, to_whole};
    hx_control_channel_queue(channel, (hx_shard_command){HX_COMMAND_RESHARD, sequence->slot, .timeout_ms = timeout_ms},
                             (hx_payload){&range, sizeof range}, HX_NO_PAYLOAD);
    hx_control_channel_send(channel);
    if (hx_reshard(channel, &sequence->own, whole, &range, timeout_ms) != HX_OK)
        return 0;
    size_t tokens = SIZE_MAX;
    for (uint32_t process = 0; process < hx_world_count(channel->world); process++)
        tokens = HX_MIN(tokens, channel->answers[process].known_tokens);
    return tokens / HX_KERNEL_BLOCK_TOKENS;
}

void hx_dist_sequence_end_reshard(hx_dist_sequence *sequence)
{
    hx_chain_free(sequence->resharding.whole);
    sequence->resharding.whole = NULL;
}

static void start_scatter(hx_dist_sequence *sequence)
{
    hx_chain *whole;
    if (open_whole(sequence, &whole) != HX_OK)
        return;
    size_t end = hx_chain_lookup(whole).blocks;
    sequence->resharding = (hx_reshard_progress){whole, false, end ? reshard(sequence, whole, false, 0, 0, 0) : 0, end};
}

void hx_dist_sequence_start_gather(hx_dist_sequence *sequence)
{
    hx_chain *whole;
    if (sequence->is_announced && open_whole(sequence, &whole) == HX_OK)
        sequence->resharding =
            (hx_reshard_progress){whole, true, hx_chain_lookup(whole).blocks, hx_chain_blocks(whole)};
}

hx_status hx_dist_sequence_reshard_some(hx_dist_sequence *sequence, int64_t timeout_ms)
{
    hx_reshard_progress *own = &sequence->resharding;
    size_t had = own->had;
    int64_t due_ns = hx_deadline_in_ms(timeout_ms);
    if (had < own->end) {
        size_t scattered = reshard(sequence, own->whole, own->to_whole, had, own->end, timeout_ms);
        own->had = own->to_whole ? hx_chain_lookup(own->whole).blocks : scattered;
    }
    if (own->had < own->end && (own->had > had || hx_now_ns() >= due_ns))
        return own->had > had ? HX_BUSY : HX_TIMEOUT;
    hx_dist_sequence_end_reshard(sequence);
    return HX_OK;
}

hx_status hx_dist_sequence_announce(hx_dist_sequence *sequence)
{
    hx_control_channel *channel = sequence->channel;
    if (sequence->is_announced || !channel->world)
        return HX_OK;
    HX_TRY(hx_control_channel_take_slot(channel, &sequence->slot));
    sequence->is_announced = true;
    const hx_buffer *tokens = &sequence->own.tokens;
    hx_control_channel_queue(
        channel, (hx_shard_command){HX_COMMAND_OPEN, sequence->slot, .amount = tokens->size / sizeof(uint32_t)},
        (hx_payload){&sequence->identity, sizeof sequence->identity}, (hx_payload){tokens->bytes, tokens->size});
    hx_control_channel_send(channel);
    HX_TRY(hx_control_channel_answer(channel, &(hx_shard_answer){0}));
    hx_status status = worst_result(channel, HX_COMMAND_OPEN);
    if (status == HX_OK)
        start_scatter(sequence);
    return status;
}

/* It waits for the followers, or a delete after the request could overtake their last commit. */
void hx_dist_sequence_close(hx_dist_sequence *sequence)
{
    hx_dist_sequence_end_reshard(sequence);
    if (!sequence->is_announced) {
        hx_sequence_shard_close(&sequence->own);
        return;
    }
    (void)apply_everywhere(sequence, (hx_shard_command){.kind = HX_COMMAND_CLOSE});
    hx_control_channel_free_slot(sequence->channel, sequence->slot);
}

/* A process may have lost its directory, found damage, or evicted more than the others. */
static hx_status apply_and_agree(hx_dist_sequence *sequence, hx_shard_command command)
{
    sequence->reserved_tokens = sequence->short_of_room = 0;
    HX_TRY(apply_everywhere(sequence, command));
    hx_error result;
    hx_error_save(&result, worst_result(sequence->channel, command.kind));
    bool expects_room = sequence->expects_room;
    if (sequence->channel->world)
        HX_TRY(apply_everywhere(sequence, (hx_shard_command){HX_COMMAND_TRIM, .amount = sequence->known_tokens}));
    sequence->expects_room = expects_room;
    return hx_error_restore(&result);
}

hx_status hx_dist_sequence_load(hx_dist_sequence *sequence)
{
    return apply_and_agree(sequence, (hx_shard_command){.kind = HX_COMMAND_LOAD});
}

hx_status hx_dist_sequence_rewind(hx_dist_sequence *sequence)
{
    return apply_and_agree(sequence, (hx_shard_command){.kind = HX_COMMAND_REWIND});
}

hx_status hx_dist_sequence_poll(hx_dist_sequence *sequence)
{
    HX_TRY(apply_everywhere(sequence, (hx_shard_command){.kind = HX_COMMAND_POLL}));
    return worst_result(sequence->channel, HX_COMMAND_POLL);
}

hx_status hx_dist_sequence_reserve(hx_dist_sequence *sequence, size_t global_tokens)
{
    if (global_tokens <= sequence->reserved_tokens)
        return HX_OK;
    HX_TRY(apply_everywhere(sequence, (hx_shard_command){HX_COMMAND_RESERVE, .amount = global_tokens}));
    sequence->short_of_room = who_failed(sequence->channel);
    if (!sequence->short_of_room)
        sequence->reserved_tokens = hx_round_up(global_tokens, HX_KERNEL_BLOCK_TOKENS);
    return worst_result(sequence->channel, HX_COMMAND_RESERVE);
}

hx_status hx_dist_sequence_offload(hx_dist_sequence *sequence, size_t blocks)
{
    uint64_t chosen = sequence->short_of_room ? sequence->short_of_room : sequence->streaming;
    size_t own_blocks = hx_div_up(blocks, hx_world_count(sequence->channel->world));
    HX_TRY(apply_everywhere(sequence, (hx_shard_command){HX_COMMAND_OFFLOAD, .amount = own_blocks, .chosen = chosen}));
    return who_failed(sequence->channel) == chosen ? worst_result(sequence->channel, HX_COMMAND_OFFLOAD) : HX_OK;
}

hx_status hx_dist_sequence_append(hx_dist_sequence *sequence, uint32_t token)
{
    return apply_unanswered(sequence, (hx_shard_command){HX_COMMAND_APPEND, .amount = token});
}

void hx_dist_sequence_commit(hx_dist_sequence *sequence, size_t global_tokens)
{
    apply_unanswered(sequence, (hx_shard_command){HX_COMMAND_COMMIT, .amount = global_tokens});
}

void hx_dist_sequence_preempt(hx_dist_sequence *sequence)
{
    sequence->reserved_tokens = sequence->streaming = 0;
    apply_unanswered(sequence, (hx_shard_command){.kind = HX_COMMAND_PREEMPT});
}

void hx_dist_sequence_add_to_step(hx_dist_sequence *sequence, hx_step_item *item)
{
    hx_step_entry entry = {item->tokens, item->output, sequence->streaming != 0};
    hx_control_channel_queue(sequence->channel, (hx_shard_command){HX_COMMAND_ADD_TO_STEP, .slot = sequence->slot},
                             (hx_payload){&entry, sizeof entry}, HX_NO_PAYLOAD);
    *item = hx_sequence_shard_item(&sequence->own, &entry);
}
