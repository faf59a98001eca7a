#include "kvstore/index/block_copy.h"

#include "base/size.h"
#include "kvstore/events/block_tree.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/chain.h"
#include "kvstore/index/eviction.h"
#include "kvstore/index/partial.h"
#include "kvstore/index/reservation.h"
#include "kvstore/namespaces.h"
#include "kvstore/schema/tenant.h"
#include "kvstore/segment/drive_health.h"
#include "kvstore/transfer/writer.h"
#include "tiers/common/completion.h"

#include <assert.h>
#include <stdlib.h>

enum { LEASE_PATIENCE_MS = 2000, READERS_SHARE = 4 };

static uint32_t part_count(const hx_store *store, hx_tier tier)
{
    return tier == HX_DEVICE ? store->options.layout.tpa : 1;
}

void hx_block_copies_init(hx_store *store)
{
    for (hx_tier tier = 0; tier < HX_COUNT(store->copies); tier++)
        store->copies[tier].item_bytes = sizeof(hx_block_copy) + part_count(store, tier) * sizeof(uint64_t);
}

static hx_range part_heads(const hx_store *store, const hx_namespace_spec *spec, hx_tier tier, uint32_t part)
{
    return hx_split(spec->kv_heads, part_count(store, tier), part);
}

static hx_arena *part_arena(const hx_store *store, const hx_block_copy *copy, uint32_t part)
{
    return store->memories[copy->first_memory + part];
}

static size_t part_bytes(const hx_store *store, const hx_block_copy *copy, uint32_t part)
{
    const hx_namespace_spec *spec = &copy->space->spec;
    size_t bytes = hx_spec_head_bytes(spec) * part_heads(store, spec, copy->tier, part).count * copy->layers;
    return hx_round_up(bytes, part_arena(store, copy, part)->extents.alignment);
}

char *hx_block_copy_address(const hx_store *store, const hx_block_copy *copy, uint32_t part)
{
    return part_arena(store, copy, part)->memory + copy->parts[part];
}

bool hx_block_copy_suits_disk(const hx_store *store, const hx_block_copy *copy)
{
    return copy->tier == HX_DRAM && hx_spec_layer_bytes(&copy->space->spec) % HX_DISK_ALIGNMENT == 0 &&
           (uintptr_t)hx_block_copy_address(store, copy, 0) % HX_DISK_ALIGNMENT == 0;
}

/* The buffer that stands in for a DRAM tier that is off is not reported as one. */
static bool is_cache(const hx_store *store, hx_tier tier)
{
    return tier == HX_DEVICE || store->options.dram_bytes;
}

static hx_tenant_usage *usage_of(const hx_block_copy *copy)
{
    return &copy->space->tenant->in[copy->tier];
}

/* `bytes` may be negated. */
static void count_use(hx_store *store, const hx_block_copy *copy, uint64_t bytes)
{
    if (!is_cache(store, copy->tier))
        return;
    store->counters.tiers[copy->tier].used_bytes += bytes;
    usage_of(copy)->used_bytes += bytes;
}

/* It has room for its first `parts`. */
static void destroy(hx_store *store, hx_block_copy *copy, uint32_t parts)
{
    for (uint32_t part = 0; part < parts && !copy->condemned; part++) {
        size_t bytes = part_bytes(store, copy, part);
        count_use(store, copy, -(uint64_t)bytes);
        if (bytes)
            hx_memory_give_back(store, copy->space->tenant, copy->first_memory + part, copy->parts[part], bytes);
    }
    hx_namespace_release(copy->space);
    hx_slab_give_back(&store->copies[copy->tier], copy);
}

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
        if (hx_partials_expire(scan->store, hx_now_ns()))
            continue;
        hx_block *victim = hx_scan_next_own(scan);
        if (!victim && (scan->pinned || scan->lent))
            return HX_FAIL(HX_BUSY, "busy: all of this tenant's %s quota is leased; try again, or raise it", name);
        if (!victim)
            return HX_FAIL(HX_NO_SPACE, "the context is larger than this tenant's %s quota; raise it", name);
        hx_eviction_evict(scan->store, victim, scan->tier);
    }
    return HX_OK;
}

