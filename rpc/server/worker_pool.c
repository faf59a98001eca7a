#include "rpc/server/worker_pool.h"

#include "base/clock.h"
#include "base/thread.h"

#include <stdlib.h>

/* docs/reference/protocols.md states these. A client is frozen once calls have waited for it this long, with no sign of
 * life. */
enum { FROZEN_MS = 500 };
/* Both are shared out among the tenants. Bodies get less than the HTTP listener holds, so that one tenant's queue drops
 * no connection. */
enum { QUEUED_BODY_BYTES = 384 << 20, STALLED_REQUEST_BYTES = 256 << 20 };
/* Half of what a pool's member has for the shards on their way to its readers. */
#define STALLED_DRAM_BYTES (256 * HX_MIB)

typedef struct worker_pool worker_pool;

/* One connection's calls in a worker pool. A call whose connection cannot be told has one to itself. */
typedef struct client {
    hx_link link;
    const void *connection;
    size_t calls, running, stalled;
    int64_t admitted_ns;    /* its latest call */
    int64_t active_ns;      /* when one of them last started, stalled, went on or ended */
    bool holds_needed_dram; /* so all its calls end: the next would only take what the last let go */
} client;

typedef struct queued_call {
    hx_link link;
    hx_admitted_call admitted;
    worker_pool *workers;
    client *client;
    /* While it waits for its client: */
    bool stalled;
    int64_t stalled_ns;
    bool yields; /* its place among the running calls */
    hx_call_memory memory;
    uint64_t room_waits; /* the store's, when it last looked */
    bool displaced;      /* by another client's call */
} queued_call;

struct worker_pool {
    hx_worker_pools *all;
    hx_worker_pool_limits limits;
    pthread_cond_t call_ready;
    hx_link clients, waiting, running;
    size_t call_count;   /* in both lists, less those that were displaced */
    size_t active_count; /* running, and not yielding */
    size_t thread_count, idle_count;
    size_t body_bytes;
    hx_call_memory stalled_memory;
};

struct hx_worker_pools {
    hx_worker_pools_options options;
    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t thread_ended;
    hx_counter calls_started, calls_refused, calls_running, calls_waiting, calls_stalled;
    bool stopping;
    size_t thread_count;
    worker_pool pools[];
};

#define CALL_OF(node) HX_CONTAINER(node, queued_call, link)

static size_t tenant_share(const hx_worker_pools *all, size_t bytes)
{
    return bytes / HX_MAX(all->options.tenant_count, 1);
}

/* ---- Clients */

static bool is_frozen(const client *own)
{
    return own->stalled && hx_ms_since(own->active_ns) >= FROZEN_MS;
}

static client *join_client(worker_pool *own, const void *connection)
{
    client *found = NULL;
    for (hx_link *link = own->clients.next; connection && !found && link != &own->clients; link = link->next) {
        client *other = HX_CONTAINER(link, client, link);
        found = other->connection == connection ? other : NULL;
    }
    if (!found && (found = calloc(1, sizeof *found))) {
        found->connection = connection;
        hx_list_insert_before(&own->clients, &found->link);
    }
    if (!found)
        return NULL;
    found->calls++;
    found->admitted_ns = hx_now_ns();
    found->holds_needed_dram = false;
    return found;
}

static void leave_client(client *own)
{
    if (--own->calls)
        return;
    hx_list_remove(&own->link);
    free(own);
}

static void free_call(queued_call *call)
{
    call->workers->body_bytes -= call->admitted.body_bytes;
    leave_client(call->client);
    hx_list_remove(&call->link);
    free(call);
}

/* ---- Threads */

/* The oldest call of the client that has the fewest running. */
static queued_call *next_call(const worker_pool *own)
{
    size_t most = own->limits.quota.running;
    queued_call *best = NULL;
    for (hx_link *link = own->waiting.next; own->active_count < most && link != &own->waiting; link = link->next) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that a call which ended has left the list */
        const client *from = CALL_OF(link)->client;
        if (from->running < most && (!best || from->running < best->client->running))
            best = CALL_OF(link);
        if (!from->running)
            break;
    }
    return best;
}

static void *run_calls(void *argument);

/* The thread that takes the call does the same for the next. */
static void wake_thread(worker_pool *own)
{
    if (!next_call(own))
        return;
    if (own->idle_count) {
        pthread_cond_signal(&own->call_ready);
    } else if (hx_thread_start_detached("call", run_calls, own, 0) == HX_OK) {
        own->idle_count++;
        own->thread_count++;
        own->all->thread_count++;
    }
}

static void stop_waiting(queued_call *call)
{
    hx_list_remove(&call->link);
    call->workers->limits.counters->waiting--;
    call->workers->all->calls_waiting--;
}

static void start_call(queued_call *call)
{
    worker_pool *own = call->workers;
    stop_waiting(call);
    hx_list_insert_before(&own->running, &call->link);
    call->client->running++;
    call->client->active_ns = hx_now_ns();
    own->active_count++;
    own->limits.counters->running++;
    own->all->calls_running++;
    own->all->calls_started++;
}

