#include "engine/dist/dist_sequence.h"

#include "base/clock.h"
#include "engine/dist/reshard.h"
#include "engine/exec/workspace.h"

#include <stdio.h>

static const hx_block_bytes NOTHING;

hx_status hx_joint_open(hx_relay *relay, hx_store *store, const hx_request *request, hx_joint *joint)
{
    hx_namespace_info space;
    HX_TRY(hx_store_get_namespace(store, request->tenant, request->namespace_name, &space));
    if (request->salt_bytes > HX_MAX_SALT_BYTES)
        return HX_FAIL(HX_INVALID, "a salt has at most %d bytes, not %zu", HX_MAX_SALT_BYTES, request->salt_bytes);
    *joint =
        (hx_joint){.relay = relay, .store = store, .opening = {.spec = space.spec, .salt_bytes = request->salt_bytes}};
    snprintf(joint->opening.namespace_name, sizeof joint->opening.namespace_name, "%s", space.name);
    if (request->salt_bytes)
        memcpy(joint->opening.salt, request->salt, request->salt_bytes);
    return hx_portion_open(store, relay->forward->stripe, &joint->opening, request->prompt, request->prompt_tokens,
                           &joint->own);
}

const uint32_t *hx_joint_tokens(const hx_joint *joint, size_t *count_out)
{
    *count_out = joint->own.tokens.size / sizeof(uint32_t);
    return *count_out ? joint->own.tokens.bytes : hx_sequence_tokens(joint->own.sequence, count_out);
}

static hx_status tell(hx_joint *joint, hx_order order)
{
    order.slot = joint->slot;
    if (joint->is_announced)
        hx_relay_queue(joint->relay, order, NOTHING, NOTHING);
    return hx_portion_obey(&joint->own, &order, 0);
}

/* Which answer speaks for all. A poll waits for the slowest before it gives any up; elsewhere being busy is mildest. */
static int gravity(hx_order_kind kind, hx_status status)
{
    if (status == HX_BUSY)
        return kind == HX_ORDER_POLL ? 4 : 1;
    return status == HX_OK ? 0 : status == HX_NO_SPACE ? 2 : 3;
}

static hx_status gravest(const hx_relay *relay, hx_order_kind kind)
{
    uint32_t chosen = 0;
    for (uint32_t process = 1; process < hx_world_count(relay->world); process++)
        if (gravity(kind, relay->answers[process].result.status) > gravity(kind, relay->answers[chosen].result.status))
            chosen = process;
    const hx_error *result = &relay->answers[chosen].result;
    return chosen ? HX_FAIL(result->status, "%s (in process %u)", result->text, chosen) : hx_error_restore(result);
}

static void take_answers(hx_joint *joint)
{
    joint->known_tokens = SIZE_MAX;
    joint->match = (hx_match){0};
    joint->streaming = joint->loaded_layers = joint->at_quota = joint->expects_room = 0;
    for (uint32_t process = 0; process < hx_world_count(joint->relay->world); process++) {
        const hx_answer *answer = &joint->relay->answers[process];
        joint->known_tokens = HX_MIN(joint->known_tokens, answer->known_tokens);
        joint->match.blocks += answer->match.blocks;
        for (hx_tier level = HX_DEVICE; level < HX_TIERS; level++)
            joint->match.blocks_at[level] += answer->match.blocks_at[level];
        joint->loaded_layers += answer->loaded_layers;
        joint->at_quota |= answer->at_quota;
        joint->expects_room |= answer->expects_room && answer->result.status == HX_BUSY;
        joint->streaming |= (uint64_t)answer->is_streamed << process;
    }
}

/* A failure is the world's; the processes' own results are in the relay's answers. */
static hx_status ask(hx_joint *joint, hx_order order)
{
    order.slot = joint->slot;
    hx_relay_queue(joint->relay, order, NOTHING, NOTHING);
    hx_relay_send(joint->relay);
    hx_answer own = hx_portion_answer(&joint->own, hx_portion_obey(&joint->own, &order, 0));
    HX_TRY(hx_relay_answer(joint->relay, &own));
    take_answers(joint);
    return HX_OK;
}

