#include "rpc/server/worker_pool.h"

#include "base/clock.h"
#include "base/thread.h"

#include <stdlib.h>

/* docs/rpc.md states these. A client is frozen once calls have waited for it this long, with no sign of life. */
enum { FROZEN_MS = 500 };
/* Both are shared out among the tenants. Bodies get less than the HTTP listener holds, so that one tenant's queue drops
 * no connection. */
enum { QUEUED_BODY_BYTES = 384 << 20, STALLED_REQUEST_BYTES = 256 << 20 };
/* Half of what a pool's member has for the runs on their way to its readers. */
#define STALLED_DRAM_BYTES (256 * HX_MIB)

typedef struct lane lane;

/* One connection's calls in a lane. A call whose connection cannot be told has one to itself. */
typedef struct client {
    hx_link link;
    hx_address address;
    size_t calls, running, stalled;
    int64_t admitted_ns; /* its latest call */
    int64_t active_ns;   /* when one of them last started, stalled, went on or ended */
    bool hoards;         /* DRAM, so all its calls end: the next would only take what the last let go */
} client;

typedef struct entry {
    hx_link link;
    hx_admitted_call admitted;
    lane *lane;
    client *client;
    /* While it waits for its client: */
    bool stalled;
    int64_t stalled_ns;
    bool yields; /* its place among the running calls */
    hx_call_memory memory;
    uint64_t room_waits; /* the store's, when it last looked */
    bool displaced;      /* by another client's call */
} entry;

struct lane {
    hx_call_queue *queue;
    hx_lane_options options;
    pthread_cond_t call_ready;
    hx_link clients, waiting, running;
    size_t call_count;   /* in both lists, less those that were displaced */
    size_t active_count; /* running, and not yielding */
    size_t thread_count, idle_count;
    size_t body_bytes;
    hx_call_memory stalled_memory;
};

struct hx_call_queue {
    hx_call_queue_options options;
    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t thread_ended;
    hx_counter calls_started, calls_refused, calls_running, calls_waiting, calls_stalled;
    bool stopping;
    size_t thread_count;
    lane lanes[];
};

#define ENTRY_OF(node) HX_CONTAINER(node, entry, link)

static size_t tenant_share(const hx_call_queue *queue, size_t bytes)
{
    return bytes / HX_MAX(queue->options.tenant_count, 1);
}

/* ---- Clients */

static bool is_frozen(const client *own)
{
    return own->stalled && hx_ms_since(own->active_ns) >= FROZEN_MS;
}

static client *join_client(lane *own, const hx_address *address)
{
    client *found = NULL;
    for (hx_link *link = own->clients.next; address && !found && link != &own->clients; link = link->next) {
        client *other = HX_CONTAINER(link, client, link);
        found = other->address.port == address->port && !strcmp(other->address.host, address->host) ? other : NULL;
    }
    if (!found && (found = calloc(1, sizeof *found))) {
        found->address = address ? *address : found->address;
        hx_list_insert_before(&own->clients, &found->link);
    }
    if (!found)
        return NULL;
    found->calls++;
    found->admitted_ns = hx_now_ns();
    found->hoards = false;
    return found;
}

static void leave_client(client *own)
{
    if (--own->calls)
        return;
    hx_list_remove(&own->link);
    free(own);
}

static void free_entry(entry *call)
{
    call->lane->body_bytes -= call->admitted.body_bytes;
    leave_client(call->client);
    hx_list_remove(&call->link);
    free(call);
}

/* ---- Threads */

/* The oldest call of the client that has the fewest running. */
static entry *next_call(const lane *own)
{
    size_t most = own->options.quota.running;
    entry *best = NULL;
    for (hx_link *link = own->waiting.next; own->active_count < most && link != &own->waiting; link = link->next) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that a call which ended has left the list */
        const client *from = ENTRY_OF(link)->client;
        if (from->running < most && (!best || from->running < best->client->running))
            best = ENTRY_OF(link);
        if (!from->running)
            break;
    }
    return best;
}

static void *run_calls(void *argument);

/* The thread that takes the call does the same for the next. */
static void wake_thread(lane *own)
{
    if (!next_call(own))
        return;
    if (own->idle_count) {
        pthread_cond_signal(&own->call_ready);
    } else if (hx_thread_start_detached("call", run_calls, own, 0) == HX_OK) {
        own->idle_count++;
        own->thread_count++;
        own->queue->thread_count++;
    }
}

static void stop_waiting(entry *call)
{
    hx_list_remove(&call->link);
    call->lane->options.counters->waiting--;
    call->lane->queue->calls_waiting--;
}

static void start_call(entry *call)
{
    lane *own = call->lane;
    stop_waiting(call);
    hx_list_insert_before(&own->running, &call->link);
    call->client->running++;
    call->client->active_ns = hx_now_ns();
    own->active_count++;
    own->options.counters->running++;
    own->queue->calls_running++;
    own->queue->calls_started++;
}

