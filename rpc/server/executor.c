#include "rpc/server/executor.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/thread.h"
#include "base/time_slice.h"
#include "base/wait_queue.h"

#include <stdlib.h>

/* How long none of a group's threads may take new work before it gets another, within its quota and beyond. They may
 * be in long copies, or blocked on a file, a GPU or another server. */
static const int64_t STUCK_NS = 10000000, STANDSTILL_NS = 100000000;
enum { TIMER_LISTS = 64 };

typedef struct hx_thread_group {
    hx_executor *executor;
    hx_thread_limits limits;
    /* They take turns, so that a new call does not queue behind all those that one event has woken. */
    hx_link started, woken;
    bool woken_is_next;
    size_t thread_count, idle_count, polling_count;
    hx_link idle; /* the latest first, whose cache is the warmest */
    size_t queued_count;
    size_t summoned_count; /* threads that have yet to look for work */
    int64_t taken_ns;      /* when a thread last took some */
} thread_group;

struct hx_executor {
    hx_executor_options options;
    pthread_t timer;
    hx_lock lock; /* guards all below, and the runnables */
    bool stopping;
    hx_wait_queue timer_sleep, last_thread;
    int64_t timer_ns; /* when the timer will next look */
    /* Sorted lists, by the logarithm of a wait's length. Waits of like length end in about the order in which they
     * began, so a new one belongs at or near its list's end. */
    hx_link suspended[TIMER_LISTS];
    thread_group groups[];
};

typedef struct idle_thread {
    hx_link link;
    hx_wait_queue sleep;
} idle_thread;

#define RUNNABLE_OF(node) HX_CONTAINER(node, hx_runnable, link)

/* Of a thread in `poll`, until it has made work for itself. */
static _Thread_local const thread_group *polling_for;

static bool has_work(const thread_group *group)
{
    return group->queued_count > 0;
}

static void set_timer(hx_executor *executor, int64_t at_ns)
{
    if (at_ns >= executor->timer_ns)
        return;
    executor->timer_ns = at_ns;
    hx_wait_queue_wake_one(&executor->timer_sleep);
}

static int64_t new_thread_time(const thread_group *group)
{
    size_t busy = group->thread_count - group->polling_count;
    if (!has_work(group) || group->summoned_count || group->idle_count)
        return INT64_MAX;
    if (busy < group->limits.usual)
        return 0;
    return group->taken_ns + (busy < group->limits.quota ? STUCK_NS : STANDSTILL_NS);
}

static bool wake_idle_thread(thread_group *group)
{
    if (hx_list_empty(&group->idle))
        return false;
    idle_thread *latest = HX_CONTAINER(group->idle.next, idle_thread, link);
    hx_list_remove(&latest->link);
    group->idle_count--;
    group->summoned_count++;
    return hx_wait_queue_wake_one(&latest->sleep);
}

/* A thread that takes work does the same for what is left. */
static void summon_thread(thread_group *group)
{
    if (group->queued_count <= group->summoned_count)
        return;
    if (polling_for == group)
        polling_for = NULL;
    else if (!wake_idle_thread(group))
        set_timer(group->executor, new_thread_time(group));
}

static void enqueue(hx_link *queue, hx_runnable *runnable)
{
    runnable->state = HX_RUNNABLE_QUEUED;
    runnable->group->queued_count++;
    hx_list_insert_before(queue, &runnable->link);
}

void hx_executor_start(hx_executor *executor, size_t group, hx_runnable *runnable)
{
    hx_lock_acquire(&executor->lock);
    runnable->group = &executor->groups[group];
    enqueue(&runnable->group->started, runnable);
    summon_thread(runnable->group);
    hx_lock_release(&executor->lock);
}

static void end_suspension(hx_runnable *runnable)
{
    hx_list_remove(&runnable->link);
    enqueue(&runnable->group->woken, runnable);
    summon_thread(runnable->group);
}

void hx_executor_wake(hx_runnable *runnable)
{
    hx_executor *executor = runnable->group->executor;
    hx_lock_acquire(&executor->lock);
    if (runnable->state == HX_RUNNABLE_SUSPENDED)
        end_suspension(runnable);
    else if (runnable->state == HX_RUNNABLE_ON_THREAD)
        runnable->state = HX_RUNNABLE_WOKEN_ON_THREAD;
    hx_lock_release(&executor->lock);
}

/* ---- A group's threads */

static void suspend(hx_executor *executor, hx_runnable *runnable, int64_t until_ns)
{
    int64_t length_ns = until_ns - hx_now_ns();
    if (runnable->state == HX_RUNNABLE_WOKEN_ON_THREAD || length_ns <= 0) {
        enqueue(&runnable->group->woken, runnable);
        return;
    }
    hx_link *list = &executor->suspended[__builtin_clzll((uint64_t)length_ns)], *place = list;
    while (place->prev != list && RUNNABLE_OF(place->prev)->until_ns > until_ns)
        place = place->prev;
    runnable->state = HX_RUNNABLE_SUSPENDED;
    runnable->until_ns = until_ns;
    hx_list_insert_before(place, &runnable->link);
    set_timer(executor, until_ns);
}

static hx_runnable *take_work(thread_group *group)
{
    bool woken = hx_list_empty(&group->started) || (group->woken_is_next && !hx_list_empty(&group->woken));
    hx_runnable *runnable = RUNNABLE_OF(woken ? group->woken.next : group->started.next);
    hx_list_remove(&runnable->link);
    runnable->state = HX_RUNNABLE_ON_THREAD;
    group->queued_count--;
    group->woken_is_next = !woken;
    group->taken_ns = hx_now_ns();
    summon_thread(group);
    return runnable;
}

