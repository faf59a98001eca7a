#include "cluster/background_tasks.h"

#include "base/log.h"
#include "base/thread.h"
#include "cluster/contexts/contexts.h"
#include "cluster/contexts/manifest_gc.h"
#include "cluster/contexts/namespaces.h"
#include "cluster/contexts/repair.h"
#include "cluster/deletes/delete_apply.h"
#include "cluster/etcd_retention.h"
#include "cluster/membership/roster.h"

enum { PERIOD_MS = 500, WARNING_MS = 60 * 1000, EXPIRY_MS = 60 * 1000, REVIEW_MS = 60 * 60 * 1000 };

typedef struct background_task {
    hx_cluster *cluster;
    hx_status (*run)(struct background_task *own);
    bool follows_changes; /* or else only the period */
    uint64_t seen;        /* whatever tells it that there is nothing new */
    int64_t reviewed_ns;
    hx_retention retention;
    pthread_t thread;
} background_task;

static hx_status follow_etcd(background_task *own)
{
    own->cluster->etcd_up = hx_etcd_is_up(own->cluster->etcd);
    if (!own->cluster->etcd_up)
        return HX_OK;
    HX_TRY(hx_members_refresh(own->cluster, HX_MIRRORED));
    return hx_namespaces_follow(own->cluster, &own->seen);
}

static hx_status probe_suspects(background_task *own)
{
    hx_members_probe(own->cluster);
    return HX_OK;
}

static hx_status keep_in_touch(background_task *own)
{
    hx_members_keep_in_touch(own->cluster);
    return HX_OK;
}

static hx_status catch_up_deletes(background_task *own)
{
    return hx_delete_apply_missed(own->cluster, false, false);
}

static hx_status catch_up_purges(background_task *own)
{
    return hx_delete_apply_missed(own->cluster, true, false);
}

static hx_status follow_roster(background_task *own)
{
    hx_cluster *cluster = own->cluster;
    hx_roster_entry *dead = NULL;
    size_t count = 0;
    hx_view *view = hx_view_take(cluster);
    hx_status status = hx_roster_list(cluster, view, &dead, &count);
    bool is_member = view->self < view->count;
    hx_view_release(view);
    free(dead);
    HX_TRY(status);
    cluster->dead_members = count;
    return is_member && hx_etcd_is_up(cluster->etcd) ? hx_roster_enter(cluster, false) : HX_OK;
}

static hx_status limit_etcd(background_task *own)
{
    return hx_retention_run(own->cluster, &own->retention);
}

static hx_status collect_manifests(background_task *own)
{
    hx_cluster *cluster = own->cluster;
    uint64_t changes = cluster->changes;
    if (!hx_etcd_is_up(cluster->etcd))
        return HX_OK;
    hx_manifest_gc_retry(cluster, true);

    if (changes != own->seen)
        HX_TRY(hx_manifest_gc_collect(cluster, NULL, NULL));
    own->seen = changes;
    return HX_OK;
}

static bool has_expired(const hx_replica_state *state, const void *now_unix_ms)
{
    return state->info.expires_unix_ms && state->info.expires_unix_ms <= *(const int64_t *)now_unix_ms;
}

/* Every holder tries, and etcd lets one of them win. */
static hx_status expire(background_task *own)
{
    hx_replica_state *states;
    size_t count;
    int64_t now_unix_ms = hx_unix_ms();
    if (!hx_local_replicas_count(own->cluster, has_expired, &now_unix_ms) || !hx_etcd_is_up(own->cluster->etcd))
        return HX_OK;
    now_unix_ms = hx_members_agreed_unix_ms(own->cluster); /* one clock that is ahead deletes nothing */
    HX_TRY(hx_local_replicas_list(own->cluster, has_expired, &now_unix_ms, &states, &count));
    for (size_t i = 0; i < count && hx_canceller_pause(&own->cluster->leaving, 0) == HX_OK; i++)
        (void)hx_pool_context_expire(own->cluster, states[i].tenant, states[i].info.name, hx_deadline_in_ms(EXPIRY_MS));
    free(states);
    return HX_OK;
}

