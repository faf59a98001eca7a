#include "kvstore/resident.h"

#include "base/size.h"
#include "kvstore/chain.h"
#include "kvstore/drive_health.h"
#include "kvstore/eviction.h"
#include "kvstore/feed_source.h"
#include "kvstore/namespace.h"
#include "kvstore/partial.h"
#include "kvstore/prefix_index.h"
#include "kvstore/reservation.h"
#include "kvstore/tenant.h"
#include "kvstore/writer.h"
#include "tiers/completion.h"

#include <assert.h>
#include <stdlib.h>

enum { LEASE_PATIENCE_MS = 2000, READERS_SHARE = 4 };

static uint32_t shard_count(const hx_store *store, hx_level level)
{
    return level == HX_DEVICE ? store->options.layout.tpa : 1;
}

void hx_residents_init(hx_store *store)
{
    for (hx_level level = 0; level < HX_COUNT(store->residents); level++)
        store->residents[level].item_bytes = sizeof(hx_resident) + shard_count(store, level) * sizeof(uint64_t);
}

static hx_range shard_heads(const hx_store *store, const hx_namespace_spec *spec, hx_level level, uint32_t shard)
{
    return hx_split(spec->kv_heads, shard_count(store, level), shard);
}

static hx_tier *shard_tier(const hx_store *store, const hx_resident *resident, uint32_t shard)
{
    return store->memories[resident->first_memory + shard];
}

static size_t shard_bytes(const hx_store *store, const hx_resident *resident, uint32_t shard)
{
    const hx_namespace_spec *spec = &resident->space->spec;
    size_t bytes = hx_spec_head_bytes(spec) * shard_heads(store, spec, resident->level, shard).count * resident->layers;
    return hx_round_up(bytes, shard_tier(store, resident, shard)->extents.alignment);
}

char *hx_resident_address(const hx_store *store, const hx_resident *resident, uint32_t shard)
{
    return shard_tier(store, resident, shard)->memory + resident->shards[shard];
}

bool hx_resident_suits_disk(const hx_store *store, const hx_resident *resident)
{
    return resident->level == HX_DRAM && hx_spec_layer_bytes(&resident->space->spec) % HX_DISK_ALIGNMENT == 0 &&
           (uintptr_t)hx_resident_address(store, resident, 0) % HX_DISK_ALIGNMENT == 0;
}

/* The buffer that stands in for a DRAM tier that is off is not reported as one. */
static bool is_cache(const hx_store *store, hx_level level)
{
    return level == HX_DEVICE || store->options.dram_bytes;
}

static hx_holding *holding_of(const hx_resident *resident)
{
    return &resident->space->tenant->in[resident->level];
}

/* `bytes` may be negated. */
static void count_use(hx_store *store, const hx_resident *resident, uint64_t bytes)
{
    if (!is_cache(store, resident->level))
        return;
    store->counters.levels[resident->level].used_bytes += bytes;
    holding_of(resident)->used_bytes += bytes;
}

/* It has room for its first `shards`. */
static void destroy(hx_store *store, hx_resident *resident, uint32_t shards)
{
    for (uint32_t shard = 0; shard < shards && !resident->condemned; shard++) {
        size_t bytes = shard_bytes(store, resident, shard);
        count_use(store, resident, -(uint64_t)bytes);
        if (bytes)
            hx_memory_give_back(store, resident->space->tenant, resident->first_memory + shard, resident->shards[shard],
                                bytes);
    }
    hx_namespace_release(resident->space);
    hx_pool_give_back(&store->residents[resident->level], resident);
}

/* Memory that is pinned but has no block is invisible to the policy, and will come back. */
static hx_status refuse(const hx_scan *scan)
{
    hx_level level = scan->level;
    if (scan->pinned || scan->lent)
        return HX_FAIL(HX_BUSY, "busy: all of the %s tier is leased; try again, or raise %s", hx_level_name(level),
                       hx_level_flag(level));
    return HX_FAIL(HX_NO_SPACE, "the context is larger than the %s tier; raise %s", hx_level_name(level),
                   hx_level_flag(level));
}

