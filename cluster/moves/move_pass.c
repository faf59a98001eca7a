#include "cluster/moves/move_pass.h"

#include "cluster/data/shard_placement.h"
#include "kvstore/remote_source.h"

/* Paths are sorted this many at a time. docs/guides/pool.md states it. */
enum { SORTED_PATHS = 1 << 20, SCANNED_PATHS = 1024 };
/* A round's deliveries run side by side, so the order holds only from one round to the next. */
#define ROUND_BYTES (256 * HX_MIB)
enum {
    ROUND_MS = 2000,
    ROUND_SHARE_OF_DISK = 16,
    ROUND_PATHS = 16384,
    ROUND_DELIVERIES = 128,
    DELIVERIES_A_MEMBER = 4
};
enum { DISK_MS = 60 * 1000 };
/* Puts keep a step's first two children together. */
enum { FORK_CHILDREN = 3 };

typedef struct move_pass {
    const hx_move_request *request;
    hx_store *store;
    hx_namespace_info *spaces;
    hx_key *fingerprints; /* of their hidden namespaces */
    size_t space_count;
    hx_buffer ends, marks;
    size_t dropped;
    hx_error failure;

    /* The present round */
    uint64_t bytes, most_bytes;
    size_t delivery_count;
    hx_delivery deliveries[ROUND_DELIVERIES + HX_MAX_REPLICAS];
    hx_error errors[ROUND_DELIVERIES + HX_MAX_REPLICAS];
} move_pass;

/* ---- Where a path belongs */

static hx_key key_with_prefix(uint64_t prefix)
{
    hx_key key = {{0}};
    memcpy(&key, &prefix, sizeof prefix);
    return key;
}

static hx_owners owners_of(const hx_view *view, const hx_path_end *end, bool as_fork)
{
    hx_key first = key_with_prefix(end->first_prefix), fork = key_with_prefix(end->fork_prefix);
    return hx_path_owners(view, &first, as_fork && end->fork_prefix ? &fork : NULL, false);
}

static bool has_new_owners(const hx_move_request *request, const hx_path_end *end, bool as_fork)
{
    hx_owners now = owners_of(request->view, end, as_fork), before = owners_of(request->settled_view, end, as_fork);
    bool differ = now.count != before.count;
    for (uint32_t i = 0; i < now.count && !differ; i++)
        differ = request->view->targets[now.members[i]].id != request->settled_view->targets[before.members[i]].id;
    return differ;
}

/* A shard's first few forks were put on its home owners, though they now look like the others. */
static bool must_offer(const hx_move_request *request, const hx_path_end *end)
{
    hx_owners owners = owners_of(request->view, end, true);
    if (!hx_owners_include(&owners, request->view->self))
        return owners.count > 0;
    return owners.count > 1 && (!request->settled_view || has_new_owners(request, end, true) ||
                                (end->fork_prefix && has_new_owners(request, end, false)));
}

/* Members that have different branches of a tree may disagree on a fork's owners. They agree on the ranks for its first
 * step, so no two of them each drop a path because the other has it. */
static bool may_drop(const hx_view *view, const hx_path_end *end)
{
    hx_owners owners = owners_of(view, end, true);
    if (owners.count < view->replicas || hx_owners_include(&owners, view->self))
        return false;
    hx_placement_target targets[HX_MAX_REPLICAS + 1] = {view->targets[view->self]};
    uint32_t ranked[HX_MAX_REPLICAS + 1];
    for (uint32_t i = 0; i < owners.count; i++)
        targets[i + 1] = view->targets[owners.members[i]];
    hx_key first = key_with_prefix(end->first_prefix);
    size_t count = hx_placement_rank(targets, owners.count + 1, &first, owners.count + 1, ranked);
    return hx_view_is_draining(view) || ranked[count - 1] == 0;
}

/* ---- Rounds */

/* NULL if it has been deleted. */
static const hx_namespace_info *space_of(const move_pass *pass, const hx_shard_path *path)
{
    for (size_t i = 0; i < pass->space_count; i++)
        if (hx_key_equal(&pass->fingerprints[i], &path->fingerprint))
            return &pass->spaces[i];
    return NULL;
}