static hx_status repair(background_task *own)
{
    const hx_metrics *metrics = hx_store_metrics(own->cluster->store);
    uint64_t damage = hx_metrics_get(metrics, "corrupt_blocks") + hx_metrics_get(metrics, "disk_errors");
    if (damage != own->seen || hx_ms_since(own->reviewed_ns) >= REVIEW_MS) {
        hx_local_replicas_unsettle(own->cluster);
        own->seen = damage;
        own->reviewed_ns = hx_now_ns();
    }
    return hx_repair_run(own->cluster);
}

static const background_task TASKS[] = {{.run = follow_etcd, .follows_changes = true},
                                        {.run = catch_up_deletes},
                                        {.run = catch_up_purges},
                                        {.run = collect_manifests},
                                        {.run = probe_suspects},
                                        {.run = keep_in_touch},
                                        {.run = follow_roster},
                                        {.run = limit_etcd},
                                        {.run = expire},
                                        {.run = repair}};

struct hx_background_tasks {
    pthread_mutex_t mutex;
    pthread_cond_t woken;
    bool stopping;
    size_t started;
    background_task all[HX_COUNT(TASKS)];
};

/* False once it should stop. */
static bool await_turn(const background_task *own, uint64_t changes)
{
    hx_background_tasks *chores = own->cluster->chores;
    int64_t deadline_ns = hx_deadline_in_ms(PERIOD_MS);
    pthread_mutex_lock(&chores->mutex);
    while (!chores->stopping && !(own->follows_changes && own->cluster->changes != changes) &&
           hx_wait_until(&chores->woken, &chores->mutex, deadline_ns))
        continue;
    bool goes_on = !chores->stopping;
    pthread_mutex_unlock(&chores->mutex);
    return goes_on;
}

static void *repeat_task(void *argument)
{
    background_task *own = argument;
    uint64_t changes;
    int64_t next_warning_ns = 0;
    do {
        changes = own->cluster->changes;
        if (own->run(own) != HX_OK && hx_now_ns() >= next_warning_ns &&
            hx_canceller_pause(&own->cluster->leaving, 0) == HX_OK) {
            hx_log(HX_LOG_WARNING, "%s", hx_last_error());
            next_warning_ns = hx_deadline_in_ms(WARNING_MS);
        }
    } while (await_turn(own, changes));
    return NULL;
}

hx_status hx_background_tasks_start(hx_cluster *cluster)
{
    hx_background_tasks *chores = malloc(sizeof *chores);
    if (!chores)
        return HX_OUT_OF_MEMORY();
    *chores = (hx_background_tasks){.mutex = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};
    cluster->chores = chores;
    for (; chores->started < HX_COUNT(TASKS); chores->started++) {
        background_task *own = &chores->all[chores->started];
        *own = TASKS[chores->started];
        own->cluster = cluster;
        own->reviewed_ns = hx_now_ns();
        HX_TRY(hx_thread_start("pool task", repeat_task, own, &own->thread));
    }
    return HX_OK;
}

void hx_background_tasks_wake(hx_cluster *cluster)
{
    hx_background_tasks *chores = cluster->chores;
    pthread_mutex_lock(&chores->mutex);
    pthread_cond_broadcast(&chores->woken);
    pthread_mutex_unlock(&chores->mutex);
}

void hx_background_tasks_stop(hx_cluster *cluster)
{
    hx_background_tasks *chores = cluster->chores;
    if (!chores)
        return;
    pthread_mutex_lock(&chores->mutex);
    chores->stopping = true;
    pthread_cond_broadcast(&chores->woken);
    pthread_mutex_unlock(&chores->mutex);
    while (chores->started)
        pthread_join(chores->all[--chores->started].thread, NULL);
}
