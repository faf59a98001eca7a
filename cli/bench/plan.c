#include "cli/bench/plan.h"

#include "base/log.h"
#include "base/size.h"
#include "cli/common/remote.h"

#include <assert.h>

#define MIN_BLOCK_BYTES (4 * HX_KIB)
#define LARGE_TOTAL_BYTES (2 * HX_GIB) /* far above any CPU's cache */
#define SMALL_TOTAL_BYTES (8 * HX_MIB) /* within most */
#define CONTEXT_BYTES (64 * HX_MIB)
#define WRITE_BEHIND_BYTES (512 * HX_MIB)
#define SLACK_BYTES (4 * HX_MIB)
enum { LAYERS = 32, HEAD_DIM = 128, MAX_HEADS = 1024, MAX_HEAD_DIM = 65536, BLOCK_TOKENS = HX_DEFAULT_BLOCK_TOKENS };
enum { UNIT_BYTES = 2 * 2 * BLOCK_TOKENS }; /* K and V in fp16, for one layer, head and dimension */
enum { MAX_CONTEXT_BLOCKS = 1024, MAX_DEFAULT_BLOCKS = 32768, LEAST_ROUNDS = 4, SEVERAL_CLIENTS = 4, HOST_SHARES = 8 };

typedef struct planner {
    const hx_bench_target *target;
    const hx_options *options;
    hx_bench_stats server; /* the user's */
    hx_bench_plan *plan;
} planner;

static uint32_t largest_divisor(uint64_t value, uint64_t most)
{
    uint64_t divisor = HX_MAX(most, 1);
    while (value % divisor)
        divisor--;
    return (uint32_t)divisor;
}

/* The largest block of at most this size, shaped like a model's: 1 MiB is 32 layers of 4 heads of 128. */
static hx_client_namespace geometry_of(uint64_t block_bytes)
{
    hx_client_namespace shape = {.struct_size = sizeof shape, .block_tokens = BLOCK_TOKENS, .dtype = "fp16"};
    for (uint64_t units = block_bytes / UNIT_BYTES;; units--) {
        shape.layers = largest_divisor(units, HX_MIN(block_bytes / MIN_BLOCK_BYTES, (uint64_t)LAYERS));
        uint64_t row = units / shape.layers;
        shape.kv_heads = largest_divisor(row, HX_MIN(row / HEAD_DIM, (uint64_t)MAX_HEADS));
        shape.head_dim = (uint32_t)(row / shape.kv_heads);
        if (shape.head_dim <= MAX_HEAD_DIM)
            return shape;
    }
}

/* Rounds the case's sizes down to whole blocks and contexts. */
static void shape_case(hx_bench_case *job)
{
    job->geometry = geometry_of(job->block_bytes);
    job->block_bytes = (uint64_t)UNIT_BYTES * job->geometry.layers * job->geometry.kv_heads * job->geometry.head_dim;
    assert(job->block_bytes > 0);
    uint64_t each = HX_MAX(job->total_bytes / job->block_bytes / job->clients, 1);
    uint64_t blocks = HX_MIN(each, HX_MAX_CONTEXT_TOKENS / BLOCK_TOKENS);
    if (job->workload == HX_BENCH_CONTEXTS) {
        uint64_t most = HX_MIN(CONTEXT_BYTES / job->block_bytes, (uint64_t)MAX_CONTEXT_BLOCKS);
        blocks = HX_MAX(each / HX_MAX(hx_div_up(each, most), (uint64_t)LEAST_ROUNDS), 1);
    }
    job->context_bytes = blocks * job->block_bytes;
    job->total_bytes = (job->workload == HX_BENCH_CONTEXTS ? each / blocks : 1) * job->context_bytes * job->clients;
}

void hx_bench_budgets(const hx_bench_case *job, uint64_t bytes_out[HX_TIERS])
{
    uint64_t total = job->total_bytes, in_flight = job->clients * job->context_bytes;
    uint64_t roomy = total + total / 16 + 2 * job->block_bytes + SLACK_BYTES;
    bytes_out[HX_DEVICE] = job->path == HX_BENCH_DEVICE ? roomy : 0;
    bytes_out[HX_DRAM] = hx_bench_tier(job->path) == HX_DRAM ? roomy : 0;
    bytes_out[HX_DISK] = job->path == HX_BENCH_DISK ? roomy : 0;
    if (job->path == HX_BENCH_DISK && job->workload == HX_BENCH_CONTEXTS)
        bytes_out[HX_DRAM] = HX_MAX(HX_MIN(total / 2, WRITE_BEHIND_BYTES), 2 * in_flight);
    else if (job->path == HX_BENCH_DISK) /* each turn is a segment, with a header */
        bytes_out[HX_DISK] += total / 4 + job->clients * HX_MIB;
}