static void end_call(entry *call)
{
    lane *own = call->lane;
    call->client->running--;
    call->client->active_ns = hx_now_ns();
    own->call_count -= !call->displaced;
    own->active_count--;
    own->options.counters->running--;
    own->queue->calls_running--;
    free_entry(call);
}

static hx_stall_observer observe_stall;

static void *run_calls(void *argument)
{
    lane *own = argument;
    hx_call_queue *queue = own->queue;
    pthread_mutex_lock(&queue->mutex);
    for (;;) {
        entry *call = next_call(own);
        if (!call && (queue->stopping || own->idle_count > own->options.quota.running))
            break;
        if (!call) {
            pthread_cond_wait(&own->call_ready, &queue->mutex);
            continue;
        }
        own->idle_count--;
        start_call(call);
        wake_thread(own);
        pthread_mutex_unlock(&queue->mutex);
        if (call->admitted.call)
            hx_call_observe_stalls(call->admitted.call, observe_stall, call);
        queue->options.run(queue->options.context, call->admitted);
        pthread_mutex_lock(&queue->mutex);
        end_call(call);
        own->idle_count++;
    }
    own->idle_count--;
    own->thread_count--;
    queue->thread_count--;
    pthread_cond_broadcast(&queue->thread_ended);
    pthread_mutex_unlock(&queue->mutex);
    return NULL;
}

/* ---- Calls that wait for their client */

static void begin_stall(entry *call)
{
    lane *own = call->lane;
    call->stalled = true;
    call->stalled_ns = call->client->active_ns = hx_now_ns();
    call->memory = hx_call_memory_of(call->admitted.call);
    call->client->stalled++;
    own->queue->calls_stalled++;
    own->stalled_memory.dram_bytes += call->memory.dram_bytes;
    own->stalled_memory.request_bytes += call->memory.request_bytes;
    call->yields = own->stalled_memory.request_bytes <= tenant_share(own->queue, STALLED_REQUEST_BYTES);
    own->active_count -= call->yields;
    wake_thread(own);
}

/* It does not wait for a place again, as it may hold what the calls that took its place are waiting for. */
static void end_stall(entry *call)
{
    lane *own = call->lane;
    call->stalled = false;
    call->client->stalled--;
    call->client->active_ns = hx_now_ns();
    own->queue->calls_stalled--;
    own->stalled_memory.dram_bytes -= call->memory.dram_bytes;
    own->stalled_memory.request_bytes -= call->memory.request_bytes;
    own->active_count += call->yields;
}

static hx_status displaced(void)
{
    return HX_FAIL(HX_BUSY, "this client had stopped, and another needed its call's place; try again");
}

static hx_status hoarding(void)
{
    return HX_FAIL(HX_UNAVAILABLE, "this client had stopped, and others needed the DRAM that its calls held");
}

/* A frozen client keeps its calls until the stall timeout, unless others need what they hold. */
static hx_status judge_stall(const entry *call, hx_dram_demand dram)
{
    const lane *own = call->lane;
    if (call->displaced || call->client->hoards)
        return call->displaced ? displaced() : hoarding();
    if (!call->stalled || !is_frozen(call->client))
        return HX_OK;
    if (!call->yields && own->active_count >= own->options.quota.running && !hx_list_empty(&own->waiting))
        return displaced();
    if (!call->memory.dram_bytes || dram.room_waits == call->room_waits ||
        own->stalled_memory.dram_bytes < HX_MIN(dram.unpinned_bytes / 2, STALLED_DRAM_BYTES))
        return HX_OK;
    call->client->hoards = call->client->admitted_ns < call->stalled_ns; /* or else it only neglects this call */
    return hoarding();
}

static hx_status observe_stall(void *context, bool stalled)
{
    entry *call = context;
    hx_call_queue *queue = call->lane->queue;
    hx_dram_demand dram = hx_store_dram_demand(queue->options.store, call->admitted.grant->tenant);
    pthread_mutex_lock(&queue->mutex);
    if (stalled != call->stalled)
        (stalled ? begin_stall : end_stall)(call);
    hx_status status = judge_stall(call, dram);
    call->room_waits = dram.room_waits;
    pthread_mutex_unlock(&queue->mutex);
    return status;
}

/* ---- Admission */

static void count_refusal(lane *own)
{
    own->options.counters->refused++;
    own->queue->calls_refused++;
}

/* The newest call of a frozen client that has at least as many as the newcomer's. */
static entry *find_victim(const hx_link *calls, const client *newcomer)
{
    for (hx_link *link = calls->prev; link != calls; link = link->prev) {
        entry *call = ENTRY_OF(link);
        if (!call->displaced && call->client != newcomer && call->client->calls >= newcomer->calls &&
            is_frozen(call->client))
            return call;
    }
    return NULL;
}

