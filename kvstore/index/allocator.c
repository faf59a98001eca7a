#include "kvstore/index/allocator.h"

#include "base/size.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/observer.h"
#include "kvstore/index/private.h"
#include "kvstore/index/reservation.h"
#include "kvstore/index/slab.h"
#include "kvstore/index/victim_scan.h"

/* Free DRAM is worth at most this share of the tier as a way to keep blocks in long ranges, or in whole pages. */
enum { IDLE_SHARE = 32, IDLE_SHARE_FOR_PAGES = 8 };

/* One allocation's eviction. */
typedef struct search {
    const hx_alloc_request *alloc;
    hx_index *index;
    hx_tenant *tenant;
    hx_tenant_usage *usage;
    uint64_t bytes, evicted_bytes;
    hx_victim_scan scan;
} search;

/* A scan lasts only while the lock is held. */
static void restart_scan(search *now)
{
    const hx_alloc_request *alloc = now->alloc;
    const hx_key *parent = alloc->holds_ancestors ? NULL : hx_eviction_parent_key(alloc->chain, alloc->depth);
    now->scan = hx_scan_start(now->index, now->tenant, alloc->tier, parent, alloc->may_evict_ancestors);
    now->scan.may_pause = true;
    now->scan.is_last_try = alloc->is_last_try;
}

static uint64_t unpromised_dram_bytes(const hx_index *index)
{
    return hx_dram_free_bytes(index->dram) - index->promised_dram_bytes;
}

/* Others do not get the DRAM that it has freed so far, as far as it needs that. */
static void yield(search *now, uint64_t needed_dram_bytes)
{
    hx_index *index = now->index;
    if (!hx_lock_is_due(index->lock))
        return;
    uint64_t kept_bytes = HX_MIN(needed_dram_bytes, unpromised_dram_bytes(index));
    index->promised_dram_bytes += kept_bytes;
    hx_lock_pause(index->lock);
    index->promised_dram_bytes -= kept_bytes;
    restart_scan(now);
}

static bool expire_partial(hx_index *index)
{
    return hx_partials_due_ns(index) != INT64_MAX && hx_partials_expire_one(index, hx_now_ns());
}

static void evict(search *now, hx_block *victim)
{
    now->evicted_bytes += hx_block_space(now->index, victim)->block_bytes;
    hx_victim_evict(now->index, victim, now->alloc->tier);
}

static hx_status fail_as_busy(const search *now, bool at_quota)
{
    const char *name = hx_tier_name(now->alloc->tier);
    if (at_quota)
        return HX_FAIL(HX_BUSY, "busy: all of this tenant's %s quota is leased; try again, or raise it", name);
    return HX_FAIL(HX_BUSY, "busy: all of the %s tier is leased; try again, or raise %s", name,
                   hx_tier_flag(now->alloc->tier));
}

static bool is_at_quota(const search *now)
{
    return now->usage->used_bytes + now->bytes > now->usage->quota_bytes;
}

/* A tenant that is within its reservation of DRAM first takes back what it has lent. */
static hx_block *next_victim(search *now)
{
    if (is_at_quota(now))
        return hx_scan_next_own(&now->scan);
    if (now->alloc->tier != HX_DRAM || now->usage->used_bytes + now->bytes > now->usage->reserved_bytes)
        return hx_scan_next(&now->scan);
    now->scan.reclaims = true;
    hx_block *victim = hx_scan_next(&now->scan);
    if (victim)
        return victim;
    restart_scan(now);
    return hx_scan_next(&now->scan);
}

static hx_status evict_next(search *now)
{
    hx_tier tier = now->alloc->tier;
    if (expire_partial(now->index))
        return HX_OK;
    hx_block *victim = next_victim(now);
    if (victim) {
        evict(now, victim);
        return HX_OK;
    }
    /* Memory that is pinned but has no block is invisible to the policy, and will come back. */
    if (now->scan.pinned || now->scan.lent || (tier == HX_DRAM && now->index->promised_dram_bytes))
        return fail_as_busy(now, is_at_quota(now));
    if (is_at_quota(now))
        return HX_FAIL(HX_NO_SPACE, "the context is larger than this tenant's %s quota; raise it", hx_tier_name(tier));
    return HX_FAIL(HX_NO_SPACE, "the context is larger than the %s tier; raise %s", hx_tier_name(tier),
                   hx_tier_flag(tier));
}

/* Against the whole tier, and against the most of it that the tenant could have. */
static hx_status check_size(const search *now, uint64_t whole_bytes, uint64_t tenants_bytes)
{
    hx_tier tier = now->alloc->tier;
    if (now->bytes > whole_bytes)
        return HX_FAIL(HX_INVALID, "one block needs %s, which is more than the whole %s tier; raise %s",
                       hx_size_format(now->bytes).text, hx_tier_name(tier), hx_tier_flag(tier));
    if (now->bytes > HX_MIN(tenants_bytes, now->usage->quota_bytes))
        return HX_FAIL(HX_INVALID,
                       "one block needs %s, which is more than this tenant's %s quota, or than others' quotas leave "
                       "it; raise that or %s",
                       hx_size_format(now->bytes).text, hx_tier_name(tier), hx_tier_flag(tier));
    return HX_OK;
}

