#include "engine/dist/sequence_shard.h"

#include "engine/model/registration.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

static hx_namespace_spec spec_of_stripe(const hx_namespace_spec *whole, hx_shard_map stripe)
{
    hx_namespace_spec spec = *whole;
    const uint32_t place[] = {stripe.kvp, stripe.ranks.first, stripe.ranks.count};
    spec.fingerprint = hx_key_child(&whole->fingerprint, place, HX_COUNT(place), NULL, 0);
    return spec;
}

bool hx_portion_is_stripe_of(const hx_namespace_info *space, const hx_namespace_spec *whole)
{
    const char *place = strrchr(space->name, ':');
    if (!place || strncmp(place, ":kvp", strlen(":kvp")) != 0)
        return false;
    char *end;
    uint32_t first = (uint32_t)strtoul(place + strlen(":kvp"), &end, 10);
    uint32_t last = (uint32_t)strtoul(end + (*end == '-'), &end, 10);
    uint32_t kvp = (uint32_t)strtoul(end + (*end == '/'), NULL, 10);
    hx_namespace_spec spec = spec_of_stripe(whole, (hx_shard_map){kvp, {first, last - first + 1}});
    hx_key digest = hx_spec_digest(&spec);
    return hx_key_equal(&digest, &space->digest);
}

static hx_status register_stripe(hx_store *store, hx_shard_map stripe, const hx_opening *opening,
                                 hx_namespace_info *info_out)
{
    hx_model_name name;
    snprintf(name.text, sizeof name.text, "%.100s:kvp%u-%u/%u", opening->namespace_name, (uint8_t)stripe.ranks.first,
             (uint8_t)(stripe.ranks.first + stripe.ranks.count - 1), (uint8_t)stripe.kvp);
    hx_namespace_spec spec = spec_of_stripe(&opening->spec, stripe);
    return hx_model_register(store, name, &spec, info_out);
}

static hx_status append(hx_portion *portion, uint32_t token)
{
    if (hx_shard_map_is_whole(portion->stripe))
        return hx_sequence_append(portion->sequence, token);
    HX_TRY(hx_buffer_append(&portion->tokens, &token, sizeof token));
    size_t count = portion->tokens.size / sizeof token;
    const uint32_t *end = (const uint32_t *)portion->tokens.bytes + count;
    if (count % HX_KERNEL_BLOCK_TOKENS == 0)
        portion->key = hx_key_child(&portion->key, end - HX_KERNEL_BLOCK_TOKENS, HX_KERNEL_BLOCK_TOKENS, NULL, 0);
    bool is_own = hx_shard_map_own_tokens(portion->stripe, count) > hx_shard_map_own_tokens(portion->stripe, count - 1);
    return is_own ? hx_sequence_append_marked(portion->sequence, token, &portion->key) : HX_OK;
}

hx_status hx_portion_open(hx_store *store, hx_shard_map stripe, const hx_opening *opening, const uint32_t *tokens,
                          size_t count, hx_portion *portion)
{
    bool whole = hx_shard_map_is_whole(stripe);
    hx_key digest = hx_spec_digest(&opening->spec);
    *portion = (hx_portion){.stripe = stripe, .key = hx_key_root(&digest, opening->salt, opening->salt_bytes)};
    hx_namespace_info own;
    if (!whole)
        HX_TRY(register_stripe(store, stripe, opening, &own));
    hx_chain *chain;
    HX_TRY(hx_chain_create(store, opening->spec.tenant, whole ? opening->namespace_name : own.name, tokens,
                           whole ? count : 0, opening->salt, opening->salt_bytes, &chain));
    HX_TRY(hx_sequence_open(chain, &portion->sequence));
    for (size_t i = 0; i < count && !whole; i++)
        HX_TRY(append(portion, tokens[i]));
    return hx_sequence_check_own_fit(portion->sequence);
}

void hx_portion_close(hx_portion *portion)
{
    hx_sequence_close(portion->sequence);
    free(portion->tokens.bytes);
    *portion = (hx_portion){0};
}

hx_status hx_portion_obey(hx_portion *portion, const hx_order *order, uint32_t process)
{
    hx_sequence *sequence = portion->sequence;
    size_t own_tokens = sequence ? hx_shard_map_own_tokens(portion->stripe, order->amount) : 0;
    switch (order->kind) {
    case HX_ORDER_LOAD:
        portion->loaded_layers = 0;
        return hx_sequence_load(sequence, 0);
    case HX_ORDER_POLL:
        return hx_sequence_poll(sequence, &portion->loaded_layers);
    case HX_ORDER_REWIND:
        hx_sequence_rewind(sequence, 0);
        return HX_OK;
    case HX_ORDER_TRIM:
        if (hx_sequence_known_tokens(sequence) > own_tokens)
            hx_sequence_trim(sequence, own_tokens / HX_KERNEL_BLOCK_TOKENS);
        return HX_OK;
    case HX_ORDER_RESERVE:
        return hx_sequence_reserve(sequence, own_tokens, 0);
    case HX_ORDER_SHED:
        return order->chosen >> process & 1 ? hx_sequence_shed(sequence, order->amount) : HX_OK;
    case HX_ORDER_APPEND:
        return append(portion, (uint32_t)order->amount);
    case HX_ORDER_COMMIT:
        hx_sequence_commit(sequence, own_tokens);
        return HX_OK;
    case HX_ORDER_PARK:
        hx_sequence_park(sequence);
        return HX_OK;
    default:
        assert(order->kind == HX_ORDER_CLOSE);
        hx_portion_close(portion);
        return HX_OK;
    }
}

hx_answer hx_portion_answer(const hx_portion *portion, hx_status status)
{
    hx_answer answer = {.loaded_layers = portion->loaded_layers};
    hx_error_save(&answer.result, status);
    if (!portion->sequence)
        return answer;
    answer.known_tokens = hx_shard_map_position(portion->stripe, hx_sequence_known_tokens(portion->sequence));
    answer.match = hx_sequence_match(portion->sequence);
    answer.at_quota = hx_sequence_is_at_quota(portion->sequence);
    answer.expects_room = hx_sequence_expects_room(portion->sequence);
    answer.is_streamed = hx_sequence_is_streamed(portion->sequence);
    return answer;
}

hx_step_item hx_portion_item(const hx_portion *portion, const hx_enlistment *enlistment)
{
    return (hx_step_item){portion->sequence, enlistment->tokens, enlistment->output,
                          .all_tokens = portion->tokens.bytes, .is_streamed = enlistment->is_streamed};
}
