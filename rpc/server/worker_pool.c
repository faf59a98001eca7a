#include "rpc/server/worker_pool.h"

#include "base/wait_queue.h"
#include "rpc/server/executor.h"

#include <stdlib.h>

/* docs/reference/protocols.md states these. A client is frozen once calls have waited for it this long, with no sign of
 * life. */
enum { FROZEN_MS = 500 };
/* Both are shared out among the tenants. Bodies get less than the HTTP listener holds, so that one tenant's queue drops
 * no connection. */
enum { QUEUED_BODY_BYTES = 384 << 20, STALLED_REQUEST_BYTES = 256 << 20 };
/* Half of what a pool's member has for the shards on their way to its readers. */
#define STALLED_DRAM_BYTES (256 * HX_MIB)

/* A call's stack and gRPC's state for it, and how many times over its first message is held, decoded and hashed. */
enum { CALL_BYTES = 256 << 10, REQUEST_COPIES = 4 };

typedef struct worker_pool worker_pool;

/* One connection's calls in a worker pool. A call whose connection cannot be told has one to itself. */
typedef struct client {
    hx_link link;
    const void *connection;
    size_t calls, running, stalled; /* `running` leaves out those that are set aside */
    int64_t admitted_ns;            /* its latest call */
    int64_t active_ns;              /* when one of them last started, stalled, went on or ended */
    bool holds_needed_dram;         /* so all its calls end: the next would only take what the last let go */
} client;

typedef struct queued_call {
    hx_link link;
    hx_admitted_call admitted;
    worker_pool *workers;
    client *client;
    hx_runnable runnable;
    hx_fiber *fiber;          /* or NULL */
    bool waits_for_store;     /* only its steps use this */
    uint64_t set_aside_bytes; /* not 0 while it has no place, running or waiting, because it has waited for the store */
    bool lost_dram;           /* to others, with the rest of its client's calls */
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
    hx_link clients, waiting, running;
    size_t call_count;   /* in both lists, less those that were displaced or set aside */
    size_t active_count; /* running, and neither yielding nor set aside */
    size_t body_bytes;
    uint64_t set_aside_bytes;
    hx_call_memory stalled_memory;
};

struct hx_worker_pools {
    hx_worker_pools_options options;
    hx_executor *executor;
    hx_counter thread_count, calls_suspended;
    hx_lock lock; /* guards all below */
    hx_wait_queue last_call;
    hx_counter calls_started, calls_refused, calls_running, calls_waiting, calls_stalled;
    bool stopping;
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

/* ---- Starting and ending calls */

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

static void stop_waiting(queued_call *call)
{
    hx_list_remove(&call->link);
    call->workers->limits.counters->waiting--;
    call->workers->all->calls_waiting--;
}

static void run_call(void *context)
{
    const queued_call *call = context;
    const hx_worker_pools_options *options = &call->workers->all->options;
    options->run(options->context, call->admitted);
}

static void wake_call(void *call)
{
    hx_executor_wake(&((queued_call *)call)->runnable);
}

static hx_stall_observer observe_stall;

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
    /* If there is no memory for a fiber, it runs on its thread's own stack. */
    if (call->admitted.call && call->admitted.service->on_fiber)
        (void)hx_fiber_create(run_call, wake_call, call, &call->fiber);
    if (call->admitted.call)
        hx_call_observe_stalls(call->admitted.call, observe_stall, call, call->fiber);
    hx_executor_start(own->all->executor, (size_t)(own - own->all->pools), &call->runnable);
}

static void start_calls(worker_pool *own)
{
    for (queued_call *call; (call = next_call(own));)
        start_call(call);
}

/* With 0 bytes, it takes its places again, whether there are any or not. */
static void set_aside(queued_call *call, uint64_t bytes)
{
    worker_pool *own = call->workers;
    int places = !bytes - !call->set_aside_bytes;
    own->set_aside_bytes += bytes - call->set_aside_bytes;
    call->set_aside_bytes = bytes;
    call->client->running += places;
    own->active_count += places;
    own->call_count += call->displaced ? 0 : places;
}