/* A running call ends by itself. One that was waiting is left in `*refused_out`. */
static hx_status make_place(lane *own, const client *newcomer, hx_call **refused_out)
{
    hx_call_quota quota = own->options.quota;
    if (own->call_count < quota.running + quota.waiting)
        return HX_OK;
    count_refusal(own);
    entry *victim = find_victim(&own->waiting, newcomer);
    if (victim) {
        *refused_out = victim->admitted.call;
        stop_waiting(victim);
        free_entry(victim);
    } else if ((victim = find_victim(&own->running, newcomer))) {
        victim->displaced = true;
    } else {
        return HX_FAIL(HX_BUSY, "%s has %u calls %s already; try again",
                       own->queue->options.tenant_count ? "this tenant" : "the server",
                       quota.waiting ? quota.waiting : quota.running, quota.waiting ? "waiting" : "running");
    }
    own->call_count--;
    return HX_OK;
}

static hx_status enqueue(entry *call, const hx_address *address, hx_call **refused_out)
{
    lane *own = call->lane;
    size_t body_bytes = call->admitted.body_bytes;
    if (own->queue->stopping)
        return HX_FAIL(HX_UNAVAILABLE, "the server is stopping");
    if (body_bytes && own->body_bytes && own->body_bytes + body_bytes > tenant_share(own->queue, QUEUED_BODY_BYTES)) {
        count_refusal(own);
        return HX_FAIL(HX_BUSY, "the bodies of open requests fill their share of memory; try again");
    }
    if (!(call->client = join_client(own, address)))
        return HX_OUT_OF_MEMORY();
    hx_status status = make_place(own, call->client, refused_out);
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
    own->options.counters->waiting++;
    own->queue->calls_waiting++;
    return HX_OK;
}

hx_status hx_call_queue_add(hx_call_queue *queue, size_t lane_index, hx_admitted_call call)
{
    const hx_address *address = call.call ? hx_call_client_address(call.call) : NULL;
    entry *added = malloc(sizeof *added);
    if (!added)
        return HX_OUT_OF_MEMORY();
    *added = (entry){.admitted = call, .lane = &queue->lanes[lane_index]};
    hx_call *refused = NULL;
    pthread_mutex_lock(&queue->mutex);
    hx_status status = enqueue(added, address, &refused);
    pthread_mutex_unlock(&queue->mutex);
    if (status != HX_OK)
        free(added);
    if (refused)
        hx_call_refuse(refused, displaced());
    return status;
}

/* ---- Start and stop */

static void add_metrics(const hx_call_queue *queue, hx_metrics *metrics)
{
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "calls_started", HX_COUNTER, &queue->calls_started, "Calls that were given a thread.");
    hx_metrics_add(metrics, rpc, "calls_refused", HX_COUNTER, &queue->calls_refused,
                   "Calls that found no room to wait.");
    hx_metrics_add(metrics, rpc, "calls_running", HX_GAUGE, &queue->calls_running, "Calls that have a thread.");
    hx_metrics_add(metrics, rpc, "calls_waiting", HX_GAUGE, &queue->calls_waiting, "Calls queued for a thread.");
    hx_metrics_add(metrics, rpc, "calls_stalled", HX_GAUGE, &queue->calls_stalled,
                   "Running calls that are waiting for their client.");
}

hx_status hx_call_queue_open(const hx_call_queue_options *options, hx_call_queue **queue_out)
{
    hx_call_queue *queue = calloc(1, sizeof *queue + options->lane_count * sizeof(lane));
    if (!queue)
        return HX_OUT_OF_MEMORY();
    *queue = (hx_call_queue){
        .options = *options, .mutex = PTHREAD_MUTEX_INITIALIZER, .thread_ended = PTHREAD_COND_INITIALIZER};
    queue->options.lanes = NULL; /* the caller's */
    for (size_t i = 0; i < options->lane_count; i++) {
        lane *own = &queue->lanes[i];
        *own = (lane){.queue = queue, .options = options->lanes[i], .call_ready = PTHREAD_COND_INITIALIZER};
        hx_list_init(&own->clients);
        hx_list_init(&own->waiting);
        hx_list_init(&own->running);
    }
    add_metrics(queue, options->metrics);
    *queue_out = queue;
    return HX_OK;
}

void hx_call_queue_stop(hx_call_queue *queue, int64_t deadline_ns)
{
    pthread_mutex_lock(&queue->mutex);
    queue->stopping = true;
    for (size_t i = 0; i < queue->options.lane_count; i++)
        pthread_cond_broadcast(&queue->lanes[i].call_ready);
    while (queue->thread_count && hx_wait_until(&queue->thread_ended, &queue->mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&queue->mutex);
}

void hx_call_queue_close(hx_call_queue *queue)
{
    if (queue)
        hx_call_queue_stop(queue, INT64_MAX);
    free(queue);
}
