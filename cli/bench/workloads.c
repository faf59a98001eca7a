#include "cli/bench/workloads.h"

#include "base/clock.h"
#include "base/log.h"
#include "cli/bench/pattern.h"
#include "cli/bench/plan.h"
#include "cli/bench/session.h"
#include "cli/bench/workers.h"

#include <inttypes.h>

enum { TURNS = 16, ROUNDS_WORTH_WARMING = 16, WARMING_ROUNDS = 2, LOOKUPS = 64 };

typedef struct measurement {
    hx_bench_session session;
    hx_bench_case *job;
    hx_bench_timing gets, puts;
    uint64_t get_lock_ns, put_lock_ns; /* the server's, during those */
    uint64_t first_context;            /* of the running step, which takes one for each client and round */
    uint64_t next_context;             /* never used yet */
    uint64_t size;                     /* of the running step's contexts, in bytes */
    uint64_t kept;                     /* how many of those an earlier step has put */
    bool durable;
    hx_bench_stats mark; /* the server's, when the timing began */
} measurement;

/* ---- What one client does in one round */

static uint64_t context_of(const hx_bench_request *request)
{
    const measurement *own = request->user;
    return own->first_context + request->round * own->job->clients + request->worker;
}

static hx_bench_client *client_of(const hx_bench_request *request)
{
    return &((measurement *)request->user)->session.clients[request->worker];
}

static hx_status prepare_put(hx_bench_request *request)
{
    const measurement *own = request->user;
    hx_bench_client *client = client_of(request);
    hx_bench_pattern_stamp(client->bytes, context_of(request), HX_MIN(client->filled_bytes, own->size));
    if (client->filled_bytes < own->size)
        hx_bench_pattern_fill(client->bytes, context_of(request), client->filled_bytes, own->size);
    client->filled_bytes = own->size;
    return HX_OK;
}

static hx_status put(hx_bench_request *request)
{
    const measurement *own = request->user;
    return hx_bench_put(client_of(request), context_of(request), own->kept, own->size, own->durable,
                        &request->moved_bytes);
}

/* Or what an earlier request left there could pass for bytes that this one did not bring. */
static hx_status wipe(hx_bench_request *request)
{
    memset(client_of(request)->bytes, 0, ((const measurement *)request->user)->size);
    return HX_OK;
}

static hx_status get(hx_bench_request *request)
{
    return hx_bench_get(client_of(request), context_of(request), ((const measurement *)request->user)->size,
                        &request->moved_bytes);
}

static hx_status verify(hx_bench_request *request)
{
    const measurement *own = request->user;
    hx_bench_client *client = client_of(request);
    uint64_t right = hx_bench_pattern_check(client->bytes, context_of(request), request->moved_bytes);
    client->filled_bytes = right;
    if (right == request->moved_bytes)
        return HX_OK;
    return HX_FAIL(HX_CORRUPT,
                   "a get returned a wrong byte, at offset %" PRIu64 " of block %" PRIu64
                   "; do not trust this server or its hardware",
                   right % own->job->block_bytes, right / own->job->block_bytes);
}

/* ---- Steps */

static hx_status run_step(measurement *own, const hx_bench_step *step, hx_bench_timing *timing, uint64_t *lock_ns)
{
    if (!timing)
        return hx_bench_run(step, NULL);
    hx_bench_stats before, after;
    HX_TRY(hx_bench_stats_read(own->session.control, &before));
    HX_TRY(hx_bench_run(step, timing));
    HX_TRY(hx_bench_stats_read(own->session.control, &after));
    *lock_ns += after.lock_held_ns - before.lock_held_ns;
    return HX_OK;
}

static hx_status put_rounds(measurement *own, size_t rounds, bool continuous, hx_bench_timing *timing)
{
    return run_step(own, &(hx_bench_step){prepare_put, put, NULL, own, own->job->clients, rounds, continuous}, timing,
                    &own->put_lock_ns);
}

static hx_status put_new_contexts(measurement *own, size_t rounds, bool continuous, hx_bench_timing *timing)
{
    own->first_context = own->next_context;
    own->next_context += rounds * own->job->clients;
    return put_rounds(own, rounds, continuous, timing);
}

