/* One get with layer groups, over several connections. A lookup fixes the match. The result is then cut into shares,
 * each of which is adjacent bytes of one group, and threads take them in order. The caller's thread follows them, and
 * reports their layers. */
#include "base/error.h"
#include "base/thread.h"
#include "client/job.h"
#include "client/layout.h"

/* With `on_layer` each connection takes this many shares in turn, so that the first layers come first. */
enum { SHARES_BY_LAYER = 8, MAX_SHARES = HX_MAX_CONNECTIONS * SHARES_BY_LAYER + HX_MAX_GROUPS };

typedef struct group_share {
    uint32_t group;
    hx_range layers;
    uint32_t first_token, end_tokens; /* multiples of the step */
    uint64_t offset;
    bool done; /* under the mutex */
} group_share;

typedef struct shared_get {
    const hx_client_job *job;
    hx_get_groups groups;
    group_share shares[MAX_SHARES];
    uint32_t share_count;
    atomic_bool stopped; /* set under the mutex */

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t changed;
    uint32_t next_share;
    hx_error failure; /* the first */
    atomic_bool took_ucx;
} shared_get;

typedef struct share_thread {
    shared_get *whole;
    group_share *share;
    uint32_t connection;
    pthread_t thread;
} share_thread;

/* ---- Shares */

/* A window's blocks are needed at every step among them, so it can be cut there as a full group can. */
static void select_share(const shared_get *whole, const group_share *share, hx_get_groups *own_out)
{
    const hx_get_groups *all = &whole->groups;
    hx_selected_group group = all->parts.selection.groups[share->group];
    group.first_token =
        all->parts.groups[share->group].blocks.first * all->spec.groups.items[share->group].block_tokens;
    group.slice.layers = share->layers;
    own_out->spec = all->spec;
    own_out->parts.selection = (hx_selection){.first_token = share->first_token};
    own_out->parts.selection.groups[share->group] = group;
    hx_parts_end_at(&all->spec, share->end_tokens, &own_out->parts);
}

/* A single block, such as a snapshot, is cut between its layers. */
static void cut_group(shared_get *whole, uint32_t group, uint64_t share_bytes, uint64_t offset)
{
    const hx_kv_parts *parts = &whole->groups.parts;
    const hx_kv_part *part = &parts->groups[group];
    uint32_t step = hx_spec_step_tokens(&whole->groups.spec), end_step = (uint32_t)parts->end_tokens / step;
    uint32_t first_step = part->blocks.first * whole->groups.spec.groups.items[group].block_tokens / step;
    bool by_layer = whole->job->transfer.by_layer || part->blocks.count <= 1;
    uint32_t units = by_layer ? part->slice.layers.count : end_step - first_step;
    uint32_t count = (uint32_t)HX_MIN(HX_MAX(hx_div_up(hx_part_bytes(part), share_bytes), 1), units);
    for (uint32_t i = 0; i < count; i++) {
        hx_range cut = hx_split(units, count, i);
        group_share *share = &whole->shares[whole->share_count++];
        *share = (group_share){group, part->slice.layers, parts->selection.first_token, end_step * step, offset, false};
        if (by_layer) {
            share->layers = (hx_range){part->slice.layers.first + cut.first, cut.count};
        } else {
            share->first_token = i ? (first_step + cut.first) * step : share->first_token;
            share->end_tokens = (first_step + cut.first + cut.count) * step;
        }
        hx_get_groups own;
        select_share(whole, share, &own);
        offset += own.parts.total_bytes;
    }
}

static void cut_groups(shared_get *whole)
{
    const hx_client_transfer *transfer = &whole->job->transfer;
    const hx_kv_parts *parts = &whole->groups.parts;
    uint32_t wanted = transfer->connections * (transfer->by_layer && transfer->on_layer ? SHARES_BY_LAYER : 1);
    uint64_t share_bytes = HX_MAX(hx_div_up(parts->total_bytes, wanted), HX_MIN_SHARE_BYTES), offset = 0;
    for (uint32_t group = 0; group < whole->groups.spec.groups.count; group++) {
        if (parts->selection.groups[group].on)
            cut_group(whole, group, share_bytes, offset);
        offset += hx_part_bytes(&parts->groups[group]);
    }
}

/* ---- The threads */

/* Under the mutex. A lost get is tried again with the same canceller, so its other shares end at their next bytes. */
static void stop(shared_get *whole, hx_status status)
{
    if (whole->stopped)
        return;
    hx_error_save(&whole->failure, status);
    whole->stopped = true;
    if (status != HX_OK && !whole->job->get_try->lost)
        hx_canceller_fire(whole->job->task.canceller);
    pthread_cond_signal(&whole->changed);
}

static hx_status place_share(void *user, uint64_t offset, const void *bytes, size_t size)
{
    const share_thread *own = user;
    if (own->whole->stopped)
        return HX_FAIL(HX_CANCELLED, "another share of the get has failed");
    return hx_client_job_deliver(own->whole->job, own->share->offset + offset, (hx_span){bytes, size});
}