static void end_call(queued_call *call)
{
    worker_pool *own = call->workers;
    hx_worker_pools *all = own->all;
    hx_fiber *fiber = call->fiber;
    hx_lock_acquire(&all->lock);
    set_aside(call, 0);
    call->client->running--;
    call->client->active_ns = hx_now_ns();
    own->call_count -= !call->displaced;
    own->active_count--;
    own->limits.counters->running--;
    all->calls_running--;
    free_call(call);
    start_calls(own);
    if (!all->calls_running)
        hx_wait_queue_wake_one(&all->last_call);
    hx_lock_release(&all->lock);
    hx_fiber_free(fiber);
}

/* Ends its waits for the store. It learns why from observe_stall. */
static void interrupt(const queued_call *call)
{
    if (call->fiber)
        hx_fiber_interrupt(call->fiber);
}

/* ---- Calls that wait for the store */

static void begin_store_wait(queued_call *call)
{
    worker_pool *own = call->workers;
    hx_call_memory memory = hx_call_memory_of(call->admitted.call);
    uint64_t bytes = CALL_BYTES + REQUEST_COPIES * memory.decoded_bytes + memory.message_bytes;
    call->waits_for_store = true;
    own->all->calls_suspended++;
    if (bytes <= call->set_aside_bytes)
        return;
    hx_lock_acquire(&own->all->lock);
    set_aside(call, own->set_aside_bytes - call->set_aside_bytes + bytes <= own->limits.set_aside_bytes ? bytes : 0);
    call->lost_dram |= call->client->holds_needed_dram;
    if (call->lost_dram && !hx_fiber_is_interrupted(call->fiber))
        interrupt(call);
    start_calls(own);
    hx_lock_release(&own->all->lock);
}

static hx_step_result step(hx_runnable *runnable, int64_t *until_ns_out)
{
    queued_call *call = HX_CONTAINER(runnable, queued_call, runnable);
    if (call->waits_for_store)
        call->workers->all->calls_suspended--;
    call->waits_for_store = false;
    if (!call->fiber)
        run_call(call);
    if (!call->fiber || !hx_fiber_resume(call->fiber, until_ns_out)) {
        end_call(call);
        return HX_STEP_ENDED;
    }
    if (hx_call_note_suspension(call->admitted.call))
        return HX_STEP_NEEDS_POLL;
    begin_store_wait(call);
    return HX_STEP_SUSPENDED;
}

static void poll_listener(void *listener)
{
    hx_listener_poll(listener);
}

/* ---- Calls that wait for their client */

