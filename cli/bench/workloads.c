#include "cli/bench/workloads.h"

#include "base/clock.h"
#include "base/log.h"
#include "cli/bench/pattern.h"
#include "cli/bench/plan.h"
#include "cli/bench/session.h"
#include "cli/bench/workers.h"

#include <inttypes.h>

enum { TURNS = 16, ROUNDS_WORTH_WARMING = 16, WARMING_ROUNDS = 2 };

typedef struct trial {
    hx_bench_session session;
    hx_bench_case *job;
    hx_bench_timing gets, puts;
    uint64_t first_context; /* of the running step, which takes one for each client and round */
    uint64_t next_context;  /* never used yet */
    uint64_t size;          /* of the running step's contexts, in bytes */
    uint64_t kept;          /* how many of those an earlier step has put */
    bool durable;
    hx_bench_stats mark; /* the server's, when the timing began */
} trial;

/* ---- What one client does in one round */

static uint64_t context_of(const hx_bench_turn *turn)
{
    const trial *run = turn->user;
    return run->first_context + turn->round * run->job->clients + turn->worker;
}

static hx_bench_client *client_of(const hx_bench_turn *turn)
{
    return &((trial *)turn->user)->session.clients[turn->worker];
}

static hx_status prepare_put(hx_bench_turn *turn)
{
    const trial *run = turn->user;
    hx_bench_client *client = client_of(turn);
    hx_bench_pattern_stamp(client->bytes, context_of(turn), HX_MIN(client->filled_bytes, run->size));
    if (client->filled_bytes < run->size)
        hx_bench_pattern_fill(client->bytes, context_of(turn), client->filled_bytes, run->size);
    client->filled_bytes = run->size;
    return HX_OK;
}

static hx_status put(hx_bench_turn *turn)
{
    const trial *run = turn->user;
    return hx_bench_put(client_of(turn), context_of(turn), run->kept, run->size, run->durable, &turn->moved_bytes);
}

/* Or what an earlier request left there could pass for bytes that this one did not bring. */
static hx_status wipe(hx_bench_turn *turn)
{
    memset(client_of(turn)->bytes, 0, ((const trial *)turn->user)->size);
    return HX_OK;
}

static hx_status get(hx_bench_turn *turn)
{
    return hx_bench_get(client_of(turn), context_of(turn), ((const trial *)turn->user)->size, &turn->moved_bytes);
}

static hx_status verify(hx_bench_turn *turn)
{
    const trial *run = turn->user;
    hx_bench_client *client = client_of(turn);
    uint64_t right = hx_bench_pattern_check(client->bytes, context_of(turn), turn->moved_bytes);
    client->filled_bytes = right;
    if (right == turn->moved_bytes)
        return HX_OK;
    return HX_FAIL(HX_CORRUPT,
                   "a get returned a wrong byte, at offset %" PRIu64 " of block %" PRIu64
                   "; do not trust this server or its hardware",
                   right % run->job->block_bytes, right / run->job->block_bytes);
}

/* ---- Steps */

static hx_status put_rounds(trial *run, size_t rounds, bool continuous, hx_bench_timing *timing)
{
    return hx_bench_run(&(hx_bench_step){prepare_put, put, NULL, run, run->job->clients, rounds, continuous}, timing);
}

static hx_status put_new_contexts(trial *run, size_t rounds, bool continuous, hx_bench_timing *timing)
{
    run->first_context = run->next_context;
    run->next_context += rounds * run->job->clients;
    return put_rounds(run, rounds, continuous, timing);
}

static hx_status get_rounds(trial *run, size_t rounds, hx_bench_timing *timing)
{
    return hx_bench_run(&(hx_bench_step){wipe, get, verify, run, run->job->clients, rounds, false}, timing);
}

static hx_status mark(trial *run)
{
    return hx_bench_stats_read(run->session.control, &run->mark);
}

/* Says which tiers served the gets since the mark. */
static hx_status attribute_gets(trial *run)
{
    hx_bench_stats now;
    HX_TRY(hx_bench_stats_read(run->session.control, &now));
    if (!run->gets.bytes)
        return HX_FAIL(HX_NO_SPACE, "the server kept none of the blocks; lower --block-size or raise its budgets");
    double hits[HX_TIERS], all = 0, block_bytes = (double)run->job->block_bytes;
    for (hx_tier level = HX_DEVICE; level < HX_TIERS; level++)
        all += hits[level] = (double)(now.hit_blocks[level] - run->mark.hit_blocks[level]);
    /* A hit is the disk's only if the drive was read for it. */
    hits[HX_DISK] = HX_MIN(hits[HX_DISK], (double)(now.disk_read_bytes - run->mark.disk_read_bytes) / block_bytes);
    for (hx_tier level = HX_DEVICE; level < HX_TIERS; level++)
        run->job->result.served_by[level] = hits[level] / HX_MAX(all, (double)run->gets.bytes / block_bytes);
    return HX_OK;
}

/* Of the puts since the mark, counts only what reached the drive. */
static hx_status attribute_puts(trial *run)
{
    hx_bench_stats now;
    HX_TRY(hx_bench_stats_read(run->session.control, &now));
    uint64_t written = now.disk_written_bytes - run->mark.disk_written_bytes;
    uint64_t admitted = now.disk_admitted_bytes - run->mark.disk_admitted_bytes;
    run->puts.bytes = HX_MIN(run->puts.bytes, admitted);
    if (admitted)
        run->job->result.write_amplification = (double)written / (double)admitted;
    run->job->result.tier_full = now.evicted_blocks[HX_DISK] > run->mark.evicted_blocks[HX_DISK];
    return HX_OK;
}