static void poll_network(thread_group *group)
{
    hx_executor *executor = group->executor;
    group->polling_count++;
    polling_for = group;
    hx_lock_release(&executor->lock);
    executor->options.poll(executor->options.context);
    hx_lock_acquire(&executor->lock);
    polling_for = NULL;
    group->polling_count--;
}

static void run_step(thread_group *group)
{
    hx_executor *executor = group->executor;
    hx_runnable *runnable = take_work(group);
    int64_t until_ns;
    hx_lock_release(&executor->lock);
    hx_step_result result = executor->options.step(runnable, &until_ns);
    hx_lock_acquire(&executor->lock);
    if (result != HX_STEP_ENDED)
        suspend(executor, runnable, until_ns);
    if (result == HX_STEP_NEEDS_POLL && !has_work(group))
        poll_network(group);
}

static void count_ended_thread(thread_group *group)
{
    group->thread_count--;
    if (!--*group->executor->options.thread_count)
        hx_wait_queue_wake_one(&group->executor->last_thread);
}

static void *run_thread(void *argument)
{
    thread_group *group = argument;
    hx_executor *executor = group->executor;
    hx_lock_acquire(&executor->lock);
    for (;;) {
        group->summoned_count--;
        while (has_work(group))
            run_step(group);
        if (executor->stopping || group->idle_count >= HX_MIN(group->limits.usual, group->limits.quota))
            break;
        idle_thread self = {0};
        hx_list_insert_before(group->idle.next, &self.link);
        group->idle_count++;
        hx_wait_queue_wait(&self.sleep, &executor->lock, INT64_MAX);
    }
    count_ended_thread(group);
    hx_lock_release(&executor->lock);
    return NULL;
}

/* ---- The timer's thread. It also starts the others, which a waker could not do under the store's lock. */

static void end_due_waits(hx_executor *executor)
{
    int64_t now_ns = hx_now_ns();
    for (hx_link *list = executor->suspended; list < executor->suspended + TIMER_LISTS; list++) {
        while (!hx_list_empty(list) && RUNNABLE_OF(list->next)->until_ns <= now_ns)
            end_suspension(RUNNABLE_OF(list->next));
        if (!hx_list_empty(list))
            set_timer(executor, RUNNABLE_OF(list->next)->until_ns);
    }
}

static void add_due_thread(thread_group *group)
{
    hx_executor *executor = group->executor;
    int64_t due_ns = new_thread_time(group);
    if (due_ns > hx_now_ns()) {
        set_timer(executor, due_ns);
        return;
    }
    group->summoned_count++;
    group->thread_count++;
    ++*executor->options.thread_count;
    hx_lock_release(&executor->lock);
    hx_status status = hx_thread_start_detached("call", run_thread, group, 0);
    hx_lock_acquire(&executor->lock);
    if (status != HX_OK) {
        group->summoned_count--;
        count_ended_thread(group);
        set_timer(executor, hx_now_ns() + STANDSTILL_NS);
        if (group->idle_count)
            summon_thread(group);
    }
}

static void *run_timer(void *argument)
{
    hx_executor *executor = argument;
    hx_time_slice_set(HX_SLICE_SHORT_US);
    hx_lock_acquire(&executor->lock);
    while (!executor->stopping) {
        if (hx_wait_queue_wait(&executor->timer_sleep, &executor->lock, executor->timer_ns))
            continue;
        executor->timer_ns = INT64_MAX;
        end_due_waits(executor);
        for (size_t i = 0; i < executor->options.group_count; i++)
            add_due_thread(&executor->groups[i]);
    }
    hx_lock_release(&executor->lock);
    return NULL;
}

/* ---- Open and close */

hx_status hx_executor_open(const hx_executor_options *options, hx_executor **executor_out)
{
    hx_executor *executor = calloc(1, sizeof *executor + options->group_count * sizeof(thread_group));
    if (!executor)
        return HX_OUT_OF_MEMORY();
    *executor = (hx_executor){.options = *options, .lock = HX_LOCK_INIT, .timer_ns = INT64_MAX};
    executor->options.groups = NULL; /* the caller's */
    for (size_t i = 0; i < TIMER_LISTS; i++)
        hx_list_init(&executor->suspended[i]);
    for (size_t i = 0; i < options->group_count; i++) {
        thread_group *group = &executor->groups[i];
        *group = (thread_group){.executor = executor, .limits = options->groups[i]};
        hx_list_init(&group->started);
        hx_list_init(&group->woken);
        hx_list_init(&group->idle);
    }
    hx_status status = hx_thread_start("call timer", run_timer, executor, &executor->timer);
    if (status == HX_OK)
        *executor_out = executor;
    else
        free(executor);
    return status;
}

void hx_executor_close(hx_executor *executor)
{
    if (!executor)
        return;
    hx_lock_acquire(&executor->lock);
    executor->stopping = true;
    hx_wait_queue_wake_one(&executor->timer_sleep);
    for (size_t i = 0; i < executor->options.group_count; i++)
        while (wake_idle_thread(&executor->groups[i]))
            continue;
    while (*executor->options.thread_count)
        hx_wait_queue_wait(&executor->last_thread, &executor->lock, INT64_MAX);
    hx_lock_release(&executor->lock);
    pthread_join(executor->timer, NULL);
    free(executor);
}