static hx_delivery *delivery_to(move_pass *pass, uint32_t member, const hx_namespace_info *space)
{
    hx_peer *peer = pass->request->view->members[member].peer;
    for (hx_delivery *open = pass->deliveries; open < pass->deliveries + pass->delivery_count; open++)
        if (open->peer == peer && open->space == space && !hx_delivery_is_full(open) &&
            open->bytes < pass->most_bytes / DELIVERIES_A_MEMBER)
            return open;
    hx_delivery *added = &pass->deliveries[pass->delivery_count++];
    hx_delivery_init(added, pass->request->source, pass->request->view, peer, space);
    return added;
}

/* Marks the blocks that this node has. There are none to offer if repair sees to all of them. */
static hx_status mark_blocks(move_pass *pass, const hx_namespace_info *space, const hx_shard_path *path, bool *any_out)
{
    uint32_t step_blocks = hx_step_layout_of(&space->spec).blocks, skipped = path->is_lone ? path->steps - 1 : 0;
    pass->marks.size = 0;
    HX_TRY(hx_buffer_append(&pass->marks, NULL, (size_t)path->steps * step_blocks));
    uint8_t *marks = pass->marks.bytes;
    hx_key_list list = {space->spec.tenant,
                        space->name,
                        .of_shards = true,
                        .keys = path->keys + skipped,
                        .count = path->steps - skipped,
                        .step_blocks = step_blocks};
    *any_out = hx_store_has_unpinned_blocks(pass->store, &list);
    hx_store_find_keys(pass->store, &list, marks + (size_t)skipped * step_blocks, NULL);
    return HX_OK;
}

static void keep(hx_path_end *end)
{
    end->number = 0;
}

static hx_status add_to_round(move_pass *pass, hx_path_end *end)
{
    const hx_view *view = pass->request->view;
    hx_shard_path path;
    const hx_namespace_info *space = hx_store_read_path(pass->store, end, &path) ? space_of(pass, &path) : NULL;
    bool has_cache = false;
    if (space)
        HX_TRY(mark_blocks(pass, space, &path, &has_cache));
    if (!has_cache) {
        keep(end);
        return HX_OK;
    }
    hx_owners owners = owners_of(view, end, true);
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < owners.count; i++) {
        if (owners.members[i] == view->self)
            continue;
        hx_delivery *delivery = delivery_to(pass, owners.members[i], space);
        uint64_t before = delivery->bytes;
        HX_TRY(hx_delivery_add(delivery, &path, pass->marks.bytes));
        bytes = delivery->bytes - before;
    }
    pass->bytes += bytes;
    return HX_OK;
}

static void deliver(void *context, size_t index)
{
    move_pass *pass = context;
    hx_error_save(&pass->errors[index], hx_delivery_run(&pass->deliveries[index]));
}

/* Returns whether this node may let go of the round's paths. A draining one does even if they did not all fit. */
static bool run_round(move_pass *pass)
{
    const hx_view *view = pass->request->view;
    bool has_arrived = true;
    hx_for_each_peer(pass->delivery_count, deliver, pass);
    for (size_t i = 0; i < pass->delivery_count; i++) {
        if (pass->errors[i].status != HX_OK)
            pass->failure = pass->errors[i];
        has_arrived = has_arrived && pass->errors[i].status == HX_OK &&
                      (!pass->deliveries[i].lacks_room || hx_view_is_draining(view));
    }
    return has_arrived;
}

static void clear_round(move_pass *pass)
{
    while (pass->delivery_count)
        hx_delivery_destroy(&pass->deliveries[--pass->delivery_count]);
    pass->bytes = 0;
}