static uint64_t who_failed(const hx_relay *relay)
{
    uint64_t processes = 0;
    for (uint32_t process = 0; process < hx_world_count(relay->world); process++)
        processes |= (uint64_t)(relay->answers[process].result.status != HX_OK) << process;
    return processes;
}

static hx_status open_whole(const hx_joint *joint, hx_chain **chain_out)
{
    const hx_opening *opening = &joint->opening;
    size_t count;
    const uint32_t *tokens = hx_joint_tokens(joint, &count);
    hx_chain *chain;
    HX_TRY(hx_chain_create(joint->store, opening->spec.tenant, opening->namespace_name, tokens, count, opening->salt,
                           opening->salt_bytes, &chain));
    hx_key then = hx_spec_digest(&opening->spec), now = hx_spec_digest(hx_chain_spec(chain));
    if (!hx_key_equal(&then, &now)) {
        hx_chain_free(chain);
        return HX_FAIL(HX_NOT_FOUND, "the namespace '%s' has been replaced by another model's",
                       opening->namespace_name);
    }
    *chain_out = chain;
    return HX_OK;
}

/* Gives the blocks that all the stripes then have, or 0 if the world has failed. */
static size_t ferry(hx_joint *joint, const hx_chain *whole, bool to_whole, size_t first, size_t end, int64_t timeout_ms)
{
    hx_relay *relay = joint->relay;
    uint32_t capacity = hx_ferry_capacity(&joint->opening.spec);
    hx_crossing crossing = {{(uint32_t)first, (uint32_t)HX_MIN(end - first, capacity)}, to_whole};
    hx_relay_queue(relay, (hx_order){HX_ORDER_FERRY, joint->slot, .timeout_ms = timeout_ms},
                   (hx_block_bytes){0, &crossing, sizeof crossing}, NOTHING);
    hx_relay_send(relay);
    if (hx_ferry(relay, &joint->own, whole, &crossing, timeout_ms) != HX_OK)
        return 0;
    size_t tokens = SIZE_MAX;
    for (uint32_t process = 0; process < hx_world_count(relay->world); process++)
        tokens = HX_MIN(tokens, relay->answers[process].known_tokens);
    return tokens / HX_KERNEL_BLOCK_TOKENS;
}

void hx_joint_end_transfer(hx_joint *joint)
{
    hx_chain_free(joint->transfer.whole);
    joint->transfer.whole = NULL;
}

static void start_deal(hx_joint *joint)
{
    hx_chain *whole;
    if (open_whole(joint, &whole) != HX_OK)
        return;
    size_t end = hx_chain_lookup(whole).blocks;
    joint->transfer = (hx_joint_transfer){whole, false, end ? ferry(joint, whole, false, 0, 0, 0) : 0, end};
}

void hx_joint_start_gather(hx_joint *joint)
{
    hx_chain *whole;
    if (joint->is_announced && open_whole(joint, &whole) == HX_OK)
        joint->transfer = (hx_joint_transfer){whole, true, hx_chain_lookup(whole).blocks, hx_chain_blocks(whole)};
}

hx_status hx_joint_move_some(hx_joint *joint, int64_t timeout_ms)
{
    hx_joint_transfer *own = &joint->transfer;
    size_t had = own->had;
    int64_t due_ns = hx_deadline_in_ms(timeout_ms);
    if (had < own->end) {
        size_t dealt = ferry(joint, own->whole, own->to_whole, had, own->end, timeout_ms);
        own->had = own->to_whole ? hx_chain_lookup(own->whole).blocks : dealt;
    }
    if (own->had < own->end && (own->had > had || hx_now_ns() >= due_ns))
        return own->had > had ? HX_BUSY : HX_TIMEOUT;
    hx_joint_end_transfer(joint);
    return HX_OK;
}

