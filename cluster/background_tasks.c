#include "cluster/background_tasks.h"

#include "base/log.h"
#include "base/thread.h"
#include "cluster/contexts/repair.h"
#include "cluster/deletes/delete_apply.h"
#include "cluster/deletes/delete_names.h"
#include "cluster/etcd_retention.h"
#include "cluster/membership/roster.h"

enum { PERIOD_MS = 500, WARNING_MS = 60 * 1000, MAX_TASKS = 16 };

typedef struct task_kind {
    const char *thread_name;
    hx_status (*step)(hx_background_tasks *tasks);
    bool follows_changes; /* or else only the period */
} task_kind;

typedef struct task_thread {
    hx_background_tasks *tasks;
    const task_kind *kind;
    pthread_t thread;
} task_thread;

struct hx_background_tasks {
    hx_cluster *cluster;
    hx_counter etcd_changes, etcd_up, dead_members;
    hx_retention retention;
    task_thread threads[MAX_TASKS];
    size_t thread_count;

    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t woken;
    bool stopping;
};

/* ---- The tasks */

static hx_status follow_etcd(hx_background_tasks *tasks)
{
    tasks->etcd_up = hx_etcd_is_up(tasks->cluster->node.etcd);
    if (!tasks->etcd_up)
        return HX_OK;
    HX_TRY(hx_members_refresh(tasks->cluster->members, HX_MIRRORED));
    return hx_namespaces_follow(tasks->cluster->namespaces);
}

static hx_status apply_missed_deletes(hx_background_tasks *tasks)
{
    return hx_delete_apply_missed(tasks->cluster->deletes, false, false);
}

static hx_status apply_missed_purges(hx_background_tasks *tasks)
{
    return hx_delete_apply_missed(tasks->cluster->deletes, true, false);
}

static hx_status collect_manifests(hx_background_tasks *tasks)
{
    return hx_manifest_gc_run(tasks->cluster->gc, tasks->etcd_changes);
}

static hx_status probe_suspects(hx_background_tasks *tasks)
{
    hx_members_probe(tasks->cluster->members);
    return HX_OK;
}

static hx_status poll_deletes(hx_background_tasks *tasks)
{
    hx_members_poll_deletes(tasks->cluster->members);
    return HX_OK;
}

static hx_status follow_roster(hx_background_tasks *tasks)
{
    const hx_node *node = &tasks->cluster->node;
    hx_members *members = tasks->cluster->members;
    hx_roster_entry *dead = NULL;
    size_t count = 0;
    hx_view *view = hx_view_take(members);
    hx_status status = hx_roster_list(node, view, &dead, &count);
    bool is_member = view->self < view->count;
    hx_view_release(view);
    free(dead);
    HX_TRY(status);
    tasks->dead_members = count;
    return is_member && hx_etcd_is_up(node->etcd) ? hx_roster_enter(node, hx_members_own_address(members), false)
                                                  : HX_OK;
}

static hx_status limit_etcd(hx_background_tasks *tasks)
{
    return hx_retention_run(tasks->cluster, &tasks->retention);
}

static hx_status expire_contexts(hx_background_tasks *tasks)
{
    return hx_pool_contexts_expire(tasks->cluster->deletes, tasks->cluster->replicas);
}

static hx_status repair(hx_background_tasks *tasks)
{
    return hx_repair_run(tasks->cluster->contexts);
}

static hx_status move_cache(hx_background_tasks *tasks)
{
    return hx_mover_run(tasks->cluster->mover);
}

static const task_kind KINDS[] = {
    {"pool members", follow_etcd, true},
    {"pool deletes", apply_missed_deletes, false},
    {"pool purges", apply_missed_purges, false},
    {"pool gc", collect_manifests, false},
    {"pool probe", probe_suspects, false},
    {"pool poll", poll_deletes, false},
    {"pool roster", follow_roster, false},
    {"pool retention", limit_etcd, false},
    {"pool expiry", expire_contexts, false},
    {"pool repair", repair, false},
    {"pool move", move_cache, false},
};
_Static_assert(HX_COUNT(KINDS) <= MAX_TASKS, "each task has a thread");

/* ---- Their threads */

/* False once it should stop. */
static bool await_next_step(const task_thread *own, uint64_t seen_changes)
{
    hx_background_tasks *tasks = own->tasks;
    int64_t deadline_ns = hx_deadline_in_ms(PERIOD_MS);
    pthread_mutex_lock(&tasks->mutex);
    while (!tasks->stopping && !(own->kind->follows_changes && tasks->etcd_changes != seen_changes) &&
           hx_wait_until(&tasks->woken, &tasks->mutex, deadline_ns))
        continue;
    bool goes_on = !tasks->stopping;
    pthread_mutex_unlock(&tasks->mutex);
    return goes_on;
}

static void *repeat_task(void *argument)
{
    const task_thread *own = argument;
    uint64_t changes;
    int64_t next_warning_ns = 0;
    do {
        changes = own->tasks->etcd_changes;
        if (own->kind->step(own->tasks) != HX_OK && hx_now_ns() >= next_warning_ns &&
            hx_node_check_running(&own->tasks->cluster->node) == HX_OK) {
            hx_log(HX_LOG_WARNING, "%s", hx_last_error());
            next_warning_ns = hx_deadline_in_ms(WARNING_MS);
        }
    } while (await_next_step(own, changes));
    return NULL;
}

hx_status hx_background_tasks_start(hx_cluster *cluster, hx_background_tasks **tasks_out)
{
    hx_background_tasks *tasks = malloc(sizeof *tasks);
    if (!tasks)
        return HX_OUT_OF_MEMORY();
    *tasks = (hx_background_tasks){
        .cluster = cluster, .mutex = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};
    for (; tasks->thread_count < HX_COUNT(KINDS); tasks->thread_count++) {
        task_thread *own = &tasks->threads[tasks->thread_count];
        *own = (task_thread){.tasks = tasks, .kind = &KINDS[tasks->thread_count]};
        hx_status status = hx_thread_start(own->kind->thread_name, repeat_task, own, &own->thread);
        if (status != HX_OK) {
            hx_background_tasks_stop(tasks);
            hx_background_tasks_free(tasks);
            return status;
        }
    }
    *tasks_out = tasks;
    return HX_OK;
}

void hx_background_tasks_add_metrics(const hx_background_tasks *tasks, hx_metrics *metrics)
{
    hx_metrics_add(metrics, HX_POOL_METRICS, "dead_members", HX_GAUGE, &tasks->dead_members,
                   "Members that are gone, and neither drained nor retired.");
    hx_metrics_add(metrics, HX_POOL_METRICS, "etcd_up", HX_GAUGE, &tasks->etcd_up, "1 while etcd answers.");
}

void hx_background_tasks_wake(hx_background_tasks *tasks)
{
    pthread_mutex_lock(&tasks->mutex);
    tasks->etcd_changes++;
    pthread_cond_broadcast(&tasks->woken);
    pthread_mutex_unlock(&tasks->mutex);
}

void hx_background_tasks_stop(hx_background_tasks *tasks)
{
    if (!tasks)
        return;
    pthread_mutex_lock(&tasks->mutex);
    tasks->stopping = true;
    pthread_cond_broadcast(&tasks->woken);
    pthread_mutex_unlock(&tasks->mutex);
    while (tasks->thread_count)
        pthread_join(tasks->threads[--tasks->thread_count].thread, NULL);
}

void hx_background_tasks_free(hx_background_tasks *tasks)
{
    free(tasks);
}
