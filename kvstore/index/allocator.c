#include "kvstore/index/allocator.h"

#include "base/size.h"
#include "kvstore/index/block_copy.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/context_pins.h"
#include "kvstore/index/lookup.h"
#include "kvstore/index/observer.h"
#include "kvstore/index/private.h"
#include "kvstore/index/reservation.h"
#include "kvstore/index/slab.h"
#include "kvstore/index/victim_scan.h"

/* Memory that is pinned but has no block is invisible to the policy, and will come back. */
static hx_status refuse(const hx_victim_scan *scan)
{
    hx_tier tier = scan->tier;
    if (scan->pinned || scan->lent)
        return HX_FAIL(HX_BUSY, "busy: all of the %s tier is leased; try again, or raise %s", hx_tier_name(tier),
                       hx_tier_flag(tier));
    return HX_FAIL(HX_NO_SPACE, "the context is larger than the %s tier; raise %s", hx_tier_name(tier),
                   hx_tier_flag(tier));
}

static hx_status keep_within_quota(hx_victim_scan *scan, const hx_tenant_usage *own, size_t bytes)
{
    const char *name = hx_tier_name(scan->tier);
    if (bytes > own->quota_bytes)
        return HX_FAIL(HX_INVALID, "one block needs %s, which is more than this tenant's %s quota; raise it",
                       hx_size_format(bytes).text, name);
    while (own->used_bytes + bytes > own->quota_bytes) {
        if (hx_partials_expire(scan->index, hx_now_ns()))
            continue;
        hx_block *victim = hx_scan_next_own(scan);
        if (!victim && (scan->pinned || scan->lent))
            return HX_FAIL(HX_BUSY, "busy: all of this tenant's %s quota is leased; try again, or raise it", name);
        if (!victim)
            return HX_FAIL(HX_NO_SPACE, "the context is larger than this tenant's %s quota; raise it", name);
        hx_victim_evict(scan->index, victim, scan->tier);
    }
    return HX_OK;
}

static hx_status take_part(const hx_alloc_request *alloc, hx_block_copy *copy, uint32_t part)
{
    hx_index *index = alloc->chain->index;
    hx_tenant *tenant = copy->space->tenant;
    uint32_t memory = copy->first_memory + part;
    size_t bytes = hx_block_copy_part_bytes(index, copy, part);
    if (!bytes)
        return HX_OK;
    if (bytes > index->memories[memory]->extents.capacity_bytes)
        return HX_FAIL(HX_INVALID, "one block needs %s, which is more than the whole %s tier; raise %s",
                       hx_size_format(bytes).text, hx_tier_name(alloc->tier), hx_tier_flag(alloc->tier));
    if (bytes > hx_memory_largest(index, tenant, memory))
        return HX_FAIL(HX_INVALID,
                       "one block needs %s, which is more than this tenant's %s quota, or than others' quotas leave "
                       "it; raise that or %s",
                       hx_size_format(bytes).text, hx_tier_name(alloc->tier), hx_tier_flag(alloc->tier));
    const hx_key *parent = alloc->holds_ancestors ? NULL : &alloc->chain->prefix.keys[alloc->depth];
    hx_victim_scan scan = hx_scan_start(index, tenant, alloc->tier, parent, alloc->may_evict_ancestors);
    HX_TRY(keep_within_quota(&scan, usage_of(copy), bytes));
    while (!hx_memory_take(index, tenant, memory, bytes, &copy->parts[part])) {
        if (hx_partials_expire(index, hx_now_ns()))
            continue;
        hx_block *victim = hx_scan_next(&scan);
        if (!victim)
            return refuse(&scan);
        hx_victim_evict(index, victim, alloc->tier);
    }
    hx_block_copy_count_use(index, copy, bytes);
    return HX_OK;
}

hx_status hx_block_copy_alloc(const hx_alloc_request *alloc, hx_block_copy **copy_out)
{
    hx_index *index = alloc->chain->index;
    uint32_t parts = part_count(index, alloc->tier);
    hx_block_copy *copy = hx_slab_take(&index->copies[alloc->tier]);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    copy->space = hx_namespace_hold(alloc->chain->space);
    copy->tier = alloc->tier;
    copy->layers = alloc->layers.count ? alloc->layers.count : copy->space->spec.layers;
    uint32_t kvp_rank = alloc->depth % index->options->layout.kvp;
    copy->first_memory = alloc->tier == HX_DEVICE ? kvp_rank * parts : index->dram_of_kvp_rank[kvp_rank];
    for (uint32_t part = 0; part < parts; part++) {
        hx_status status = take_part(alloc, copy, part);
        if (status != HX_OK) {
            hx_block_copy_destroy(index, copy, part);
            return status;
        }
    }
    if (alloc->tier == HX_DRAM)
        copy->dram = index->memories[copy->first_memory]->memory + copy->parts[0];
    usage_of(copy)->private_copies++;
    hx_block_copy_pin(index, copy);
    *copy_out = copy;
    return HX_OK;
}

hx_status hx_block_copy_alloc_slice(const hx_alloc_request *alloc, const hx_slice_write *write,
                                    hx_block_copy **copy_out)
{
    hx_partials_expire(alloc->chain->index, hx_now_ns());
    if (!hx_partial_exists(write)) {
        hx_block_copy *copy;
        HX_TRY(hx_partial_check_room(write));
        HX_TRY(hx_block_copy_alloc(alloc, &copy));
        HX_TRY(hx_partial_add(write, copy));
    }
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
    block->named = hx_pinned_tiers(index, key);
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
    hx_block *block = hx_index_find(index, &chain->prefix.keys[depth + 1]);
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
    hx_block_copy_attach(index, copy, block);
    hx_observers_add_from(chain, depth, block);
    index->counters->written_blocks++;
    chain->space->tenant->written_blocks++;
    return HX_OK;
}
