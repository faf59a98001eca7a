#include "cli/bench/replay_live.h"

#include "base/clock.h"
#include "base/log.h"
#include "cli/bench/pattern.h"
#include "cli/bench/workers.h"
#include "client/namespaces.h"
#include "kvstore/events/trace_recorder.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PAGE = HX_BENCH_PAGE_BYTES };
_Static_assert(HX_LIVE_BLOCK_BYTES % PAGE == 0, "a block is whole pages of the pattern");

typedef struct live_replay {
    hx_client *client;
    hx_client_namespace space;
    char name[HX_MAX_NAME_BYTES + 1];
    const uint32_t *path; /* the current request's blocks */
    uint32_t *tokens;
    hx_client_chain chain;
    hx_client_layout layout; /* of the current get or put */
    uint64_t got_bytes;
    char *block;       /* the bytes of */
    uint64_t block_id; /* this block */
    hx_bench_timing timings[HX_TIERS];
    hx_live_result result;
} live_replay;

/* What the transfer's bytes are from `offset` on, for at most `*size` bytes and as far as their block goes. */
static const char *bytes_at(live_replay *live, uint64_t offset, size_t *size)
{
    uint32_t number = 0;
    while (offset - live->layout.groups[number].offset >= live->layout.groups[number].bytes)
        number++;
    const hx_client_group_layout *group = &live->layout.groups[number];
    uint64_t block_bytes = group->row_bytes * group->layers, within = (offset - group->offset) % block_bytes;
    uint64_t block_tokens =
        live->space.group_count ? live->space.groups[number].block_tokens : live->space.block_tokens;
    uint64_t token = (group->first_block + (offset - group->offset) / block_bytes) * block_tokens;
    uint64_t id =
        ((uint64_t)live->path[token / HX_TRACE_BLOCK_TOKENS] * HX_TRACE_BLOCK_TOKENS + token % HX_TRACE_BLOCK_TOKENS) *
            HX_MAX_GROUPS +
        number;
    if (id != live->block_id || !within)
        hx_bench_pattern_stamp(live->block, hx_mix(id), block_bytes);
    live->block_id = id;
    *size = HX_MIN(*size, block_bytes - within);
    return live->block + within;
}

static hx_status supply(void *user, uint64_t offset, void *bytes, size_t size)
{
    for (size_t done = 0, count; (count = size - done); done += count) {
        const char *from = bytes_at(user, offset + done, &count);
        memcpy((char *)bytes + done, from, count);
    }
    return HX_OK;
}

static hx_status expect(void *user, const hx_client_layout *layout)
{
    live_replay *live = user;
    live->layout = *layout;
    live->got_bytes = 0;
    return HX_OK;
}

static hx_status verify(void *user, uint64_t offset, const void *bytes, size_t size)
{
    live_replay *live = user;
    if (offset != live->got_bytes || size > live->layout.bytes - offset)
        return HX_FAIL(HX_CORRUPT, "the server returned bytes that were not asked for");
    for (size_t done = 0, count; (count = size - done); done += count) {
        const char *expected = bytes_at(live, offset + done, &count);
        if (memcmp((const char *)bytes + done, expected, count) != 0)
            return HX_FAIL(HX_CORRUPT, "the server returned wrong bytes for the block at byte %" PRIu64, offset + done);
    }
    live->got_bytes += size;
    return HX_OK;
}

/* A get does not say where its blocks were, so they are shared out as the lookup just before it found them. */
static void count_hit(live_replay *live, const hx_client_match *found, uint64_t tokens, int64_t elapsed_ns)
{
    uint64_t found_at[HX_TIERS] = {found->device_tokens, found->dram_tokens, found->disk_tokens};
    hx_bench_timing *slowest = NULL;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS && tokens; tier++) {
        uint64_t share = tier == HX_DISK ? tokens : HX_MIN(tokens, found_at[tier]);
        live->result.hit_tokens[tier] += share;
        tokens -= share;
        slowest = &live->timings[tier];
    }
    if (slowest) {
        slowest->bytes += live->got_bytes;
        slowest->elapsed_ns += elapsed_ns;
        slowest->latencies_ns[slowest->requests++] = elapsed_ns;
    }
}

static hx_status get(live_replay *live, const hx_client_match *found, uint64_t *tokens_out)
{
    hx_client_sink sink = {.struct_size = sizeof sink, .write = verify, .user = live};
    hx_client_transfer transfer = {.struct_size = sizeof transfer, .sink = &sink, .on_match = expect, .user = live};
    hx_client_result result = {.struct_size = sizeof result};
    live->got_bytes = 0;
    HX_TRY(hx_client_layout_of(&live->space, live->chain.token_count, NULL, &live->layout));
    int64_t start_ns = hx_now_ns();
    HX_TRY(hx_client_get_into(live->client, &live->chain, &transfer, &result));
    count_hit(live, found, result.tokens, hx_now_ns() - start_ns);
    HX_TRY(hx_client_layout_of(&live->space, result.tokens, NULL, &live->layout));
    if (result.tokens && live->got_bytes != live->layout.bytes)
        return HX_FAIL(HX_CORRUPT, "the server matched %" PRIu64 " tokens but sent %" PRIu64 " bytes", result.tokens,
                       live->got_bytes);
    *tokens_out = result.tokens;
    return HX_OK;
}