static hx_status get_rounds(measurement *own, size_t rounds, hx_bench_timing *timing)
{
    return run_step(own, &(hx_bench_step){wipe, get, verify, own, own->job->clients, rounds, false}, timing,
                    &own->get_lock_ns);
}

static hx_status mark(measurement *own)
{
    return hx_bench_stats_read(own->session.control, &own->mark);
}

/* Says which tiers served the gets since the mark. */
static hx_status attribute_gets(measurement *own)
{
    hx_bench_stats now;
    HX_TRY(hx_bench_stats_read(own->session.control, &now));
    if (!own->gets.bytes)
        return HX_FAIL(HX_NO_SPACE, "the server kept none of the blocks; lower --block-size or raise its budgets");
    double hits[HX_TIERS], all = 0, block_bytes = (double)own->job->block_bytes;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        all += hits[tier] = (double)(now.hit_blocks[tier] - own->mark.hit_blocks[tier]);
    /* A hit is the disk's only if the drive was read for it. */
    hits[HX_DISK] = HX_MIN(hits[HX_DISK], (double)(now.disk_read_bytes - own->mark.disk_read_bytes) / block_bytes);
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        own->job->result.served_by[tier] = hits[tier] / HX_MAX(all, (double)own->gets.bytes / block_bytes);
    return HX_OK;
}

/* Of the puts since the mark, counts only what reached the drive. */
static hx_status attribute_puts(measurement *own)
{
    hx_bench_stats now;
    HX_TRY(hx_bench_stats_read(own->session.control, &now));
    uint64_t written = now.disk_written_bytes - own->mark.disk_written_bytes;
    uint64_t admitted = now.disk_admitted_bytes - own->mark.disk_admitted_bytes;
    own->puts.bytes = HX_MIN(own->puts.bytes, admitted);
    if (admitted)
        own->job->result.write_amplification = (double)written / (double)admitted;
    own->job->result.tier_full = now.evicted_blocks[HX_DISK] > own->mark.evicted_blocks[HX_DISK];
    return HX_OK;
}

/* ---- Contexts in memory */

static hx_status memory_contexts(measurement *own)
{
    size_t rounds = hx_bench_rounds(own->job);
    HX_TRY(put_new_contexts(own, rounds, false, NULL)); /* the server's pages are touched for the first time */
    int64_t started_ns = hx_now_ns();
    do {
        HX_TRY(hx_bench_session_empty(&own->session));
        HX_TRY(put_new_contexts(own, rounds, false, &own->puts));
    } while (!hx_bench_enough(&own->puts, started_ns));
    HX_TRY(get_rounds(own, 1, NULL));
    HX_TRY(mark(own));
    started_ns = hx_now_ns();
    do
        HX_TRY(get_rounds(own, rounds, &own->gets));
    while (!hx_bench_enough(&own->gets, started_ns));
    return attribute_gets(own);
}

/* ---- Contexts on disk */

/* A durable put returns once all that came before it is on the drive too, so the last round is one. */
static hx_status write_through(measurement *own, size_t rounds, hx_bench_timing *timing)
{
    HX_TRY(put_new_contexts(own, rounds - 1, true, timing));
    own->durable = true;
    hx_status status = put_new_contexts(own, 1, true, timing);
    own->durable = false;
    return status;
}

/* Times only rounds that hit, as a full tier has evicted about half of what was put. */
static hx_status read_survivors(measurement *own)
{
    size_t rounds = own->next_context / own->job->clients;
    size_t warming = hx_bench_rounds(own->job) >= ROUNDS_WORTH_WARMING ? WARMING_ROUNDS : 0;
    HX_TRY(mark(own));
    for (size_t round = 0; round < rounds; round++) {
        uint64_t cached = 0;
        own->first_context = round * own->job->clients;
        for (uint32_t i = 0; i < own->job->clients && !cached; i++)
            HX_TRY(hx_bench_lookup(&own->session.clients[i], own->first_context + i, own->job->block_bytes, &cached));
        if (!cached)
            continue;
        HX_TRY(get_rounds(own, 1, warming ? NULL : &own->gets));
        if (warming && !--warming)
            HX_TRY(mark(own));
    }
    return attribute_gets(own);
}