static void end_call(queued_call *call)
{
    worker_pool *own = call->workers;
    call->client->running--;
    call->client->active_ns = hx_now_ns();
    own->call_count -= !call->displaced;
    own->active_count--;
    own->limits.counters->running--;
    own->all->calls_running--;
    free_call(call);
}

static hx_stall_observer observe_stall;

static void *run_calls(void *argument)
{
    worker_pool *own = argument;
    hx_worker_pools *all = own->all;
    pthread_mutex_lock(&all->mutex);
    for (;;) {
        queued_call *call = next_call(own);
        if (!call && (all->stopping || own->idle_count > own->limits.quota.running))
            break;
        if (!call) {
            pthread_cond_wait(&own->call_ready, &all->mutex);
            continue;
        }
        own->idle_count--;
        start_call(call);
        wake_thread(own);
        pthread_mutex_unlock(&all->mutex);
        if (call->admitted.call)
            hx_call_observe_stalls(call->admitted.call, observe_stall, call);
        all->options.run(all->options.context, call->admitted);
        pthread_mutex_lock(&all->mutex);
        end_call(call);
        own->idle_count++;
    }
    own->idle_count--;
    own->thread_count--;
    all->thread_count--;
    pthread_cond_broadcast(&all->thread_ended);
    pthread_mutex_unlock(&all->mutex);
    return NULL;
}

/* ---- Calls that wait for their client */

static void begin_stall(queued_call *call)
{
    worker_pool *own = call->workers;
    call->stalled = true;
    call->stalled_ns = call->client->active_ns = hx_now_ns();
    call->memory = hx_call_memory_of(call->admitted.call);
    call->client->stalled++;
    own->all->calls_stalled++;
    own->stalled_memory.dram_bytes += call->memory.dram_bytes;
    own->stalled_memory.request_bytes += call->memory.request_bytes;
    call->yields = own->stalled_memory.request_bytes <= tenant_share(own->all, STALLED_REQUEST_BYTES);
    own->active_count -= call->yields;
    wake_thread(own);
}

/* It does not wait for a place again, as it may hold what the calls that took its place are waiting for. */
static void end_stall(queued_call *call)
{
    worker_pool *own = call->workers;
    call->stalled = false;
    call->client->stalled--;
    call->client->active_ns = hx_now_ns();
    own->all->calls_stalled--;
    own->stalled_memory.dram_bytes -= call->memory.dram_bytes;
    own->stalled_memory.request_bytes -= call->memory.request_bytes;
    own->active_count += call->yields;
}

static hx_status displaced(void)
{
    return HX_FAIL(HX_BUSY, "this client had stopped, and another needed its call's place; try again");
}

static hx_status dram_needed(void)
{
    return HX_FAIL(HX_UNAVAILABLE, "this client had stopped, and others needed the DRAM that its calls held");
}

/* A frozen client keeps its calls until the stall timeout, unless others need what they hold. */
static hx_status check_stall(const queued_call *call, hx_dram_demand dram)
{
    const worker_pool *own = call->workers;
    if (call->displaced || call->client->holds_needed_dram)
        return call->displaced ? displaced() : dram_needed();
    if (!call->stalled || !is_frozen(call->client))
        return HX_OK;
    if (!call->yields && own->active_count >= own->limits.quota.running && !hx_list_empty(&own->waiting))
        return displaced();
    if (!call->memory.dram_bytes || dram.room_waits == call->room_waits ||
        own->stalled_memory.dram_bytes < HX_MIN(dram.unpinned_bytes / 2, STALLED_DRAM_BYTES))
        return HX_OK;
    call->client->holds_needed_dram =
        call->client->admitted_ns < call->stalled_ns; /* or else it only neglects this call */
    return dram_needed();
}

static hx_status observe_stall(void *context, bool stalled)
{
    queued_call *call = context;
    hx_worker_pools *all = call->workers->all;
    hx_dram_demand dram = hx_store_dram_demand(all->options.store, call->admitted.grant->tenant);
    pthread_mutex_lock(&all->mutex);
    if (stalled != call->stalled)
        (stalled ? begin_stall : end_stall)(call);
    hx_status status = check_stall(call, dram);
    call->room_waits = dram.room_waits;
    pthread_mutex_unlock(&all->mutex);
    return status;
}

/* ---- Admission */

static void count_refusal(worker_pool *own)
{
    own->limits.counters->refused++;
    own->all->calls_refused++;
}

/* The newest call of a frozen client that has at least as many as the newcomer's. */
static queued_call *find_displaceable(const hx_link *calls, const client *newcomer)
{
    for (hx_link *link = calls->prev; link != calls; link = link->prev) {
        queued_call *call = CALL_OF(link);
        if (!call->displaced && call->client != newcomer && call->client->calls >= newcomer->calls &&
            is_frozen(call->client))
            return call;
    }
    return NULL;
}