static hx_status take_part(const hx_alloc_request *alloc, hx_block_copy *copy, uint32_t part)
{
    hx_store *store = alloc->chain->store;
    hx_tenant *tenant = copy->space->tenant;
    uint32_t memory = copy->first_memory + part;
    size_t bytes = part_bytes(store, copy, part);
    if (!bytes)
        return HX_OK;
    if (bytes > store->memories[memory]->extents.capacity_bytes)
        return HX_FAIL(HX_INVALID, "one block needs %s, which is more than the whole %s tier; raise %s",
                       hx_size_format(bytes).text, hx_tier_name(alloc->tier), hx_tier_flag(alloc->tier));
    if (bytes > hx_memory_largest(store, tenant, memory))
        return HX_FAIL(HX_INVALID,
                       "one block needs %s, which is more than this tenant's %s quota, or than others' quotas leave "
                       "it; raise that or %s",
                       hx_size_format(bytes).text, hx_tier_name(alloc->tier), hx_tier_flag(alloc->tier));
    const hx_key *parent = alloc->holds_ancestors ? NULL : &alloc->chain->keys[alloc->depth];
    hx_victim_scan scan = hx_scan_start(store, tenant, alloc->tier, parent, alloc->passing_through);
    HX_TRY(keep_within_quota(&scan, usage_of(copy), bytes));
    while (!hx_memory_take(store, tenant, memory, bytes, &copy->parts[part])) {
        if (hx_partials_expire(store, hx_now_ns()))
            continue;
        hx_block *victim = hx_scan_next(&scan);
        if (!victim)
            return refuse(&scan);
        hx_eviction_evict(store, victim, alloc->tier);
    }
    count_use(store, copy, bytes);
    return HX_OK;
}

hx_status hx_block_copy_alloc(const hx_alloc_request *alloc, hx_block_copy **copy_out)
{
    hx_store *store = alloc->chain->store;
    uint32_t parts = part_count(store, alloc->tier);
    hx_block_copy *copy = hx_slab_take(&store->copies[alloc->tier]);
    if (!copy)
        return HX_OUT_OF_MEMORY();
    copy->space = hx_namespace_hold(alloc->chain->space);
    copy->tier = alloc->tier;
    copy->layers = alloc->layers.count ? alloc->layers.count : copy->space->spec.layers;
    uint32_t kvp_rank = alloc->depth % store->options.layout.kvp;
    copy->first_memory = alloc->tier == HX_DEVICE ? kvp_rank * parts : store->dram_of_kvp_rank[kvp_rank];
    for (uint32_t part = 0; part < parts; part++) {
        hx_status status = take_part(alloc, copy, part);
        if (status != HX_OK) {
            destroy(store, copy, part);
            return status;
        }
    }
    usage_of(copy)->private_copies++;
    hx_block_copy_pin(store, copy);
    *copy_out = copy;
    return HX_OK;
}

bool hx_await_room(hx_store *store, hx_wait_budget *wait)
{
    hx_writer_hurry(store);
    if (store->counters.running_loads || store->counters.dirty_bytes) {
        wait->leases_until_ns = 0;
        return hx_store_wait(store, wait->deadline_ns);
    }
    if (!wait->leases_until_ns)
        wait->leases_until_ns = hx_deadline_in_ms(wait->for_leases ? LEASE_PATIENCE_MS : 0);
    int64_t until_ns = HX_MIN(wait->leases_until_ns, wait->deadline_ns);
    store->counters.room_waits += until_ns > hx_now_ns();
    return hx_store_wait(store, until_ns);
}

bool hx_background_may_pin(const hx_store *store, uint64_t held_bytes, uint64_t bytes)
{
    uint64_t alloc = store->dram_bytes - store->counters.tiers[HX_DRAM].pinned_bytes;
    return held_bytes + bytes <= alloc - alloc / READERS_SHARE;
}

void hx_block_copy_pin(hx_store *store, hx_block_copy *copy)
{
    if (copy->pins++ > 0)
        return;
    store->counters.pinned_blocks++;
    store->pinned_dram_bytes += copy->tier == HX_DRAM ? part_bytes(store, copy, 0) : 0;
}

