#include "kvstore/index/context_pins.h"

#include "base/size.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/private.h"
#include "kvstore/index/reservation.h"

#include <stdlib.h>

static uint8_t tiers_of(const hx_pin *pin)
{
    unsigned tiers = 0;
    for (size_t tier = 0; pin && tier < HX_TIERS; tier++)
        tiers |= (unsigned)(pin->contexts[tier] > 0) << tier;
    return (uint8_t)tiers;
}

uint8_t hx_kept_tiers(const hx_index *index, const hx_key *key)
{
    return tiers_of(hx_key_table_find(&index->pins, key));
}

uint8_t hx_pinned_tiers(const hx_index *index, const hx_key *key)
{
    const hx_pin *pin = hx_key_table_find(&index->pins, key);
    return pin && pin->contexts[HX_DISK] > pin->timed ? tiers_of(pin) : 0;
}

uint32_t hx_pin_holders(const hx_index *index, const hx_key *key)
{
    const hx_pin *pin = hx_key_table_find(&index->pins, key);
    return pin ? pin->contexts[HX_DISK] - pin->timed : 0;
}

uint64_t hx_pins_limit(const hx_index *index, hx_tier tier)
{
    if (tier == HX_DISK)
        return index->disk.room_bytes / 4 * 3;
    return hx_tier_capacity(index->options, tier) / 2;
}

typedef struct pin_demand {
    uint64_t blocks, bytes;
} pin_demand;

/* Pins cover a prefix of a full group's chain, so there the last blocks tell. */
static pin_demand unpinned(const hx_chain *chain, hx_tier tier)
{
    pin_demand more = {0};
    for (; chain; chain = chain->next_group) {
        size_t blocks = 0;
        for (size_t end = hx_chain_blocks(chain), first = hx_chain_first_needed(chain); end > first; end--) {
            hx_lock_yield(chain->index->lock);
            if (!(hx_kept_tiers(chain->index, &chain->prefix.keys[end]) >> tier & 1))
                blocks++;
            else if (!hx_spec_is_sparse(&chain->space->spec))
                break;
        }
        more = (pin_demand){more.blocks + blocks, more.bytes + blocks * hx_spec_block_bytes(&chain->space->spec)};
    }
    return more;
}

/* As much of its quota as pins may take of the tier, or without any quota an equal part of that. */
static uint64_t tenant_limit(const hx_index *index, const hx_tenant *tenant, hx_tier tier)
{
    uint64_t quota = tenant->quota.bytes[tier], pinned = tenant->quota.pinned_bytes;
    uint64_t of_quota = tier == HX_DISK ? quota / 4 * 3 : quota / 2;
    if (tier == HX_DISK && pinned)
        return quota ? HX_MIN(pinned, of_quota) : pinned;
    return quota ? of_quota : hx_tenant_share(index->options, hx_pins_limit(index, tier));
}

/* What other tenants may yet pin within their reservations. */
static uint64_t kept_for_others(const hx_index *index, const hx_tenant *asker, hx_tier tier)
{
    double pinnable = (double)hx_pins_limit(index, tier) / (double)(hx_tier_capacity(index->options, tier) + 1);
    uint64_t bytes = 0;
    for (const hx_tenant *tenant = index->tenants->items; tenant < index->tenants->items + index->tenants->count;
         tenant++) {
        const hx_tenant_usage *own = &tenant->in[tier];
        uint64_t kept = HX_MIN((uint64_t)(pinnable * (double)own->reserved_bytes), tenant_limit(index, tenant, tier));
        bytes += tenant != asker && kept > own->pinned_bytes ? kept - own->pinned_bytes : 0;
    }
    return bytes;
}

static hx_status check_tier(const hx_chain *chain, hx_tier tier, uint64_t bytes)
{
    const hx_index *index = chain->index;
    const hx_tenant *tenant = chain->space->tenant;
    uint64_t own_limit = tenant_limit(index, tenant, tier);
    if (bytes && index->options->quota_count && tenant->in[tier].pinned_bytes + bytes > own_limit)
        return HX_FAIL(
            HX_NO_SPACE,
            "the context needs %s more pinned in the %s tier, where this tenant may pin %s; delete a context, or "
            "raise the quota",
            hx_size_format(bytes).text, hx_tier_name(tier), hx_size_format(own_limit).text);
    uint64_t limit = hx_pins_limit(index, tier) - kept_for_others(index, tenant, tier);
    if (!bytes || index->counters->tiers[tier].pinned_bytes + bytes <= limit)
        return HX_OK;
    return HX_FAIL(HX_NO_SPACE,
                   "the context needs %s more pinned in the %s tier, where all pins may take %s; delete a context, or "
                   "raise %s",
                   hx_size_format(bytes).text, hx_tier_name(tier), hx_size_format(limit).text, hx_tier_flag(tier));
}

