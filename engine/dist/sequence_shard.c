#include "engine/dist/sequence_shard.h"

#include "engine/model/registration.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

static hx_namespace_spec spec_of_shard(const hx_namespace_spec *whole, hx_shard_map shard_map)
{
    hx_namespace_spec spec = *whole;
    const uint32_t place[] = {shard_map.kvp, shard_map.ranks.first, shard_map.ranks.count};
    spec.fingerprint = hx_key_child(&whole->fingerprint, place, HX_COUNT(place), NULL, 0);
    return spec;
}

bool hx_is_shard_namespace(const hx_namespace_info *space, const hx_namespace_spec *whole)
{
    const char *place = strrchr(space->name, ':');
    if (!place || strncmp(place, ":kvp", strlen(":kvp")) != 0)
        return false;
    char *end;
    uint32_t first = (uint32_t)strtoul(place + strlen(":kvp"), &end, 10);
    uint32_t last = (uint32_t)strtoul(end + (*end == '-'), &end, 10);
    uint32_t kvp = (uint32_t)strtoul(end + (*end == '/'), NULL, 10);
    hx_namespace_spec spec = spec_of_shard(whole, (hx_shard_map){kvp, {first, last - first + 1}});
    hx_key digest = hx_spec_digest(&spec);
    return hx_key_equal(&digest, &space->digest);
}

static hx_status register_shard(hx_store *store, hx_shard_map shard_map, const hx_sequence_identity *identity,
                                hx_namespace_info *info_out)
{
    hx_model_name name;
    snprintf(name.text, sizeof name.text, "%.100s:kvp%u-%u/%u", identity->namespace_name,
             (uint8_t)shard_map.ranks.first, (uint8_t)(shard_map.ranks.first + shard_map.ranks.count - 1),
             (uint8_t)shard_map.kvp);
    hx_namespace_spec spec = spec_of_shard(&identity->spec, shard_map);
    return hx_model_register(store, name, &spec, info_out);
}

static hx_status append(hx_sequence_shard *shard, uint32_t token)
{
    if (hx_shard_map_is_whole(shard->shard_map))
        return hx_sequence_append(shard->sequence, token);
    HX_TRY(hx_buffer_append(&shard->tokens, &token, sizeof token));
    size_t count = shard->tokens.size / sizeof token;
    const uint32_t *end = (const uint32_t *)shard->tokens.bytes + count;
    if (count % HX_KERNEL_BLOCK_TOKENS == 0)
        shard->key = hx_key_child(&shard->key, end - HX_KERNEL_BLOCK_TOKENS, HX_KERNEL_BLOCK_TOKENS, NULL, 0);
    bool is_own =
        hx_shard_map_own_tokens(shard->shard_map, count) > hx_shard_map_own_tokens(shard->shard_map, count - 1);
    return is_own ? hx_sequence_append_marked(shard->sequence, token, &shard->key) : HX_OK;
}

hx_status hx_sequence_shard_open(hx_store *store, hx_shard_map shard_map, const hx_sequence_identity *identity,
                                 const uint32_t *tokens, size_t count, hx_sequence_shard *shard)
{
    bool whole = hx_shard_map_is_whole(shard_map);
    hx_key digest = hx_spec_digest(&identity->spec);
    *shard =
        (hx_sequence_shard){.shard_map = shard_map, .key = hx_key_root(&digest, identity->salt, identity->salt_bytes)};
    hx_namespace_info own;
    if (!whole)
        HX_TRY(register_shard(store, shard_map, identity, &own));
    hx_chain *chain;
    HX_TRY(hx_chain_create(store, identity->spec.tenant, whole ? identity->namespace_name : own.name, tokens,
                           whole ? count : 0, identity->salt, identity->salt_bytes, &chain));
    HX_TRY(hx_sequence_open(chain, &shard->sequence));
    for (size_t i = 0; i < count && !whole; i++)
        HX_TRY(append(shard, tokens[i]));
    return hx_sequence_check_own_fit(shard->sequence);
}

void hx_sequence_shard_close(hx_sequence_shard *shard)
{
    hx_sequence_close(shard->sequence);
    free(shard->tokens.bytes);
    *shard = (hx_sequence_shard){0};
}

hx_status hx_sequence_shard_apply(hx_sequence_shard *shard, const hx_shard_command *command, uint32_t process)
{
    hx_sequence *sequence = shard->sequence;
    size_t own_tokens = sequence ? hx_shard_map_own_tokens(shard->shard_map, command->amount) : 0;
    switch (command->kind) {
    case HX_COMMAND_LOAD:
        shard->loaded_layers = 0;
        return hx_sequence_load(sequence, 0);
    case HX_COMMAND_POLL:
        return hx_sequence_poll(sequence, &shard->loaded_layers);
    case HX_COMMAND_REWIND:
        hx_sequence_rewind(sequence, 0);
        return HX_OK;
    case HX_COMMAND_TRIM:
        if (hx_sequence_known_tokens(sequence) > own_tokens)
            hx_sequence_trim(sequence, own_tokens / HX_KERNEL_BLOCK_TOKENS);
        return HX_OK;
    case HX_COMMAND_RESERVE:
        return hx_sequence_reserve(sequence, own_tokens, 0);
    case HX_COMMAND_OFFLOAD:
        return command->chosen >> process & 1 ? hx_sequence_shed(sequence, command->amount) : HX_OK;
    case HX_COMMAND_APPEND:
        return append(shard, (uint32_t)command->amount);
    case HX_COMMAND_COMMIT:
        hx_sequence_commit(sequence, own_tokens);
        return HX_OK;
    case HX_COMMAND_PREEMPT:
        hx_sequence_park(sequence);
        return HX_OK;
    default:
        assert(command->kind == HX_COMMAND_CLOSE);
        hx_sequence_shard_close(shard);
        return HX_OK;
    }
}

hx_shard_answer hx_sequence_shard_answer(const hx_sequence_shard *shard, hx_status status)
{
    hx_shard_answer answer = {.loaded_layers = shard->loaded_layers};
    hx_error_save(&answer.result, status);
    if (!shard->sequence)
        return answer;
    answer.known_tokens = hx_shard_map_position(shard->shard_map, hx_sequence_known_tokens(shard->sequence));
    answer.match = hx_sequence_match(shard->sequence);
    answer.at_quota = hx_sequence_is_at_quota(shard->sequence);
    answer.expects_room = hx_sequence_expects_room(shard->sequence);
    answer.is_streamed = hx_sequence_is_streamed(shard->sequence);
    return answer;
}

hx_step_item hx_sequence_shard_item(const hx_sequence_shard *shard, const hx_step_entry *entry)
{
    return (hx_step_item){shard->sequence, entry->tokens, entry->output, .all_tokens = shard->tokens.bytes,
                          .is_streamed = entry->is_streamed};
}