static hx_status keep_within_quota(hx_scan *scan, const hx_holding *own, size_t bytes)
{
    const char *tier = hx_level_name(scan->level);
    if (bytes > own->quota_bytes)
        return HX_FAIL(HX_INVALID, "one block needs %s, which is more than this tenant's %s quota; raise it",
                       hx_size_format(bytes).text, tier);
    while (own->used_bytes + bytes > own->quota_bytes) {
        if (hx_partials_expire(scan->store, hx_now_ns()))
            continue;
        hx_block *victim = hx_scan_next_own(scan);
        if (!victim && (scan->pinned || scan->lent))
            return HX_FAIL(HX_BUSY, "busy: all of this tenant's %s quota is leased; try again, or raise it", tier);
        if (!victim)
            return HX_FAIL(HX_NO_SPACE, "the context is larger than this tenant's %s quota; raise it", tier);
        hx_eviction_evict(scan->store, victim, scan->level);
    }
    return HX_OK;
}

static hx_status take_shard(const hx_room *room, hx_resident *resident, uint32_t shard)
{
    hx_store *store = room->chain->store;
    hx_tenant *tenant = resident->space->tenant;
    uint32_t memory = resident->first_memory + shard;
    size_t bytes = shard_bytes(store, resident, shard);
    if (!bytes)
        return HX_OK;
    if (bytes > store->memories[memory]->extents.capacity_bytes)
        return HX_FAIL(HX_INVALID, "one block needs %s, which is more than the whole %s tier; raise %s",
                       hx_size_format(bytes).text, hx_level_name(room->level), hx_level_flag(room->level));
    if (bytes > hx_memory_largest(store, tenant, memory))
        return HX_FAIL(HX_INVALID,
                       "one block needs %s, which is more than this tenant's %s quota, or than others' quotas leave "
                       "it; raise that or %s",
                       hx_size_format(bytes).text, hx_level_name(room->level), hx_level_flag(room->level));
    const hx_key *parent = room->holds_ancestors ? NULL : &room->chain->keys[room->depth];
    hx_scan scan = hx_scan_start(store, tenant, room->level, parent, room->passing_through);
    HX_TRY(keep_within_quota(&scan, holding_of(resident), bytes));
    while (!hx_memory_take(store, tenant, memory, bytes, &resident->shards[shard])) {
        if (hx_partials_expire(store, hx_now_ns()))
            continue;
        hx_block *victim = hx_scan_next(&scan);
        if (!victim)
            return refuse(&scan);
        hx_eviction_evict(store, victim, room->level);
    }
    count_use(store, resident, bytes);
    return HX_OK;
}

hx_status hx_resident_create(const hx_room *room, hx_resident **resident_out)
{
    hx_store *store = room->chain->store;
    uint32_t shards = shard_count(store, room->level);
    hx_resident *resident = hx_pool_take(&store->residents[room->level]);
    if (!resident)
        return HX_OUT_OF_MEMORY();
    resident->space = hx_namespace_hold(room->chain->space);
    resident->level = room->level;
    resident->layers = room->layers.count ? room->layers.count : resident->space->spec.layers;
    uint32_t kvp_rank = room->depth % store->options.layout.kvp;
    resident->first_memory = room->level == HX_DEVICE ? kvp_rank * shards : store->dram_of_kvp_rank[kvp_rank];
    for (uint32_t shard = 0; shard < shards; shard++) {
        hx_status status = take_shard(room, resident, shard);
        if (status != HX_OK) {
            destroy(store, resident, shard);
            return status;
        }
    }
    holding_of(resident)->private_residents++;
    hx_resident_pin(store, resident);
    *resident_out = resident;
    return HX_OK;
}

bool hx_resident_await_room(hx_store *store, hx_patience *patience)
{
    hx_writer_hurry(store);
    if (store->counters.running_loads || store->counters.dirty_bytes) {
        patience->leases_until_ns = 0;
        return hx_store_wait(store, patience->deadline_ns);
    }
    if (!patience->leases_until_ns)
        patience->leases_until_ns = hx_deadline_in_ms(patience->for_leases ? LEASE_PATIENCE_MS : 0);
    int64_t until_ns = HX_MIN(patience->leases_until_ns, patience->deadline_ns);
    store->counters.room_waits += until_ns > hx_now_ns();
    return hx_store_wait(store, until_ns);
}

bool hx_background_may_pin(const hx_store *store, uint64_t held_bytes, uint64_t bytes)
{
    uint64_t room = store->dram_bytes - store->counters.levels[HX_DRAM].pinned_bytes;
    return held_bytes + bytes <= room - room / READERS_SHARE;
}

