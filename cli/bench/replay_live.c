#include "cli/bench/replay_live.h"

#include "base/clock.h"
#include "base/log.h"
#include "cli/bench/pattern.h"
#include "cli/bench/workers.h"
#include "kvstore/events/trace_recorder.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PAGE = HX_BENCH_PAGE_BYTES };
_Static_assert(HX_LIVE_BLOCK_BYTES % PAGE == 0, "a block is whole pages of the pattern");

typedef struct live_replay {
    hx_client *client;
    uint64_t block_bytes;
    char name[HX_MAX_NAME_BYTES + 1];
    const uint32_t *path; /* the current request's blocks */
    uint32_t *tokens;
    hx_client_chain chain;
    char *block;           /* the bytes of */
    uint32_t block_number; /* this block of the trace */
    hx_bench_timing timings[HX_TIERS];
    hx_live_result result;
} live_replay;

/* What the request's bytes are from `offset` on, for at most `*size` bytes and as far as their block goes. */
static const char *bytes_at(live_replay *live, uint64_t offset, size_t *size)
{
    uint32_t number = live->path[offset / live->block_bytes];
    if (number != live->block_number)
        hx_bench_pattern_stamp(live->block, number, live->block_bytes);
    live->block_number = number;
    *size = HX_MIN(*size, live->block_bytes - offset % live->block_bytes);
    return live->block + offset % live->block_bytes;
}

static hx_status supply(void *user, uint64_t offset, void *bytes, size_t size)
{
    for (size_t done = 0, count; (count = size - done); done += count) {
        const char *from = bytes_at(user, offset + done, &count);
        memcpy((char *)bytes + done, from, count);
    }
    return HX_OK;
}

typedef struct checked_get {
    live_replay *live;
    uint64_t expected_bytes, bytes;
} checked_get;

static hx_status verify(void *user, uint64_t offset, const void *bytes, size_t size)
{
    checked_get *got = user;
    if (offset != got->bytes || size > got->expected_bytes - offset)
        return HX_FAIL(HX_CORRUPT, "the server returned bytes that were not asked for");
    for (size_t done = 0, count; (count = size - done); done += count) {
        const char *expected = bytes_at(got->live, offset + done, &count);
        if (memcmp((const char *)bytes + done, expected, count) != 0)
            return HX_FAIL(HX_CORRUPT, "the server returned wrong bytes for block %" PRIu64,
                           (offset + done) / got->live->block_bytes);
    }
    got->bytes += size;
    return HX_OK;
}

/* A get does not say where its blocks were, so they are shared out as the lookup just before it found them. */
static void count_hit(live_replay *live, const hx_client_match *found, uint64_t tokens, int64_t elapsed_ns)
{
    uint64_t found_at[HX_TIERS] = {found->device_tokens, found->dram_tokens, found->disk_tokens};
    hx_bench_timing *slowest = NULL;
    uint64_t bytes = tokens / HX_TRACE_BLOCK_TOKENS * live->block_bytes;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS && tokens; tier++) {
        uint64_t share = tier == HX_DISK ? tokens : HX_MIN(tokens, found_at[tier]);
        live->result.hit_tokens[tier] += share;
        tokens -= share;
        slowest = &live->timings[tier];
    }
    if (slowest) {
        slowest->bytes += bytes;
        slowest->elapsed_ns += elapsed_ns;
        slowest->latencies_ns[slowest->requests++] = elapsed_ns;
    }
}

static hx_status play_request(live_replay *live, const hx_trace_request *request)
{
    for (size_t depth = 0; depth < request->blocks; depth++)
        live->tokens[depth * HX_TRACE_BLOCK_TOKENS] = live->path[depth];
    live->chain.token_count = request->tokens;
    hx_client_match found = {.struct_size = sizeof found};
    HX_TRY(hx_client_lookup(live->client, &live->chain, &found));

    checked_get got = {live, request->blocks * live->block_bytes, 0};
    hx_client_sink sink = {.struct_size = sizeof sink, .write = verify, .user = &got};
    uint64_t tokens;
    int64_t start_ns = hx_now_ns();
    HX_TRY(hx_client_get(live->client, &live->chain, &sink, &tokens));
    count_hit(live, &found, tokens, hx_now_ns() - start_ns);
    if (got.bytes != tokens / HX_TRACE_BLOCK_TOKENS * live->block_bytes)
        return HX_FAIL(HX_CORRUPT, "the server matched %" PRIu64 " tokens but sent %" PRIu64 " bytes", tokens,
                       got.bytes);

    hx_client_source source = {
        .struct_size = sizeof source, .total_bytes = got.expected_bytes, .read = supply, .user = live};
    hx_client_stored stored = {.struct_size = sizeof stored};
    return request->blocks ? hx_client_put(live->client, &live->chain, &source, &stored) : HX_OK;
}

static hx_status play_all(live_replay *live, const hx_trace *trace)
{
    hx_progress progress = hx_progress_start("replaying", "requests");
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < trace->request_count; i++) {
        hx_progress_update(&progress, i, trace->request_count);
        live->path = trace->path + trace->requests[i].first;
        status = hx_bench_check_signals();
        if (status == HX_OK)
            status = play_request(live, &trace->requests[i]);
        if (status != HX_OK)
            hx_error_set("request %zu: %s", i + 1, hx_last_error());
    }
    hx_progress_end(&progress);
    return status;
}

static hx_status play_in_namespace(live_replay *live, const hx_trace *trace)
{
    /* With K and V in fp16, two values for each token make the smallest block. */
    hx_client_namespace spec = {.struct_size = sizeof spec,
                                .layers = 1,
                                .kv_heads = 1,
                                .head_dim = (uint32_t)(2 * live->block_bytes / HX_LIVE_BLOCK_BYTES),
                                .block_tokens = HX_TRACE_BLOCK_TOKENS,
                                .dtype = "fp16"};
    snprintf(live->name, sizeof live->name, "replay-%d-%" PRId64, getpid(), hx_now_ns());
    live->chain =
        (hx_client_chain){.struct_size = sizeof live->chain, .namespace_name = live->name, .tokens = live->tokens};
    hx_bench_pattern_fill(live->block, live->block_number, 0, live->block_bytes);
    hx_bench_catch_signals();
    HX_TRY(hx_client_create_namespace(live->client, live->name, &spec));
    hx_error played;
    hx_error_save(&played, play_all(live, trace));
    hx_status deleted = hx_client_delete_namespace(live->client, live->name);
    return played.status != HX_OK ? hx_error_restore(&played) : deleted;
}

hx_status hx_replay_live(hx_client *client, const hx_trace *trace, uint64_t block_bytes, hx_live_result *result_out)
{
    live_replay live = {.client = client,
                        .block_bytes = block_bytes,
                        .tokens =
                            calloc((size_t)trace->longest_blocks + 1, HX_TRACE_BLOCK_TOKENS * sizeof *live.tokens),
                        .block = malloc(block_bytes)};
    bool allocated = live.tokens && live.block;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        allocated = (live.timings[tier].latencies_ns = calloc(trace->request_count, sizeof(int64_t))) && allocated;
    hx_status status = allocated ? play_in_namespace(&live, trace) : HX_OUT_OF_MEMORY();
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        live.result.gets[tier] = hx_bench_finish(&live.timings[tier]);
    if (status == HX_OK)
        *result_out = live.result;
    free(live.tokens);
    free(live.block);
    return status;
}