hx_status hx_joint_announce(hx_joint *joint)
{
    hx_relay *relay = joint->relay;
    if (joint->is_announced || !relay->world)
        return HX_OK;
    HX_TRY(hx_relay_take_slot(relay, &joint->slot));
    joint->is_announced = true;
    const hx_buffer *tokens = &joint->own.tokens;
    hx_relay_queue(relay, (hx_order){HX_ORDER_OPEN, joint->slot, .amount = tokens->size / sizeof(uint32_t)},
                   (hx_block_bytes){0, &joint->opening, sizeof joint->opening},
                   (hx_block_bytes){0, tokens->bytes, tokens->size});
    hx_relay_send(relay);
    HX_TRY(hx_relay_answer(relay, &(hx_answer){0}));
    hx_status status = gravest(relay, HX_ORDER_OPEN);
    if (status == HX_OK)
        start_deal(joint);
    return status;
}

/* It waits for the followers, or a delete after the request could overtake their last commit. */
void hx_joint_close(hx_joint *joint)
{
    hx_joint_end_transfer(joint);
    if (!joint->is_announced) {
        hx_portion_close(&joint->own);
        return;
    }
    (void)ask(joint, (hx_order){.kind = HX_ORDER_CLOSE});
    hx_relay_free_slot(joint->relay, joint->slot);
}

/* A process may have lost its directory, found damage, or evicted more than the others. */
static hx_status ask_and_agree(hx_joint *joint, hx_order order)
{
    joint->reserved_tokens = joint->short_of_room = 0;
    HX_TRY(ask(joint, order));
    hx_error result;
    hx_error_save(&result, gravest(joint->relay, order.kind));
    bool expects_room = joint->expects_room;
    if (joint->relay->world)
        HX_TRY(ask(joint, (hx_order){HX_ORDER_TRIM, .amount = joint->known_tokens}));
    joint->expects_room = expects_room;
    return hx_error_restore(&result);
}

hx_status hx_joint_load(hx_joint *joint)
{
    return ask_and_agree(joint, (hx_order){.kind = HX_ORDER_LOAD});
}

hx_status hx_joint_rewind(hx_joint *joint)
{
    return ask_and_agree(joint, (hx_order){.kind = HX_ORDER_REWIND});
}

hx_status hx_joint_poll(hx_joint *joint)
{
    HX_TRY(ask(joint, (hx_order){.kind = HX_ORDER_POLL}));
    return gravest(joint->relay, HX_ORDER_POLL);
}

hx_status hx_joint_reserve(hx_joint *joint, size_t global_tokens)
{
    if (global_tokens <= joint->reserved_tokens)
        return HX_OK;
    HX_TRY(ask(joint, (hx_order){HX_ORDER_RESERVE, .amount = global_tokens}));
    joint->short_of_room = who_failed(joint->relay);
    if (!joint->short_of_room)
        joint->reserved_tokens = hx_round_up(global_tokens, HX_KERNEL_BLOCK_TOKENS);
    return gravest(joint->relay, HX_ORDER_RESERVE);
}

hx_status hx_joint_shed(hx_joint *joint, size_t blocks)
{
    uint64_t chosen = joint->short_of_room ? joint->short_of_room : joint->streaming;
    size_t own_blocks = hx_div_up(blocks, hx_world_count(joint->relay->world));
    HX_TRY(ask(joint, (hx_order){HX_ORDER_SHED, .amount = own_blocks, .chosen = chosen}));
    return who_failed(joint->relay) == chosen ? gravest(joint->relay, HX_ORDER_SHED) : HX_OK;
}

hx_status hx_joint_append(hx_joint *joint, uint32_t token)
{
    return tell(joint, (hx_order){HX_ORDER_APPEND, .amount = token});
}

void hx_joint_commit(hx_joint *joint, size_t global_tokens)
{
    tell(joint, (hx_order){HX_ORDER_COMMIT, .amount = global_tokens});
}

void hx_joint_park(hx_joint *joint)
{
    joint->reserved_tokens = joint->streaming = 0;
    tell(joint, (hx_order){.kind = HX_ORDER_PARK});
}

void hx_joint_enlist(hx_joint *joint, hx_step_item *item)
{
    hx_enlistment enlistment = {item->tokens, item->output, joint->streaming != 0};
    hx_relay_queue(joint->relay, (hx_order){HX_ORDER_ENLIST, .slot = joint->slot},
                   (hx_block_bytes){0, &enlistment, sizeof enlistment}, NOTHING);
    *item = hx_portion_item(&joint->own, &enlistment);
}
