#include "cluster/moves/mover.h"

#include "cluster/contexts/repair.h"
#include "cluster/data/shard_placement.h"
#include "cluster/membership/roster.h"
#include "cluster/moves/move_pass.h"

/* A pass that fails is repeated after one peer timeout, and then ever more rarely, as it reads the whole index. */
enum { LONGEST_REST_TIMEOUTS = 16 };

/* A pass is due when any of these has changed. */
typedef struct move_causes {
    uint64_t generation;
    uint64_t released_shards; /* of named contexts, which are cache from then on */
    uint64_t written_blocks;  /* while it drains, as puts may have been on their way */
} move_causes;

struct hx_mover {
    hx_delivery_source source;
    hx_pool_contexts *contexts;
    hx_counter waiting_paths;
    pthread_mutex_t mutex; /* guards the next */
    move_causes settled;

    /* The background thread's */
    hx_view *settled_view; /* or NULL */
    uint64_t failed_generation;
    int64_t rest_ms, failed_ns;
};

hx_status hx_mover_open(const hx_node *node, hx_members *members, hx_delete_tracker *tracker,
                        hx_pool_contexts *contexts, uint64_t bytes_per_s, hx_mover **mover_out)
{
    hx_mover *mover = malloc(sizeof *mover);
    if (!mover)
        return HX_OUT_OF_MEMORY();
    *mover = (hx_mover){
        {node, members, tracker, .outflow.bytes_per_s = bytes_per_s}, contexts, .mutex = PTHREAD_MUTEX_INITIALIZER};
    *mover_out = mover;
    return HX_OK;
}

void hx_mover_close(hx_mover *mover)
{
    if (mover)
        hx_view_release(mover->settled_view);
    free(mover);
}

void hx_mover_add_metrics(const hx_mover *mover, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "moved_bytes", HX_COUNTER, &mover->source.moved_bytes,
                   "Bytes of unnamed cache sent to new owners.");
    hx_metrics_add(metrics, HX_POOL_METRICS, "unmoved_shards", HX_GAUGE, &mover->waiting_paths,
                   "Unnamed shards here that have yet to be offered to their owners.");
}

static move_causes causes_now(const hx_mover *mover, const hx_view *view)
{
    const hx_metrics *metrics = hx_store_metrics(mover->source.node->store);
    return (move_causes){view->generation, hx_repair_released_shards(mover->contexts),
                         hx_view_is_draining(view) ? hx_metrics_get(metrics, "written_blocks") : 0};
}

/* What came to an empty store among these members is in its place. Without stored keys to go by, nothing can move. */
static bool has_work(hx_mover *mover, const hx_view *view, move_causes now)
{
    const hx_node *node = mover->source.node;
    pthread_mutex_lock(&mover->mutex);
    move_causes settled = mover->settled;
    pthread_mutex_unlock(&mover->mutex);
    if (!node->disk_bytes || !hx_shard_is_placed_by_stored_key(view) ||
        !hx_metrics_get(hx_store_metrics(node->store), "blocks"))
        return false;
    return (settled.generation != now.generation && view->had_blocks) ||
           settled.released_shards != now.released_shards || settled.written_blocks < now.written_blocks;
}

/* New blocks do not count, as an engine's own would keep a drain from ever ending. */
hx_move_progress hx_mover_progress(hx_mover *mover, const hx_view *view)
{
    move_causes now = causes_now(mover, view);
    now.written_blocks = 0;
    return (hx_move_progress){has_work(mover, view, now), mover->waiting_paths, mover->source.moved_bytes};
}

/* The wait lets a member restart without its share being moved. */
static bool awaits_member(const hx_node *node, const hx_view *view)
{
    hx_roster_entry *dead = NULL;
    size_t count = 0;
    if (hx_ms_since(view->made_ns) >= (double)node->timeout_ms)
        return false;
    hx_status status = hx_roster_list(node, view, &dead, &count);
    free(dead);
    return status != HX_OK || count > 0;
}

static bool is_due(hx_mover *mover, const hx_view *view)
{
    const hx_node *node = mover->source.node;
    bool rests = mover->failed_generation == view->generation && hx_ms_since(mover->failed_ns) < (double)mover->rest_ms;
    return !rests && view->self < view->count && hx_etcd_is_up(node->etcd) &&
           hx_repair_has_tried(mover->contexts, view) && !awaits_member(node, view);
}

static void settle(hx_mover *mover, hx_view *view, move_causes causes)
{
    hx_view *older = mover->settled_view;
    mover->settled_view = hx_shard_is_placed_by_stored_key(view) ? view : NULL;
    view->users += mover->settled_view != NULL;
    hx_view_release(older);
    mover->waiting_paths = mover->failed_generation = 0;
    pthread_mutex_lock(&mover->mutex);
    mover->settled = causes;
    pthread_mutex_unlock(&mover->mutex);
}

static void rest(hx_mover *mover, const hx_view *view)
{
    int64_t timeout_ms = mover->source.node->timeout_ms;
    bool is_repeat = mover->failed_generation == view->generation;
    mover->rest_ms = is_repeat ? HX_MIN(2 * mover->rest_ms, LONGEST_REST_TIMEOUTS * timeout_ms) : timeout_ms;
    mover->failed_generation = view->generation;
    mover->failed_ns = hx_now_ns();
}

/* A draining member looks again until nothing is left to drop: evictions may have cut a path short meanwhile. */
static hx_status move(hx_mover *mover, const hx_view *view)
{
    hx_move_request request = {&mover->source, view, mover->settled_view, &mover->waiting_paths};
    size_t dropped;
    do
        HX_TRY(hx_move_pass_run(&request, &dropped));
    while (dropped && hx_view_is_draining(view));
    return HX_OK;
}

hx_status hx_mover_run(hx_mover *mover)
{
    hx_view *view = hx_view_take(mover->source.members);
    move_causes causes = causes_now(mover, view);
    hx_status status = HX_OK;
    if (!has_work(mover, view, causes)) {
        settle(mover, view, causes);
    } else if (is_due(mover, view)) {
        if ((status = move(mover, view)) == HX_OK)
            settle(mover, view, causes);
        else
            rest(mover, view);
    }
    hx_view_release(view);
    return status == HX_OK || status == HX_BUSY ? HX_OK : HX_FAIL(status, "cannot move the cache: %s", hx_last_error());
}