/* A running call ends by itself. One that was waiting is left in `*refused_out`. */
static hx_status make_room(worker_pool *own, const client *newcomer, hx_call **refused_out)
{
    hx_call_quota quota = own->limits.quota;
    if (own->call_count < quota.running + quota.waiting)
        return HX_OK;
    count_refusal(own);
    queued_call *victim = find_displaceable(&own->waiting, newcomer);
    if (victim) {
        *refused_out = victim->admitted.call;
        stop_waiting(victim);
        free_call(victim);
    } else if ((victim = find_displaceable(&own->running, newcomer))) {
        victim->displaced = true;
    } else {
        return HX_FAIL(HX_BUSY, "%s has %u calls %s already; try again",
                       own->all->options.tenant_count ? "this tenant" : "the server",
                       quota.waiting ? quota.waiting : quota.running, quota.waiting ? "waiting" : "running");
    }
    own->call_count--;
    return HX_OK;
}

static hx_status enqueue(queued_call *call, const void *connection, hx_call **refused_out)
{
    worker_pool *own = call->workers;
    size_t body_bytes = call->admitted.body_bytes;
    if (own->all->stopping)
        return HX_FAIL(HX_UNAVAILABLE, "the server is stopping");
    if (body_bytes && own->body_bytes && own->body_bytes + body_bytes > tenant_share(own->all, QUEUED_BODY_BYTES)) {
        count_refusal(own);
        return HX_FAIL(HX_BUSY, "the bodies of open requests fill their share of memory; try again");
    }
    if (!(call->client = join_client(own, connection)))
        return HX_OUT_OF_MEMORY();
    hx_status status = make_room(own, call->client, refused_out);
    if (status == HX_OK) {
        hx_list_insert_before(&own->waiting, &call->link);
        wake_thread(own);
    }
    if (status == HX_OK && !own->thread_count) {
        hx_list_remove(&call->link);
        status = HX_FAIL(HX_NO_MEMORY, "cannot start a thread for the call");
    }
    if (status != HX_OK) {
        leave_client(call->client);
        return status;
    }
    own->call_count++;
    own->body_bytes += body_bytes;
    own->limits.counters->waiting++;
    own->all->calls_waiting++;
    return HX_OK;
}

hx_status hx_worker_pools_add(hx_worker_pools *all, size_t index, hx_admitted_call call)
{
    const void *connection = call.call ? hx_call_connection(call.call) : NULL;
    queued_call *added = malloc(sizeof *added);
    if (!added)
        return HX_OUT_OF_MEMORY();
    *added = (queued_call){.admitted = call, .workers = &all->pools[index]};
    hx_call *refused = NULL;
    pthread_mutex_lock(&all->mutex);
    hx_status status = enqueue(added, connection, &refused);
    pthread_mutex_unlock(&all->mutex);
    if (status != HX_OK)
        free(added);
    if (refused)
        hx_call_refuse(refused, displaced());
    return status;
}

/* ---- Start and stop */

static void add_metrics(const hx_worker_pools *all, hx_metrics *metrics)
{
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "calls_started", HX_COUNTER, &all->calls_started, "Calls that were given a thread.");
    hx_metrics_add(metrics, rpc, "calls_refused", HX_COUNTER, &all->calls_refused, "Calls that found no room to wait.");
    hx_metrics_add(metrics, rpc, "calls_running", HX_GAUGE, &all->calls_running, "Calls that have a thread.");
    hx_metrics_add(metrics, rpc, "calls_waiting", HX_GAUGE, &all->calls_waiting, "Calls queued for a thread.");
    hx_metrics_add(metrics, rpc, "calls_stalled", HX_GAUGE, &all->calls_stalled,
                   "Running calls that are waiting for their client.");
}

hx_status hx_worker_pools_open(const hx_worker_pools_options *options, hx_worker_pools **pools_out)
{
    hx_worker_pools *all = calloc(1, sizeof *all + options->count * sizeof(worker_pool));
    if (!all)
        return HX_OUT_OF_MEMORY();
    *all = (hx_worker_pools){
        .options = *options, .mutex = PTHREAD_MUTEX_INITIALIZER, .thread_ended = PTHREAD_COND_INITIALIZER};
    all->options.limits = NULL; /* the caller's */
    for (size_t i = 0; i < options->count; i++) {
        worker_pool *own = &all->pools[i];
        *own = (worker_pool){.all = all, .limits = options->limits[i], .call_ready = PTHREAD_COND_INITIALIZER};
        hx_list_init(&own->clients);
        hx_list_init(&own->waiting);
        hx_list_init(&own->running);
    }
    add_metrics(all, options->metrics);
    *pools_out = all;
    return HX_OK;
}

void hx_worker_pools_stop(hx_worker_pools *all, int64_t deadline_ns)
{
    pthread_mutex_lock(&all->mutex);
    all->stopping = true;
    for (size_t i = 0; i < all->options.count; i++)
        pthread_cond_broadcast(&all->pools[i].call_ready);
    while (all->thread_count && hx_wait_until(&all->thread_ended, &all->mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&all->mutex);
}

void hx_worker_pools_close(hx_worker_pools *all)
{
    if (all)
        hx_worker_pools_stop(all, INT64_MAX);
    free(all);
}