void hx_resident_pin(hx_store *store, hx_resident *resident)
{
    if (resident->pins++ > 0)
        return;
    store->counters.pinned_blocks++;
    store->pinned_dram_bytes += resident->level == HX_DRAM ? shard_bytes(store, resident, 0) : 0;
}

void hx_resident_unpin(hx_store *store, hx_resident *resident)
{
    assert(resident->pins > 0);
    if (--resident->pins > 0)
        return;
    store->counters.pinned_blocks--;
    store->pinned_dram_bytes -= resident->level == HX_DRAM ? shard_bytes(store, resident, 0) : 0;
    if (!resident->block) {
        holding_of(resident)->private_residents--;
        destroy(store, resident, shard_count(store, resident->level));
    } else if (!is_cache(store, resident->level)) {
        hx_resident_detach(store, resident);
    }
    hx_store_wake(store);
}

void hx_resident_attach(hx_store *store, hx_resident *resident, hx_block *block)
{
    assert(resident->pins && !resident->block && !block->in[resident->level]);
    resident->block = block;
    block->in[resident->level] = resident;
    holding_of(resident)->private_residents--;
    store->counters.levels[resident->level].blocks++;
    hx_eviction_admit(store, resident->space, block, resident->level);
    hx_feeds_note(resident->space, block);
}

void hx_resident_detach(hx_store *store, hx_resident *resident)
{
    hx_block *block = resident->block;
    hx_eviction_remove(store, resident->space, block, resident->level);
    store->counters.levels[resident->level].blocks--;
    block->in[resident->level] = NULL;
    resident->block = NULL;
    hx_index_prune(store, resident->space, block);
    if (resident->pins)
        holding_of(resident)->private_residents++;
    else
        destroy(store, resident, shard_count(store, resident->level));
}

/* An opaque chain may start anywhere in a context, so only the parent knows how deep a block is. */
static size_t true_depth(const hx_chain *chain, size_t depth)
{
    if (!hx_spec_is_opaque(&chain->space->spec))
        return depth;
    const hx_block *parent = hx_index_find(chain->store, &chain->keys[depth]);
    return parent ? parent->depth + 1 : 0;
}

hx_status hx_resident_publish(hx_resident *resident, const hx_chain *chain, size_t depth)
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
    for (hx_level level = HX_DEVICE; level < HX_DISK; level++)
        if (block->in[level]) /* waiting for a read that may never end */
            hx_resident_detach(store, block->in[level]);
    hx_resident_attach(store, resident, block);
    hx_feeds_add_from(chain, depth, block);
    store->counters.written_blocks++;
    chain->space->tenant->written_blocks++;
    return HX_OK;
}

/* The pieces of these layers that lie in one tier. */
static size_t list_pieces(const hx_store *store, uint32_t memory, const hx_layer_copy *copies, size_t count,
                          hx_piece *pieces)
{
    size_t listed = 0;
    for (const hx_layer_copy *copy = copies; copy < copies + count; copy++) {
        const hx_resident *resident = copy->resident;
        uint32_t shard = memory - resident->first_memory;
        if (shard >= shard_count(store, resident->level))
            continue;
        hx_range heads = shard_heads(store, &resident->space->spec, resident->level, shard);
        size_t head_bytes = hx_spec_head_bytes(&resident->space->spec), bytes = heads.count * head_bytes;
        if (bytes)
            pieces[listed++] =
                (hx_piece){copy->host + heads.first * head_bytes, resident->shards[shard] + copy->layer * bytes, bytes};
    }
    return listed;
}

void hx_resident_transfer(hx_store *store, hx_operation operation, const hx_layer_copy *copies, size_t count,
                          hx_done *done, void *context)
{
    hx_join *join = hx_join_create(done, context);
    if (!join)
        return;
    hx_piece *pieces = malloc(count * sizeof *pieces + 1);
    for (uint32_t i = 0; pieces && i < store->memory_count; i++) {
        hx_tier *tier = store->memories[i];
        size_t listed = list_pieces(store, i, copies, count, pieces);
        if (listed)
            tier->submit(tier, operation, pieces, listed, hx_join_done, hx_join_add(join));
    }
    hx_status status = pieces ? HX_OK : HX_OUT_OF_MEMORY();
    free(pieces);
    hx_join_done(join, status);
}