static hx_status offer_all(move_pass *pass, hx_path_end *ends, size_t count)
{
    for (size_t first = 0, next = 0; first < count; first = next) {
        *pass->request->waiting_paths = count - first;
        HX_TRY(hx_view_check_current(pass->request->source->members, pass->request->view));
        while (next < count && next - first < ROUND_PATHS && pass->bytes < pass->most_bytes &&
               pass->delivery_count < ROUND_DELIVERIES)
            HX_TRY(add_to_round(pass, &ends[next++]));
        if (!run_round(pass))
            for (size_t i = first; i < next; i++)
                keep(&ends[i]);
        clear_round(pass);
    }
    return HX_OK;
}

/* ---- The pass */

static int by_worth(const void *a, const void *b)
{
    const hx_path_end *one = a, *other = b;
    if (one->worth.merit != other->worth.merit)
        return one->worth.merit > other->worth.merit ? -1 : 1;
    if (one->worth.order != other->worth.order)
        return one->worth.order > other->worth.order ? -1 : 1;
    return (one->number > other->number) - (one->number < other->number);
}

static hx_status list_paths(move_pass *pass, uint32_t *cursor, bool *has_more)
{
    pass->ends.size = 0;
    while (*has_more && pass->ends.size < SORTED_PATHS * sizeof(hx_path_end)) {
        hx_path_end found[SCANNED_PATHS];
        size_t count;
        HX_TRY(hx_view_check_current(pass->request->source->members, pass->request->view));
        *has_more = hx_store_scan_paths(pass->store, FORK_CHILDREN, cursor, SCANNED_PATHS, found, &count);
        for (size_t i = 0; i < count; i++)
            if (must_offer(pass->request, &found[i]))
                HX_TRY(hx_buffer_append(&pass->ends, &found[i], sizeof *found));
    }
    return HX_OK;
}

/* Drops come last, since a path that is still to be offered needs the start that it shares with others. */
static hx_status move_listed(move_pass *pass)
{
    const hx_move_request *request = pass->request;
    hx_path_end *ends = pass->ends.bytes;
    size_t count = pass->ends.size / sizeof *ends;
    if (!count)
        return HX_OK;
    qsort(ends, count, sizeof *ends, by_worth);
    HX_TRY(offer_all(pass, ends, count));
    for (const hx_path_end *end = ends; end < ends + count; end++) {
        if (!end->number || !may_drop(request->view, end))
            continue;
        HX_TRY(hx_view_check_current(request->source->members, request->view));
        HX_TRY(hx_store_drop_path(pass->store, end, hx_deadline_in_ms(DISK_MS), &pass->dropped));
    }
    return HX_OK;
}

static hx_status move_all(move_pass *pass)
{
    HX_TRY(hx_store_list_own_namespaces(pass->store, NULL, &pass->spaces, &pass->space_count));
    if (!(pass->fingerprints = calloc(pass->space_count + 1, sizeof(hx_key))))
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < pass->space_count; i++)
        pass->fingerprints[i] = hx_fingerprint_of_shards(&pass->spaces[i].digest);
    uint32_t cursor = 0;
    for (bool has_more = true; has_more;) {
        HX_TRY(list_paths(pass, &cursor, &has_more));
        HX_TRY(move_listed(pass));
    }
    HX_TRY(hx_error_restore(&pass->failure));
    *pass->request->waiting_paths = 0;
    return HX_OK;
}

hx_status hx_move_pass_run(const hx_move_request *request, size_t *dropped_out)
{
    const hx_node *node = request->source->node;
    move_pass *pass = calloc(1, sizeof *pass);
    *dropped_out = 0;
    if (!pass)
        return HX_OUT_OF_MEMORY();
    pass->request = request;
    pass->store = node->store;
    pass->most_bytes = hx_throttle_bytes_in(&request->source->outflow, ROUND_MS,
                                            HX_MIN(ROUND_BYTES, node->disk_bytes / ROUND_SHARE_OF_DISK + 1));
    hx_status status = move_all(pass);
    *dropped_out = pass->dropped;
    clear_round(pass);
    free(pass->marks.bytes);
    free(pass->ends.bytes);
    free(pass->fingerprints);
    free(pass->spaces);
    free(pass);
    return status;
}