void hx_block_copy_unpin(hx_store *store, hx_block_copy *copy)
{
    assert(copy->pins > 0);
    if (--copy->pins > 0)
        return;
    store->counters.pinned_blocks--;
    store->pinned_dram_bytes -= copy->tier == HX_DRAM ? part_bytes(store, copy, 0) : 0;
    if (!copy->block) {
        usage_of(copy)->private_copies--;
        destroy(store, copy, part_count(store, copy->tier));
    } else if (!is_cache(store, copy->tier)) {
        hx_block_copy_detach(store, copy);
    }
    hx_store_wake(store);
}

void hx_block_copy_attach(hx_store *store, hx_block_copy *copy, hx_block *block)
{
    assert(copy->pins && !copy->block && !block->in[copy->tier]);
    copy->block = block;
    block->in[copy->tier] = copy;
    usage_of(copy)->private_copies--;
    store->counters.tiers[copy->tier].blocks++;
    hx_eviction_admit(store, copy->space, block, copy->tier);
    hx_observers_note(copy->space, block);
}

void hx_block_copy_detach(hx_store *store, hx_block_copy *copy)
{
    hx_block *block = copy->block;
    hx_eviction_remove(store, copy->space, block, copy->tier);
    store->counters.tiers[copy->tier].blocks--;
    block->in[copy->tier] = NULL;
    copy->block = NULL;
    hx_index_prune(store, copy->space, block);
    if (copy->pins)
        usage_of(copy)->private_copies++;
    else
        destroy(store, copy, part_count(store, copy->tier));
}

/* An opaque chain may start anywhere in a context, so only the parent knows how deep a block is. */
static size_t true_depth(const hx_chain *chain, size_t depth)
{
    if (!hx_spec_is_opaque(&chain->space->spec))
        return depth;
    const hx_block *parent = hx_index_find(chain->store, &chain->keys[depth]);
    return parent ? parent->depth + 1 : 0;
}

hx_status hx_block_copy_publish(hx_block_copy *copy, const hx_chain *chain, size_t depth)
{
    hx_store *store = chain->store;
    hx_block *block = hx_index_find(store, &chain->keys[depth + 1]);
    if (block && !hx_block_wants_bytes(store, block))
        return HX_EXISTS;
    if (block)
        hx_block_mark_unreadable(block);
    else
        HX_TRY(hx_index_add(store, chain->space, &chain->keys[depth + 1], &chain->keys[depth], true_depth(chain, depth),
                            &block));
    for (hx_tier tier = HX_DEVICE; tier < HX_DISK; tier++)
        if (block->in[tier]) /* waiting for a read that may never end */
            hx_block_copy_detach(store, block->in[tier]);
    hx_block_copy_attach(store, copy, block);
    hx_observers_add_from(chain, depth, block);
    store->counters.written_blocks++;
    chain->space->tenant->written_blocks++;
    return HX_OK;
}

/* The pieces of these layers that lie in one tier. */
static size_t list_pieces(const hx_store *store, uint32_t memory, const hx_layer_copy *items, size_t count,
                          hx_piece *pieces)
{
    size_t listed = 0;
    for (const hx_layer_copy *item = items; item < items + count; item++) {
        const hx_block_copy *copy = item->copy;
        uint32_t part = memory - copy->first_memory;
        if (part >= part_count(store, copy->tier))
            continue;
        hx_range heads = part_heads(store, &copy->space->spec, copy->tier, part);
        size_t head_bytes = hx_spec_head_bytes(&copy->space->spec), bytes = heads.count * head_bytes;
        if (bytes)
            pieces[listed++] =
                (hx_piece){item->host + heads.first * head_bytes, copy->parts[part] + item->layer * bytes, bytes};
    }
    return listed;
}

void hx_copy_layers(hx_store *store, hx_operation operation, const hx_layer_copy *items, size_t count, hx_done *done,
                    void *context)
{
    hx_join *join = hx_join_create(done, context);
    if (!join)
        return;
    hx_piece *pieces = malloc(count * sizeof *pieces + 1);
    for (uint32_t i = 0; pieces && i < store->memory_count; i++) {
        hx_arena *arena = store->memories[i];
        size_t listed = list_pieces(store, i, items, count, pieces);
        if (listed)
            arena->submit(arena, operation, pieces, listed, hx_join_done, hx_join_add(join));
    }
    hx_status status = pieces ? HX_OK : HX_OUT_OF_MEMORY();
    free(pieces);
    hx_join_done(join, status);
}