static void *find_share_place(void *user, uint64_t offset, size_t size)
{
    const share_thread *own = user;
    return hx_client_job_place(own->whole->job, own->share->offset + offset, size);
}

static hx_status run_share(share_thread *own, hx_get_try *get_try)
{
    hx_get_groups groups;
    select_share(own->whole, own->share, &groups);
    hx_client_job job = *own->whole->job;
    job.task.connection = own->connection;
    job.transfer = (hx_client_transfer){.by_layer = job.transfer.by_layer};
    job.sink = (hx_client_sink){sizeof job.sink, place_share, own};
    job.sink_place = find_share_place;
    job.get_try = get_try;
    hx_client_result result;
    if (!groups.parts.total_bytes)
        return HX_OK;
    HX_TRY(hx_client_job_get(&job, &(hx_get_route){.groups = &groups}, &result));
    if (result.path == HX_PATH_UCX)
        own->whole->took_ucx = true;
    return HX_OK;
}

static void *take_shares(void *argument)
{
    share_thread *own = argument;
    shared_get *whole = own->whole;
    pthread_mutex_lock(&whole->mutex);
    while (!whole->stopped && whole->next_share < whole->share_count) {
        own->share = &whole->shares[whole->next_share++];
        pthread_mutex_unlock(&whole->mutex);
        hx_get_try get_try = {0};
        hx_status status = run_share(own, &get_try);
        pthread_mutex_lock(&whole->mutex);
        if (get_try.lost && !whole->stopped) /* an earlier failure is the one that counts */
            whole->job->get_try->lost = true;
        if (status != HX_OK)
            stop(whole, status);
        own->share->done = status == HX_OK;
        pthread_cond_signal(&whole->changed);
    }
    pthread_mutex_unlock(&whole->mutex);
    return NULL;
}

/* ---- The caller's thread */

/* Fails only where a callback does. */
static hx_status follow_shares(shared_get *whole)
{
    for (const group_share *share = whole->shares; share < whole->shares + whole->share_count; share++) {
        pthread_mutex_lock(&whole->mutex);
        while (!whole->stopped && !share->done)
            pthread_cond_wait(&whole->changed, &whole->mutex);
        bool stopped = whole->stopped;
        pthread_mutex_unlock(&whole->mutex);
        if (stopped)
            break;
        uint32_t first = hx_groups_first_layer(&whole->groups.spec, share->group) + share->layers.first;
        for (uint32_t i = 0; whole->job->transfer.by_layer && i < share->layers.count; i++)
            HX_TRY(hx_client_job_end_layer(whole->job, first + i, hx_get_groups_matched_tokens(&whole->groups)));
    }
    return HX_OK;
}

static hx_status run_shares(shared_get *whole)
{
    share_thread threads[HX_MAX_CONNECTIONS];
    uint32_t started = 0, count = HX_MIN(whole->job->transfer.connections, whole->share_count);
    for (; started < count; started++) {
        threads[started] = (share_thread){.whole = whole, .connection = started};
        if (hx_thread_start("hx client get", take_shares, &threads[started], &threads[started].thread) != HX_OK)
            break;
    }
    hx_status status =
        started == count ? follow_shares(whole) : HX_FAIL(HX_NO_MEMORY, "cannot start the get's threads");
    pthread_mutex_lock(&whole->mutex);
    if (status != HX_OK) /* it must end the get, even one that is lost */
        whole->stopped = whole->job->get_try->lost = false;
    stop(whole, status);
    pthread_mutex_unlock(&whole->mutex);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(threads[i].thread, NULL);
    return hx_error_restore(&whole->failure);
}

hx_status hx_client_job_parallel_get_groups(const hx_client_job *job, const hx_namespace_spec *spec,
                                            hx_client_result *result_out)
{
    hx_part_message message;
    Helixkv__V1__Part *part = hx_transfer_part(&job->transfer, &message);
    shared_get whole = {
        .job = job, .groups.spec = *spec, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    const hx_kv_parts *parts = &whole.groups.parts;
    HX_TRY(hx_parts_select(spec, job->chain.n_token_ids, part, &whole.groups.parts));
    if (parts->total_bytes < 2 * HX_MIN_SHARE_BYTES)
        return hx_client_job_get(job, NULL, result_out);
    size_t limit_tokens = parts->end_tokens;
    hx_client_job lookup = *job;
    lookup.verb = HX_OP_LOOKUP;
    hx_client_result match;
    HX_TRY(hx_client_job_match(&lookup, part, &match));
    HX_TRY(hx_get_groups_settle(&whole.groups, part, match.tokens));
    /* The server words the error for a named context that lacks a block. */
    if (parts->total_bytes < 2 * HX_MIN_SHARE_BYTES || (*job->chain.context && parts->end_tokens < limit_tokens))
        return hx_client_job_get(job, NULL, result_out);
    HX_TRY(hx_client_job_announce(job, &whole.groups));
    cut_groups(&whole);
    HX_TRY(run_shares(&whole));
    *result_out = (hx_client_result){
        .tokens = match.tokens, .bytes = parts->total_bytes, .path = whole.took_ucx ? HX_PATH_UCX : HX_PATH_GRPC};
    return HX_OK;
}