hx_status hx_pins_check(const hx_chain *chain, hx_tier tier)
{
    pin_demand on_disk = unpinned(chain, HX_DISK);
    HX_TRY(check_tier(chain, HX_DISK, on_disk.bytes));
    uint64_t more = on_disk.blocks, most = hx_most_pinned_blocks(chain->index->options->max_blocks);
    if (more && chain->index->options->quota_count &&
        chain->space->tenant->pin_count + more >
            hx_tenant_share(chain->index->options, HX_MIN(most, chain->index->disk.max_pinned_blocks)))
        return HX_FAIL(HX_NO_SPACE, "this tenant's named contexts have its part of the index's blocks; delete one");
    if (chain->index->pins.count + more > most)
        return HX_FAIL(HX_NO_SPACE,
                       "named contexts have three quarters of the index's blocks; delete one, or raise --max-blocks");
    if (tier == HX_DISK)
        return HX_OK;
    uint64_t bytes = unpinned(chain, tier).bytes;
    HX_TRY(check_tier(chain, tier, bytes));
    if (tier == HX_DRAM && !hx_dram_may_hold(chain->index, chain->space->tenant, (hx_hold){.named_bytes = bytes}))
        return HX_FAIL(HX_BUSY,
                       "busy: all of the dram tier that is not reserved is leased; try again, or raise --dram");
    return HX_OK;
}

hx_status hx_pins_check_index(const hx_index *index)
{
    const hx_store_options *options = index->options;
    if (index->pins.count <= hx_most_pinned_blocks(options->max_blocks) || options->inspector || options->drops_missing)
        return HX_OK;
    return HX_FAIL(HX_NO_SPACE, "named contexts pin %zu blocks, so --max-blocks must be at least %zu, not %llu",
                   index->pins.count, hx_div_up(index->pins.count, 3) * 4, (unsigned long long)options->max_blocks);
}

/* `sign` is 1 or -1. */
static void count(hx_index *index, const hx_pins *owner, hx_pin *pin, int sign)
{
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        if (tier != HX_DISK && tier != owner->tier)
            continue;
        pin->contexts[tier] += (uint32_t)sign;
        if (pin->contexts[tier] != (sign > 0))
            continue;
        uint64_t bytes = (uint64_t)sign * hx_spec_block_bytes(&owner->space->spec);
        hx_counter_add_locked(&index->counters->tiers[tier].pinned_bytes, bytes);
        hx_counter_add_locked(&owner->space->tenant->in[tier].pinned_bytes, bytes);
    }
    if (pin->contexts[HX_DISK] == (sign > 0)) {
        owner->space->tenant->pin_count += (size_t)sign;
        owner->space->pinned_blocks += (uint64_t)sign;
    }
    if (owner->is_timed && (pin->timed += (uint32_t)sign) == (sign > 0))
        owner->space->tenant->timed_pin_bytes += (uint64_t)sign * hx_spec_block_bytes(&owner->space->spec);
    hx_block *block = hx_index_find(index, &pin->key);
    if (block) {
        block->named = tiers_of(pin);
        hx_eviction_note_named(index, owner->space, block);
    }
}

static hx_pin *find_or_add(hx_index *index, const hx_key *key)
{
    hx_pin *pin = hx_key_table_find(&index->pins, key);
    return pin ? pin : hx_key_table_add(&index->pins, key);
}

/* After a failure `pins` has those that were taken. */
static hx_status take_groups(const hx_chain *chain, hx_tier tier, bool is_timed, hx_pins *pins)
{
    for (; chain; chain = chain->next_group, pins = pins->next_group) {
        *pins = (hx_pins){
            hx_namespace_hold(chain->space), NULL, tier, {(uint32_t)hx_chain_first_needed(chain), 0}, NULL, is_timed};
        for (size_t depth = pins->blocks.first; depth < hx_chain_blocks(chain); depth++, pins->blocks.count++) {
            hx_lock_yield(chain->index->lock);
            if (pins->blocks.count % HX_EXPECTED_KEYS == 0) {
                hx_key_table_back(&chain->index->pins, chain->index->lock);
                hx_key_table_expect(&chain->index->pins, &chain->prefix.keys[depth + 1],
                                    hx_chain_blocks(chain) - depth);
            }
            hx_chain_expect(chain, depth);
            hx_pin *pin = find_or_add(chain->index, &chain->prefix.keys[depth + 1]);
            if (!pin)
                return HX_OUT_OF_MEMORY();
            pin->parent = pins->last ? pins->last : pin->parent;
            count(chain->index, pins, pins->last = pin, 1);
        }
        if (chain->next_group && !(pins->next_group = malloc(sizeof *pins)))
            return HX_OUT_OF_MEMORY();
    }
    return HX_OK;
}