/* ---- Contexts in memory */

static hx_status memory_contexts(trial *run)
{
    size_t rounds = hx_bench_rounds(run->job);
    HX_TRY(put_new_contexts(run, rounds, false, NULL)); /* the server's pages are touched for the first time */
    int64_t started_ns = hx_now_ns();
    do {
        HX_TRY(hx_bench_session_empty(&run->session));
        HX_TRY(put_new_contexts(run, rounds, false, &run->puts));
    } while (!hx_bench_enough(&run->puts, started_ns));
    HX_TRY(get_rounds(run, 1, NULL));
    HX_TRY(mark(run));
    started_ns = hx_now_ns();
    do
        HX_TRY(get_rounds(run, rounds, &run->gets));
    while (!hx_bench_enough(&run->gets, started_ns));
    return attribute_gets(run);
}

/* ---- Contexts on disk */

/* A durable put returns once all that came before it is on the drive too, so the last round is one. */
static hx_status write_through(trial *run, size_t rounds, hx_bench_timing *timing)
{
    HX_TRY(put_new_contexts(run, rounds - 1, true, timing));
    run->durable = true;
    hx_status status = put_new_contexts(run, 1, true, timing);
    run->durable = false;
    return status;
}

/* Times only rounds that hit, as a full tier has evicted about half of what was put. */
static hx_status read_survivors(trial *run)
{
    size_t rounds = run->next_context / run->job->clients;
    size_t warming = hx_bench_rounds(run->job) >= ROUNDS_WORTH_WARMING ? WARMING_ROUNDS : 0;
    HX_TRY(mark(run));
    for (size_t round = 0; round < rounds; round++) {
        bool cached = false;
        run->first_context = round * run->job->clients;
        for (uint32_t i = 0; i < run->job->clients && !cached; i++)
            HX_TRY(hx_bench_is_cached(&run->session.clients[i], run->first_context + i, &cached));
        if (!cached)
            continue;
        HX_TRY(get_rounds(run, 1, warming ? NULL : &run->gets));
        if (warming && !--warming)
            HX_TRY(mark(run));
    }
    return attribute_gets(run);
}

static hx_status disk_contexts(trial *run)
{
    const hx_bench_case *job = run->job;
    uint64_t budgets[HX_TIERS];
    hx_bench_budgets(job, budgets);
    bool own = run->session.target->own;
    if (own) /* filling the user's tier would evict all that it holds */
        HX_TRY(write_through(run, hx_div_up(budgets[HX_DISK], job->clients * job->context_bytes), NULL));
    HX_TRY(mark(run));
    HX_TRY(write_through(run, hx_bench_rounds(job), &run->puts));
    HX_TRY(attribute_puts(run));
    budgets[HX_DRAM] = 0;
    if (own)
        HX_TRY(hx_bench_session_restart(&run->session, budgets));
    return read_survivors(run);
}

/* ---- Conversations. In each turn every client adds some blocks to its conversation, and gets all of it. */

static hx_status converse(trial *run)
{
    const hx_bench_case *job = run->job;
    uint64_t blocks = job->context_bytes / job->block_bytes, turns = HX_MIN(blocks, (uint64_t)TURNS);
    run->first_context = run->next_context;
    run->next_context += job->clients;
    for (uint64_t turn = 1; turn <= turns; turn++) {
        run->size = blocks * turn / turns * job->block_bytes;
        HX_TRY(put_rounds(run, 1, false, &run->puts));
        HX_TRY(get_rounds(run, 1, &run->gets));
        run->kept = run->size;
    }
    return HX_OK;
}

static hx_status conversations(trial *run)
{
    bool disk = run->job->path == HX_BENCH_DISK;
    if (!disk) {
        HX_TRY(put_new_contexts(run, 1, false, NULL));
        HX_TRY(hx_bench_session_empty(&run->session));
    }
    run->durable = disk;
    HX_TRY(mark(run));
    HX_TRY(converse(run));
    if (disk)
        HX_TRY(attribute_puts(run));
    return attribute_gets(run);
}

hx_status hx_bench_measure_store(hx_bench_target *target, hx_bench_case *job)
{
    trial run = {.job = job, .size = job->context_bytes};
    uint64_t budgets[HX_TIERS];
    hx_bench_budgets(job, budgets);
    hx_status status = hx_bench_session_open(target, job, budgets, &run.session);
    if (status == HX_OK)
        status = job->workload == HX_BENCH_CONVERSATIONS ? conversations(&run)
                 : job->path == HX_BENCH_DISK            ? disk_contexts(&run)
                                                         : memory_contexts(&run);
    job->result.get = hx_bench_finish(&run.gets);
    job->result.put = hx_bench_finish(&run.puts);
    hx_error result;
    hx_error_save(&result, status);
    status = hx_bench_session_close(&run.session);
    if (status != HX_OK && result.status != HX_OK)
        hx_log(HX_LOG_WARNING, "%s", hx_last_error());
    return result.status != HX_OK ? hx_error_restore(&result) : status;
}