/* ---- On devices */

static hx_status take_part(search *now, hx_block_copy *copy, uint32_t part)
{
    hx_index *index = now->index;
    uint32_t device = copy->first_device + part;
    if (!(now->bytes = hx_block_copy_part_bytes(index, copy, part)))
        return HX_OK;
    HX_TRY(
        check_size(now, index->devices[device]->extents.capacity_bytes, hx_device_largest(index, now->tenant, device)));
    restart_scan(now);
    hx_status status = HX_OK;
    while (is_at_quota(now) || !hx_device_take(index, now->tenant, device, now->bytes, &copy->parts[part])) {
        HX_TRY(status);
        status = evict_next(now);
        yield(now, 0);
    }
    hx_block_copy_count_use(index, copy, now->bytes);
    return HX_OK;
}

static hx_status alloc_on_devices(search *now, hx_block_copy *copy)
{
    uint32_t parts = part_count(now->index, HX_DEVICE);
    copy->first_device = (uint8_t)(now->alloc->depth % now->index->options->layout.kvp * parts);
    for (uint32_t part = 0; part < parts; part++) {
        hx_status status = take_part(now, copy, part);
        if (status != HX_OK) {
            hx_block_copy_destroy(now->index, copy, part);
            return status;
        }
    }
    now->usage->private_copies++;
    hx_block_copy_pin(now->index, copy);
    return HX_OK;
}

/* ---- In DRAM */

/* Each block that takes several ranges cuts one more, and ranges join only while both are free. With nothing free to
 * spare, churn would therefore grind every block into the smallest ones. So where blocks are being evicted anyway, one
 * that would be scattered evicts a little ahead, up to twice its size. False if it may not. */
static bool evict_ahead(search *now, const hx_dram_request *request)
{
    hx_index *index = now->index;
    uint64_t idle_bytes = unpromised_dram_bytes(index) - now->bytes;
    uint64_t most_bytes = HX_MIN(hx_dram_capacity_bytes(index->dram), now->usage->quota_bytes);
    bool lacks_pages = request->wants_pages && hx_dram_free_page_bytes(index->dram) < now->bytes;
    if (!index->counters->tiers[HX_DRAM].evicted_blocks ||
        idle_bytes >= most_bytes / (lacks_pages ? IDLE_SHARE_FOR_PAGES : IDLE_SHARE))
        return false;
    now->scan.reclaims = false;
    now->scan.is_optional = true;
    hx_block *victim =
        now->usage->confined && now->usage->evicted_blocks ? hx_scan_next_own(&now->scan) : hx_scan_next(&now->scan);
    now->scan.is_optional = false;
    if (!victim || now->evicted_bytes + hx_block_space(index, victim)->block_bytes > 2 * now->bytes)
        return false;
    evict(now, victim);
    return true;
}

static bool has_dram_room(const search *now)
{
    return !is_at_quota(now) && unpromised_dram_bytes(now->index) >= now->bytes;
}

/* Until enough is free. It takes the bytes too if one range has them. */
static hx_status make_dram_room(search *now, const hx_dram_request *request, hx_dram_place *place)
{
    hx_index *index = now->index;
    HX_TRY(check_size(now, hx_dram_capacity_bytes(index->dram), hx_tenant_dram_bytes(index->options, now->tenant)));
    for (restart_scan(now);; yield(now, now->bytes)) {
        if (!hx_dram_may_hold(index, now->tenant, (hx_hold){now->bytes, now->bytes, 0})) {
            /* Evicting would only empty the tier. */
            if (!expire_partial(index))
                return fail_as_busy(now, now->usage->held_bytes + now->bytes > now->usage->quota_bytes);
            continue;
        }
        bool fits = has_dram_room(now);
        if (fits && hx_dram_take_whole(index->dram, request, place))
            return HX_OK;
        if (hx_dram_settle(index->dram))
            continue;
        if (fits && !evict_ahead(now, request))
            return HX_OK;
        /* A search that finds nothing may have let go of the lock, and others of their room. */
        hx_status status = fits ? HX_OK : evict_next(now);
        if (status != HX_OK && !has_dram_room(now) && !hx_dram_settle(index->dram))
            return status;
    }
}