static uint64_t default_total(const planner *in, hx_bench_path path)
{
    uint64_t room = path == HX_BENCH_DISK ? in->target->free_bytes / 4 : hx_host_memory_bytes() / HOST_SHARES;
    if (!in->target->own) {
        uint64_t half = in->server.capacity_bytes[hx_bench_tier(path)] / 2;
        room = path == HX_BENCH_DISK ? half : HX_MIN(half, room);
    }
    return HX_MIN(room, LARGE_TOTAL_BYTES);
}

static hx_status check_room(const planner *in, const hx_bench_case *job)
{
    uint64_t budgets[HX_TIERS];
    hx_bench_budgets(job, budgets);
    /* The clients' buffers, and the server's DRAM or the limit's working set. */
    uint64_t memory = job->clients * job->context_bytes + (job->path == HX_BENCH_DEVICE ? 0 : budgets[HX_DRAM]);
    uint64_t host = hx_host_memory_bytes();
    if (memory > host / 4 * 3)
        return HX_FAIL(HX_NO_MEMORY,
                       "a working set of %s needs %s of memory, and this host has %s in all; lower --total",
                       hx_size_format(job->total_bytes).text, hx_size_format(memory).text, hx_size_format(host).text);
    if (in->target->own && budgets[HX_DISK] > in->target->free_bytes)
        return HX_FAIL(HX_NO_SPACE,
                       "a working set of %s needs %s of disk, and %s is free; lower --total or give another --data-dir",
                       hx_size_format(job->total_bytes).text, hx_size_format(budgets[HX_DISK]).text,
                       hx_size_format(in->target->free_bytes).text);
    return HX_OK;
}

/* `job` has 0 for each default. Only a path's first case must be possible. */
static hx_status add_case(const planner *in, hx_bench_case job, bool needed)
{
    const hx_options *options = in->options;
    if (hx_option_given(options, HX_OPT_WORKLOAD))
        job.workload = (hx_bench_workload)hx_option_number(options, HX_OPT_WORKLOAD);
    job.block_bytes = job.block_bytes ? job.block_bytes : hx_option_number(options, HX_OPT_BLOCK_SIZE);
    job.total_bytes = job.total_bytes ? job.total_bytes : hx_option_number(options, HX_OPT_TOTAL);
    job.clients = job.clients ? job.clients : (uint32_t)hx_option_number(options, HX_OPT_CLIENTS);
    bool talks = job.workload == HX_BENCH_CONVERSATIONS;
    if (!job.clients)
        job.clients = talks ? SEVERAL_CLIENTS : 1;
    if (!job.block_bytes)
        job.block_bytes = job.total_bytes ? HX_MIN(job.total_bytes / job.clients, HX_MIB) : HX_MIB;
    if (!job.total_bytes) /* less keeps a sweep short, and conversations read their bytes many times over */
        job.total_bytes =
            HX_MIN(default_total(in, job.path) / (talks || !needed ? 4 : 1), MAX_DEFAULT_BLOCKS * job.block_bytes);
    if (!needed && (job.block_bytes < MIN_BLOCK_BYTES || job.total_bytes < job.block_bytes * job.clients))
        return HX_OK;
    job.block_bytes = HX_MAX(job.block_bytes, MIN_BLOCK_BYTES);
    shape_case(&job);
    hx_status status = check_room(in, &job);
    if (status == HX_OK)
        in->plan->cases[in->plan->count++] = job;
    return needed ? status : HX_OK;
}

static hx_status add_path(const planner *in, hx_bench_path path)
{
    const hx_options *options = in->options;
    HX_TRY(add_case(in, (hx_bench_case){.path = path}, true));
    bool has_block = hx_option_given(options, HX_OPT_BLOCK_SIZE), has_total = hx_option_given(options, HX_OPT_TOTAL);
    if (has_block && has_total)
        return HX_OK;
    bool has_workload = hx_option_given(options, HX_OPT_WORKLOAD);
    const struct {
        bool wanted;
        hx_bench_case job;
    } variants[] = {
        {!has_block, {path, .block_bytes = 16 * HX_KIB}},
        {!has_block, {path, .block_bytes = 16 * HX_MIB}},
        {!has_total && path != HX_BENCH_DISK, {path, .total_bytes = SMALL_TOTAL_BYTES}},
        {!hx_option_given(options, HX_OPT_CLIENTS) && hx_option_number(options, HX_OPT_WORKLOAD) == HX_BENCH_CONTEXTS,
         {path, .clients = SEVERAL_CLIENTS}},
        {!has_workload, {path, .workload = HX_BENCH_CONVERSATIONS}},
    };
    for (size_t i = 0; i < HX_COUNT(variants); i++)
        if (variants[i].wanted)
            HX_TRY(add_case(in, variants[i].job, false));
    return HX_OK;
}