hx_status hx_pins_take(const hx_chain *chain, hx_tier tier, hx_pins *pins_out)
{
    hx_pins pins = {0};
    hx_status status = take_groups(chain, tier, false, &pins);
    if (status == HX_OK)
        *pins_out = pins;
    else
        hx_pins_release(chain->index, &pins);
    return status;
}

static void release_group(hx_index *index, hx_pins *pins)
{
    for (; pins->blocks.count > 0; pins->blocks.count--) {
        hx_pin *pin = pins->last;
        pins->last = pin->parent;
        count(index, pins, pin, -1);
        if (!pin->contexts[HX_DISK])
            hx_key_table_remove(&index->pins, pin);
        hx_lock_yield(index->lock);
    }
    if (pins->space)
        hx_namespace_release(pins->space);
}

void hx_pins_release(hx_index *index, hx_pins *pins)
{
    release_group(index, pins);
    for (hx_pins *group = pins->next_group, *next; group; group = next) {
        next = group->next_group;
        release_group(index, group);
        free(group);
    }
    if (pins->space && pins->tier != HX_DISK)
        note_room(index, pins->tier);
    *pins = (hx_pins){0};
}

/* One at a time checks the limits and takes its pins, since both let go of the lock. */
static void begin_reserving(hx_index *index)
{
    while (index->reserving)
        hx_wait_queue_wait(&index->next_reservers, index->lock, INT64_MAX); /* for a loop that waits for nothing */
    index->reserving = true;
}

static void end_reserving(hx_index *index)
{
    index->reserving = false;
    hx_wait_queue_wake_one(&index->next_reservers);
}

hx_status hx_pins_reserve(const hx_chain *chain, hx_tier tier, hx_pins *pins_out)
{
    if (tier >= HX_TIERS)
        return HX_FAIL(HX_INVALID, "a context is pinned to the device, dram or disk tier");
    if (!hx_tier_capacity(chain->index->options, tier))
        return HX_FAIL(HX_INVALID, "the %s tier is off; start the server with %s", hx_tier_name(tier),
                       hx_tier_flag(tier));
    if (tier == HX_DEVICE && chain->index->options->attend_in_dram)
        return HX_FAIL(HX_INVALID, "with --attend-in-dram blocks are read from DRAM; pin the context there");
    begin_reserving(chain->index);
    hx_status status = hx_pins_check(chain, tier);
    if (status == HX_OK)
        status = hx_pins_take(chain, tier, pins_out);
    end_reserving(chain->index);
    return status;
}

static hx_status take_timed(const hx_chain *chain, hx_pins *pins)
{
    const hx_tenant *tenant = chain->space->tenant;
    hx_tier tier = chain->index->options->disk_bytes ? HX_DISK : HX_DRAM;
    uint64_t bytes = unpinned(chain, tier).bytes, limit = tenant_limit(chain->index, tenant, tier) / 4;
    if (bytes && tenant->timed_pin_bytes + bytes > limit)
        return HX_FAIL(HX_NO_SPACE, "this tenant's pinned prompts may take %s", hx_size_format(limit).text);
    if (tier == HX_DISK)
        HX_TRY(hx_pins_check(chain, tier));
    else if (!hx_dram_may_hold(chain->index, tenant, (hx_hold){.named_bytes = bytes}))
        return HX_FAIL(HX_NO_SPACE, "all of the dram tier that is not reserved is leased");
    return take_groups(chain, tier, true, pins);
}

hx_status hx_pins_reserve_timed(const hx_chain *chain, hx_pins *pins_out)
{
    *pins_out = (hx_pins){0};
    begin_reserving(chain->index);
    hx_status status = take_timed(chain, pins_out);
    if (status != HX_OK)
        hx_pins_release(chain->index, pins_out);
    end_reserving(chain->index);
    return status;
}