static hx_status alloc_in_dram(search *now, hx_block_copy *copy)
{
    hx_index *index = now->index;
    now->bytes = hx_block_copy_dram_bytes(copy);
    hx_dram_request request = {now->bytes,
                               index->options->disk_bytes && copy->space->layer_bytes % HX_DISK_ALIGNMENT == 0,
                               index->node_of_kvp_rank[now->alloc->depth % index->options->layout.kvp]};
    hx_status status = make_dram_room(now, &request, &copy->dram);
    if (status != HX_OK) {
        hx_block_copy_destroy(index, copy, 0);
        return status;
    }
    hx_block_copy_count_use(index, copy, now->bytes);
    now->usage->private_copies++;
    hx_block_copy_pin(index, copy);
    for (request.bytes = copy->dram.bytes ? 0 : request.bytes; request.bytes; yield(now, request.bytes)) {
        if ((status = hx_dram_take_range(index->dram, &request, &copy->dram)) != HX_OK) {
            hx_block_copy_count_use(index, copy, copy->dram.bytes ? 0 : -now->bytes);
            hx_block_copy_unpin(index, copy);
            break;
        }
    }
    return status;
}

hx_status hx_block_copy_alloc(const hx_alloc_request *alloc, hx_block_copy **copy_out)
{
    hx_index *index = alloc->chain->index;
    hx_block_copy *copy = hx_slab_take(&index->copies[alloc->tier]);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    copy->space = hx_namespace_hold(alloc->chain->space);
    copy->tier = alloc->tier;
    copy->layers = alloc->layers.count ? alloc->layers.count : copy->space->spec.layers;
    search now = {.alloc = alloc, .index = index, .tenant = copy->space->tenant, .usage = usage_of(copy)};
    HX_TRY(alloc->tier == HX_DRAM ? alloc_in_dram(&now, copy) : alloc_on_devices(&now, copy));
    *copy_out = copy;
    return HX_OK;
}

hx_status hx_block_copy_alloc_slice(const hx_alloc_request *alloc, const hx_slice_write *write,
                                    hx_block_copy **copy_out)
{
    hx_partials_expire(alloc->chain->index, hx_now_ns());
    hx_status status = hx_partial_claim(write, copy_out);
    if (status != HX_NOT_FOUND)
        return status;
    hx_block_copy *copy;
    HX_TRY(hx_partial_check_room(write));
    HX_TRY(hx_block_copy_alloc(alloc, &copy));
    HX_TRY(hx_partial_add(write, copy));
    return hx_partial_claim(write, copy_out);
}

/* ---- Entries */

static hx_status make_room(hx_index *index, const hx_namespace *space, const hx_key *parent)
{
    hx_status status = HX_NO_SPACE;
    for (int tier = HX_DISK; tier >= HX_DEVICE; tier--) {
        hx_victim_scan scan = hx_scan_start(index, space->tenant, (hx_tier)tier, parent, false);
        scan.shortage = HX_LACKS_ENTRIES;
        hx_block *victim = hx_scan_next(&scan);
        if (victim && !victim->named) {
            hx_victim_count(index, victim, (hx_tier)tier);
            hx_index_delete(index, victim);
            return HX_OK;
        }
        status = scan.pinned ? HX_BUSY : status;
    }
    return HX_FAIL(status, "the index is at its limit of %llu blocks, and all are in use",
                   (unsigned long long)index->options->max_blocks);
}

hx_status hx_index_add(hx_index *index, hx_namespace *space, const hx_key *key, const hx_key *parent, size_t depth,
                       hx_block **block_out)
{
    if (!space->names)
        return HX_FAIL(HX_NOT_FOUND, "the namespace has been deleted");
    if (index->counters->blocks >= index->options->max_blocks)
        HX_TRY(make_room(index, space, parent));
    hx_block *block = hx_block_table_insert(index, space, key, parent, depth);
    block->named = hx_kept_tiers(index, key);
    *block_out = block;
    return HX_OK;
}

/* Without fixed depths a chain may start anywhere in a context, so only the parent knows how deep a block is. */
static size_t true_depth(const hx_chain *chain, size_t depth)
{
    if (hx_spec_has_fixed_depths(&chain->space->spec))
        return depth;
    const hx_block *parent = hx_index_find(chain->index, &chain->prefix.keys[depth]);
    return parent ? parent->depth + 1 : 0;
}

hx_status hx_block_copy_publish(hx_block_copy *copy, const hx_chain *chain, size_t depth)
{
    hx_index *index = chain->index;
    hx_block *block = hx_chain_block(chain, depth);
    if (block && !hx_block_wants_bytes(index, block))
        return HX_EXISTS;
    if (block)
        index->disk.mark_unreadable(block);
    else
        HX_TRY(hx_index_add(index, chain->space, &chain->prefix.keys[depth + 1], &chain->prefix.keys[depth],
                            true_depth(chain, depth), &block));
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (hx_block_in(block, tier)) /* waiting for a read that may never end */
            hx_block_copy_detach(index, hx_block_in(block, tier));
    hx_observers_expect(chain, depth);
    hx_block_copy_attach(index, copy, block);
    hx_observers_add_from(chain, depth, block);
    hx_counter_add_locked(&index->counters->written_blocks, 1);
    hx_counter_add_locked(&chain->space->tenant->written_blocks, 1);
    return HX_OK;
}