static void begin_stall(queued_call *call)
{
    worker_pool *own = call->workers;
    set_aside(call, 0); /* so that it can be displaced */
    call->stalled = true;
    call->stalled_ns = call->client->active_ns = hx_now_ns();
    call->memory = hx_call_memory_of(call->admitted.call);
    call->client->stalled++;
    own->all->calls_stalled++;
    own->stalled_memory.dram_bytes += call->memory.dram_bytes;
    own->stalled_memory.request_bytes += call->memory.request_bytes;
    call->yields = own->stalled_memory.request_bytes <= tenant_share(own->all, STALLED_REQUEST_BYTES);
    own->active_count -= call->yields;
    start_calls(own);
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

/* All the client's calls end. */
static void take_dram(const worker_pool *own, client *holder)
{
    holder->holds_needed_dram = true;
    HX_LIST_EACH (link, &own->running) {
        if (CALL_OF(link)->client == holder) {
            CALL_OF(link)->lost_dram = true;
            interrupt(CALL_OF(link));
        }
    }
}

/* A frozen client keeps its calls until the stall timeout, unless others need what they hold. */
static hx_status check_stall(const queued_call *call, hx_dram_demand dram)
{
    const worker_pool *own = call->workers;
    if (call->displaced || call->lost_dram || call->client->holds_needed_dram)
        return call->displaced ? displaced() : dram_needed();
    if (!call->stalled || !is_frozen(call->client))
        return HX_OK;
    if (!call->yields && own->active_count >= own->limits.quota.running && !hx_list_empty(&own->waiting))
        return displaced();
    if (!call->memory.dram_bytes || (dram.room_waits == call->room_waits && !dram.has_waiters) ||
        own->stalled_memory.dram_bytes < HX_MIN(dram.unpinned_bytes / 2, STALLED_DRAM_BYTES))
        return HX_OK;
    if (call->client->admitted_ns < call->stalled_ns) /* or else it only neglects this call */
        take_dram(own, call->client);
    return dram_needed();
}

static hx_status observe_stall(void *context, bool stalled)
{
    queued_call *call = context;
    hx_worker_pools *all = call->workers->all;
    hx_dram_demand dram = hx_store_dram_demand(all->options.store, call->admitted.grant->tenant);
    hx_lock_acquire(&all->lock);
    if (stalled != call->stalled)
        (stalled ? begin_stall : end_stall)(call);
    hx_status status = check_stall(call, dram);
    call->room_waits = dram.room_waits;
    hx_lock_release(&all->lock);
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
        if (!call->displaced && !call->set_aside_bytes && call->client != newcomer &&
            call->client->calls >= newcomer->calls && is_frozen(call->client))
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
        interrupt(victim);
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
    if (status != HX_OK) {
        leave_client(call->client);
        return status;
    }
    hx_list_insert_before(&own->waiting, &call->link);
    own->call_count++;
    own->body_bytes += body_bytes;
    own->limits.counters->waiting++;
    own->all->calls_waiting++;
    start_calls(own);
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
    hx_lock_acquire(&all->lock);
    hx_status status = enqueue(added, connection, &refused);
    hx_lock_release(&all->lock);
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
    hx_metrics_add(metrics, rpc, "calls_started", HX_COUNTER, &all->calls_started, "Calls that have started.");
    hx_metrics_add(metrics, rpc, "calls_refused", HX_COUNTER, &all->calls_refused, "Calls that found no room to wait.");
    hx_metrics_add(metrics, rpc, "calls_running", HX_GAUGE, &all->calls_running,
                   "Calls that have started and not ended.");
    hx_metrics_add(metrics, rpc, "calls_waiting", HX_GAUGE, &all->calls_waiting, "Calls that are queued to start.");
    hx_metrics_add(metrics, rpc, "calls_stalled", HX_GAUGE, &all->calls_stalled,
                   "Running calls that are waiting for their client.");
    hx_metrics_add(metrics, rpc, "calls_suspended", HX_GAUGE, &all->calls_suspended,
                   "Running calls that are waiting for the store.");
    hx_metrics_add(metrics, rpc, "call_threads", HX_GAUGE, &all->thread_count, "Threads that run calls.");
}

static hx_status open_executor(hx_worker_pools *all)
{
    hx_thread_limits groups[HX_MAX_WORKER_POOLS];
    for (size_t i = 0; i < all->options.count; i++)
        groups[i] = (hx_thread_limits){all->pools[i].limits.threads, all->pools[i].limits.quota.running};
    hx_executor_options options = {groups,        all->options.count,    step,
                                   poll_listener, all->options.listener, &all->thread_count};
    return hx_executor_open(&options, &all->executor);
}

hx_status hx_worker_pools_open(const hx_worker_pools_options *options, hx_worker_pools **pools_out)
{
    hx_worker_pools *all = calloc(1, sizeof *all + options->count * sizeof(worker_pool));
    if (!all)
        return HX_OUT_OF_MEMORY();
    *all = (hx_worker_pools){.options = *options, .lock = HX_LOCK_INIT};
    all->options.limits = NULL; /* the caller's */
    for (size_t i = 0; i < options->count; i++) {
        worker_pool *own = &all->pools[i];
        *own = (worker_pool){.all = all, .limits = options->limits[i]};
        hx_list_init(&own->clients);
        hx_list_init(&own->waiting);
        hx_list_init(&own->running);
    }
    hx_status status = open_executor(all);
    if (status != HX_OK) {
        free(all);
        return status;
    }
    add_metrics(all, options->metrics);
    *pools_out = all;
    return HX_OK;
}

void hx_worker_pools_stop(hx_worker_pools *all, int64_t deadline_ns)
{
    hx_lock_acquire(&all->lock);
    all->stopping = true;
    while (all->calls_running && hx_wait_queue_wait(&all->last_call, &all->lock, deadline_ns))
        continue;
    hx_lock_release(&all->lock);
}

void hx_worker_pools_close(hx_worker_pools *all)
{
    if (!all)
        return;
    hx_worker_pools_stop(all, INT64_MAX);
    hx_executor_close(all->executor);
    free(all);
}