static hx_status disk_contexts(measurement *own)
{
    const hx_bench_case *job = own->job;
    uint64_t budgets[HX_TIERS];
    hx_bench_budgets(job, budgets);
    bool own_server = own->session.target->own;
    if (own_server) /* filling the user's tier would evict all that it holds */
        HX_TRY(write_through(own, hx_div_up(budgets[HX_DISK], job->clients * job->context_bytes), NULL));
    HX_TRY(mark(own));
    HX_TRY(write_through(own, hx_bench_rounds(job), &own->puts));
    HX_TRY(attribute_puts(own));
    budgets[HX_DRAM] = 0;
    if (own_server)
        HX_TRY(hx_bench_session_restart(&own->session, budgets));
    return read_survivors(own);
}

/* ---- Conversations. In each turn every client adds some blocks to its conversation, and gets all of it. */

static hx_status run_turns(measurement *own)
{
    const hx_bench_case *job = own->job;
    uint64_t blocks = job->context_bytes / job->block_bytes, turns = HX_MIN(blocks, (uint64_t)TURNS);
    own->first_context = own->next_context;
    own->next_context += job->clients;
    for (uint64_t turn = 1; turn <= turns; turn++) {
        own->size = blocks * turn / turns * job->block_bytes;
        HX_TRY(put_rounds(own, 1, false, &own->puts));
        HX_TRY(get_rounds(own, 1, &own->gets));
        own->kept = own->size;
    }
    return HX_OK;
}

static hx_status conversations(measurement *own)
{
    bool disk = own->job->path == HX_BENCH_DISK;
    if (!disk) {
        HX_TRY(put_new_contexts(own, 1, false, NULL));
        HX_TRY(hx_bench_session_empty(&own->session));
    }
    own->durable = disk;
    HX_TRY(mark(own));
    HX_TRY(run_turns(own));
    if (disk)
        HX_TRY(attribute_puts(own));
    return attribute_gets(own);
}

/* ---- The serial cost */

static double for_each_block(const measurement *own, uint64_t lock_ns, uint64_t bytes)
{
    return bytes ? (double)lock_ns * (double)own->job->block_bytes / (double)bytes : 0;
}

/* The lookups are of the last context, which a full tier is the likeliest to have kept. */
static hx_status measure_serial_cost(measurement *own)
{
    hx_bench_stats after;
    uint64_t matched_bytes = 0;
    HX_TRY(mark(own));
    for (int i = 0; i < LOOKUPS; i++) {
        uint64_t bytes;
        HX_TRY(hx_bench_lookup(own->session.clients, own->next_context - 1, own->size, &bytes));
        matched_bytes += bytes;
    }
    HX_TRY(hx_bench_stats_read(own->session.control, &after));
    own->job->result.serial =
        (hx_bench_serial){for_each_block(own, own->put_lock_ns, own->puts.bytes),
                          for_each_block(own, after.lock_held_ns - own->mark.lock_held_ns, matched_bytes),
                          for_each_block(own, own->get_lock_ns, own->gets.bytes)};
    return HX_OK;
}

hx_status hx_bench_measure_store(hx_bench_target *target, hx_bench_case *job)
{
    measurement own = {.job = job, .size = job->context_bytes};
    uint64_t budgets[HX_TIERS];
    hx_bench_budgets(job, budgets);
    hx_status status = hx_bench_session_open(target, job, budgets, &own.session);
    if (status == HX_OK)
        status = job->workload == HX_BENCH_CONVERSATIONS ? conversations(&own)
                 : job->path == HX_BENCH_DISK            ? disk_contexts(&own)
                                                         : memory_contexts(&own);
    if (status == HX_OK)
        status = measure_serial_cost(&own);
    job->result.get = hx_bench_finish(&own.gets);
    job->result.put = hx_bench_finish(&own.puts);
    hx_error result;
    hx_error_save(&result, status);
    status = hx_bench_session_close(&own.session);
    if (status != HX_OK && result.status != HX_OK)
        hx_log(HX_LOG_WARNING, "%s", hx_last_error());
    return result.status != HX_OK ? hx_error_restore(&result) : status;
}