/* With groups, it leaves out the full groups' first `cached_tokens`. */
static hx_status put(live_replay *live, uint64_t tokens, uint64_t cached_tokens)
{
    hx_client_group_part parts[HX_CLIENT_MAX_GROUPS];
    hx_client_source source = {.struct_size = sizeof source, .read = supply, .user = live};
    hx_client_transfer transfer = {
        .struct_size = sizeof transfer, .source = &source, .groups = parts, .group_count = live->space.group_count};
    for (uint32_t i = 0; i < transfer.group_count; i++)
        parts[i] =
            (hx_client_group_part){i, .first_token = strcmp(live->space.groups[i].kind, "full") ? 0 : cached_tokens};
    hx_client_chain chain = live->chain;
    chain.token_count = tokens;
    HX_TRY(hx_client_layout_of(&live->space, tokens, &transfer, &live->layout));
    source.total_bytes = live->layout.bytes;
    hx_client_result result = {.struct_size = sizeof result};
    return source.total_bytes ? hx_client_put_from(live->client, &chain, &transfer, &result) : HX_OK;
}

static hx_status play_request(live_replay *live, const hx_trace_request *request)
{
    uint64_t whole_tokens = (uint64_t)request->blocks * HX_TRACE_BLOCK_TOKENS, hit_tokens = 0;
    for (size_t depth = 0; depth < request->blocks; depth++)
        live->tokens[depth * HX_TRACE_BLOCK_TOKENS] = live->path[depth];
    live->chain.token_count = live->space.block_tokens == HX_TRACE_BLOCK_TOKENS ? request->tokens : whole_tokens;
    hx_client_match found = {.struct_size = sizeof found};
    HX_TRY(hx_client_lookup(live->client, &live->chain, &found));
    HX_TRY(get(live, &found, &hit_tokens));
    if (!live->space.group_count)
        return put(live, live->chain.token_count, 0);
    uint64_t cached_tokens = found.full_tokens;
    if (cached_tokens > hit_tokens && cached_tokens < whole_tokens)
        HX_TRY(put(live, cached_tokens, cached_tokens));
    return whole_tokens > hit_tokens ? put(live, whole_tokens, cached_tokens) : HX_OK;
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
    snprintf(live->name, sizeof live->name, "replay-%d-%" PRId64, getpid(), hx_now_ns());
    live->chain =
        (hx_client_chain){.struct_size = sizeof live->chain, .namespace_name = live->name, .tokens = live->tokens};
    hx_bench_catch_signals();
    HX_TRY(hx_client_create_namespace(live->client, live->name, &live->space));
    hx_error played;
    hx_status status = hx_client_get_namespace(live->client, live->name, &live->space);
    hx_error_save(&played, status == HX_OK ? play_all(live, trace) : status);
    hx_status deleted = hx_client_delete_namespace(live->client, live->name);
    return played.status != HX_OK ? hx_error_restore(&played) : deleted;
}

static hx_client_namespace namespace_of(const hx_group_list *groups, uint64_t block_bytes)
{
    hx_client_namespace space = {.struct_size = sizeof space};
    if (groups) {
        hx_namespace_from_spec(&(hx_namespace_spec){.groups = *groups}, &space);
        return space;
    }
    /* With K and V in fp16, two values for each token make the smallest block. */
    space.layers = space.kv_heads = 1;
    space.head_dim = (uint32_t)(2 * block_bytes / HX_LIVE_BLOCK_BYTES);
    space.block_tokens = HX_TRACE_BLOCK_TOKENS;
    space.dtype = "fp16";
    return space;
}

hx_status hx_replay_live(hx_client *client, const hx_trace *trace, const hx_group_list *groups, uint64_t block_bytes,
                         hx_live_result *result_out)
{
    for (uint32_t i = 0; groups && i < groups->count; i++)
        block_bytes = HX_MAX(block_bytes, hx_round_up(hx_group_block_bytes(&groups->items[i]), PAGE));
    live_replay live = {.client = client,
                        .space = namespace_of(groups, block_bytes),
                        .layout.struct_size = sizeof live.layout,
                        .tokens =
                            calloc((size_t)trace->longest_blocks + 1, HX_TRACE_BLOCK_TOKENS * sizeof *live.tokens),
                        .block = malloc(block_bytes)};
    bool allocated = live.tokens && live.block;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        allocated = (live.timings[tier].latencies_ns = calloc(trace->request_count, sizeof(int64_t))) && allocated;
    if (allocated)
        hx_bench_pattern_fill(live.block, hx_mix(live.block_id), 0, block_bytes);
    hx_status status = allocated ? play_in_namespace(&live, trace) : HX_OUT_OF_MEMORY();
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++)
        live.result.gets[tier] = hx_bench_finish(&live.timings[tier]);
    if (status == HX_OK)
        *result_out = live.result;
    free(live.tokens);
    free(live.block);
    return status;
}