/* Whether the user's server can be measured on this path. */
static hx_status check_server(const planner *in, hx_bench_path path, bool asked)
{
    const uint64_t *capacity = in->server.capacity_bytes;
    if (in->target->own)
        return HX_OK;
    if (!capacity[hx_bench_tier(path)] && (hx_bench_tier(path) != HX_DRAM || !asked))
        return HX_FAIL(HX_UNSUPPORTED, "the server at %s has no %s tier; leave out --server to measure one",
                       in->target->address.text, hx_tier_name(hx_bench_tier(path)));
    if (!asked && path == HX_BENCH_DISK && default_total(in, path) < 2 * (capacity[HX_DEVICE] + capacity[HX_DRAM]))
        return HX_FAIL(HX_UNSUPPORTED,
                       "the server's memory would serve the reads; give --path disk and a larger --total");
    return HX_OK;
}

static void say_left_out(hx_bench_path path)
{
    hx_log(HX_LOG_INFO, "leaving out the %s path: %s", hx_bench_path_name(path), hx_last_error());
}

bool hx_bench_plan_drop_path(hx_bench_plan *plan, size_t index)
{
    size_t end = index;
    while (end < plan->count && plan->cases[end].path == plan->cases[index].path)
        end++;
    if (end - index == plan->count)
        return false;
    say_left_out(plan->cases[index].path);
    memmove(&plan->cases[index], &plan->cases[end], (plan->count - end) * sizeof *plan->cases);
    plan->count -= end - index;
    return true;
}

hx_status hx_bench_plan_make(const hx_bench_target *target, hx_bench_plan *plan)
{
    planner in = {.target = target, .options = target->options, .plan = plan};
    if (!target->own) {
        hx_client *client;
        HX_TRY(hx_bench_connect(target, true, &client));
        hx_status status = hx_bench_stats_read(client, &in.server);
        hx_client_close(client);
        HX_TRY(status);
    }
    if (hx_option_given(in.options, HX_OPT_PATH) || target->ucx) {
        hx_bench_path path = target->ucx ? HX_BENCH_UCX : (hx_bench_path)hx_option_number(in.options, HX_OPT_PATH);
        HX_TRY(check_server(&in, path, true));
        return add_path(&in, path);
    }
    for (hx_bench_path path = HX_BENCH_LOCAL; path <= HX_BENCH_DISK; path++) {
        if (check_server(&in, path, false) == HX_OK)
            HX_TRY(add_path(&in, path));
        else
            say_left_out(path);
    }
    return plan->count ? HX_OK : HX_FAIL(HX_UNSUPPORTED, "no path suits this server by default; give --path");
}

hx_status hx_bench_plan_check(const hx_options *options)
{
    bool has_block = hx_option_given(options, HX_OPT_BLOCK_SIZE);
    uint64_t block_bytes = has_block ? hx_option_number(options, HX_OPT_BLOCK_SIZE) : MIN_BLOCK_BYTES;
    if (block_bytes < MIN_BLOCK_BYTES || block_bytes > HX_MAX_BLOCK_BYTES)
        return HX_FAIL(HX_INVALID, "--block-size %s is not from 4 KiB to 64 MiB",
                       hx_option_text(options, HX_OPT_BLOCK_SIZE));
    uint64_t clients = hx_option_number(options, HX_OPT_CLIENTS);
    if (!clients)
        clients = hx_option_number(options, HX_OPT_WORKLOAD) == HX_BENCH_CONVERSATIONS ? SEVERAL_CLIENTS : 1;
    if (hx_option_given(options, HX_OPT_TOTAL) && hx_option_number(options, HX_OPT_TOTAL) < clients * block_bytes)
        return HX_FAIL(HX_INVALID, "--total %s is less than one block for each client; give at least %s",
                       hx_option_text(options, HX_OPT_TOTAL), hx_size_format(clients * block_bytes).text);
    bool wants_ucx = hx_option_number(options, HX_OPT_PATH) == HX_BENCH_UCX;
    if (hx_option_given(options, HX_OPT_PATH) && wants_ucx != hx_option_given(options, HX_OPT_UCX))
        return HX_FAIL(HX_INVALID, "--path ucx and --ucx go together; write --ucx auto, or without a NIC --ucx shm");
    return hx_remote_check(options);
}
