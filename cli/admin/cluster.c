/* helixkv cluster: shows a pool's members, takes one out of service, and retires a dead one. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"
#include "client/connection.h"
#include "helixkv/v1/pool.pb-c.h"
#include "plan/report/table.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum { POLL_US = 200 * 1000, SHOWN_CONTEXTS = 50 };

typedef Helixkv__V1__GetStatusResponse pool_status;
typedef Helixkv__V1__Member member;
typedef Helixkv__V1__ContextCopies context_copies;

/* Sums over the members. Those that drain add no capacity. */
typedef struct pool_totals {
    uint64_t capacity_bytes, used_bytes, unsettled_contexts, unmoved_shards, copied_bytes;
    size_t serving, unreachable, moving;
} pool_totals;

static hx_status ask(const hx_remote *remote, const char *method, const ProtobufCMessage *request,
                     const ProtobufCMessageDescriptor *type, ProtobufCMessage **response_out)
{
    hx_status status = hx_client_call(remote->client, method, request, type, response_out);
    if (status == HX_UNSUPPORTED)
        return HX_FAIL(status, "the server at %s is in no pool; it joins one when it is started with --etcd",
                       hx_option_text(remote->options, HX_OPT_SERVER));
    return status;
}

static hx_status ask_status(const hx_remote *remote, pool_status **pool_out)
{
    Helixkv__V1__GetStatusRequest request = HELIXKV__V1__GET_STATUS_REQUEST__INIT;
    ProtobufCMessage *message;
    HX_TRY(ask(remote, HX_POOL_METHOD("GetStatus"), &request.base, &helixkv__v1__get_status_response__descriptor,
               &message));
    *pool_out = (pool_status *)message;
    return HX_OK;
}

static pool_totals add_up(const pool_status *pool)
{
    pool_totals sum = {0};
    for (size_t i = 0; i < pool->n_members; i++) {
        const member *one = pool->members[i];
        sum.capacity_bytes += one->draining ? 0 : one->capacity_bytes;
        sum.serving += !one->draining && one->capacity_bytes;
        sum.used_bytes += one->used_bytes;
        sum.unsettled_contexts += one->unsettled_contexts;
        sum.unmoved_shards += one->unmoved_shards;
        sum.copied_bytes += one->restored_bytes + one->moved_bytes;
        sum.moving += one->moving_cache;
        sum.unreachable += !one->reachable;
    }
    return sum;
}

static uint64_t usable_bytes(const pool_status *pool)
{
    return add_up(pool).capacity_bytes / (pool->replicas ? pool->replicas : 1);
}

static const char *state_of(const member *one)
{
    if (!one->reachable)
        return "unreachable";
    if (one->draining)
        return one->contexts || one->moving_cache ? "draining" : "drained";
    return "up";
}

/* What keeps the pool from being replicated. */
static const char *obstacle(const pool_status *pool)
{
    pool_totals sum = add_up(pool);
    if (sum.unreachable)
        return "a member does not answer";
    if (pool->lost_context_count)
        return "some are lost, unless a dead member returns";
    if (sum.serving < pool->replicas)
        return "fewer members have a share than there are replicas";
    if (!pool->etcd_reachable)
        return "etcd does not answer";
    return sum.moving && !sum.unsettled_contexts ? "the cache is being moved" : "replicas are being moved or restored";
}

/* ---- cluster status */

static json_t *member_json(const member *one, const char *state)
{
    return json_pack("{ss ss ss sb sI sI sI sI sI sI sb sI sI}", "id", one->id, "address", one->address, "state", state,
                     "draining", one->draining, "capacity_bytes", (json_int_t)one->capacity_bytes, "used_bytes",
                     (json_int_t)one->used_bytes, "named_bytes", (json_int_t)one->named_bytes, "contexts",
                     (json_int_t)one->contexts, "unsettled_contexts", (json_int_t)one->unsettled_contexts,
                     "restored_bytes", (json_int_t)one->restored_bytes, "moving_cache", one->moving_cache,
                     "unmoved_shards", (json_int_t)one->unmoved_shards, "moved_bytes", (json_int_t)one->moved_bytes);
}

/* Both give NULL after a failure, which json_pack passes on. */
static json_t *members_json(member *const *members, size_t count, bool are_dead)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(list, member_json(members[i], are_dead ? "dead" : state_of(members[i]))) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *contexts_json(context_copies *const *contexts, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        const context_copies *one = contexts[i];
        json_t *entry =
            json_pack("{ss ss sI}", "tenant", one->tenant, "name", one->name, "copies", (json_int_t)one->copies);
        if (json_array_append_new(list, entry) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static hx_status print_json(const pool_status *pool)
{
    pool_totals sum = add_up(pool);
    return hx_output_json(json_pack(
        "{ss sI sb sb sI sI sI sI so so sI so sI so}", "self", pool->self, "replicas", (json_int_t)pool->replicas,
        "replicated", pool->replicated, "etcd_reachable", pool->etcd_reachable, "contexts", (json_int_t)pool->contexts,
        "capacity_bytes", (json_int_t)sum.capacity_bytes, "usable_bytes", (json_int_t)usable_bytes(pool), "used_bytes",
        (json_int_t)sum.used_bytes, "members", members_json(pool->members, pool->n_members, false), "dead_members",
        members_json(pool->dead_members, pool->n_dead_members, true), "lost_context_count",
        (json_int_t)pool->lost_context_count, "lost_contexts",
        contexts_json(pool->lost_contexts, pool->n_lost_contexts), "short_context_count",
        (json_int_t)pool->short_context_count, "short_contexts",
        contexts_json(pool->short_contexts, pool->n_short_contexts)));
}

static void print_contexts(const char *title, context_copies *const *contexts, size_t listed, uint64_t count)
{
    size_t shown = HX_MIN(listed, SHOWN_CONTEXTS);
    if (count)
        printf("%s: %" PRIu64 "\n", title, count);
    for (size_t i = 0; i < shown; i++)
        printf("  %s%s%s\n", contexts[i]->name, *contexts[i]->tenant ? " of the tenant " : "", contexts[i]->tenant);
    if (count > shown)
        printf("  and %" PRIu64 " more; --json lists up to 1,000\n", count - shown);
}

static bool add_row(hx_table *table, const pool_status *pool, const member *one, const char *state)
{
    hx_size_text sizes[] = {hx_size_format(one->capacity_bytes), hx_size_format(one->used_bytes),
                            hx_size_format(one->named_bytes)};
    char contexts[24], unsettled[24];
    snprintf(contexts, sizeof contexts, "%" PRIu64, one->contexts);
    snprintf(unsettled, sizeof unsettled, "%" PRIu64, one->unsettled_contexts);
    const char *cells[] = {one->id,       one->address,  state,    sizes[0].text,
                           sizes[1].text, sizes[2].text, contexts, unsettled};
    size_t first = table->cell_count, known = one->reachable ? HX_COUNT(cells) : 4;
    for (size_t i = 0; i < HX_COUNT(cells); i++)
        if (!hx_table_add(table, strdup(i < known ? cells[i] : "-")))
            return false;
    table->cells[first].marked = !strcmp(one->id, pool->self);
    return true;
}

static hx_status print_text(const pool_status *pool)
{
    hx_table table = {0};
    bool whole = hx_table_start(&table, "<member|<address|<state|capacity|used|named|contexts|unsettled");
    for (size_t i = 0; whole && i < pool->n_members; i++)
        whole = add_row(&table, pool, pool->members[i], state_of(pool->members[i]));
    for (size_t i = 0; whole && i < pool->n_dead_members; i++)
        whole = add_row(&table, pool, pool->dead_members[i], "dead");
    if (whole)
        hx_table_write_text(&table, stdout);
    hx_table_clear(&table);
    if (!whole)
        return HX_OUT_OF_MEMORY();
    pool_totals sum = add_up(pool);
    printf("\ncapacity: %s of %s used; with %u replica%s it holds %s\n", hx_size_format(sum.used_bytes).text,
           hx_size_format(sum.capacity_bytes).text, pool->replicas, pool->replicas == 1 ? "" : "s",
           hx_size_format(usable_bytes(pool)).text);
    printf(
        "named contexts: %" PRIu64 ", %s%s\n", pool->contexts,
        pool->replicated ? "all replicated" : "not known to be replicated: ", pool->replicated ? "" : obstacle(pool));
    print_contexts("lost contexts", pool->lost_contexts, pool->n_lost_contexts, pool->lost_context_count);
    print_contexts("contexts short of replicas", pool->short_contexts, pool->n_short_contexts,
                   pool->short_context_count);
    if (sum.moving)
        printf("cache: being moved by %zu member%s, with %" PRIu64 " shards found that are still to go\n", sum.moving,
               sum.moving == 1 ? "" : "s", sum.unmoved_shards);
    if (pool->n_dead_members)
        printf("dead members: %zu; start them again, or give one up with `helixkv cluster retire MEMBER`\n",
               pool->n_dead_members);
    printf("etcd: %s\n", pool->etcd_reachable ? "reachable" : "unreachable, so these are the last known members");
    return HX_OK;
}

static hx_status show_status(const hx_remote *remote)
{
    pool_status *pool;
    HX_TRY(ask_status(remote, &pool));
    hx_status status = hx_option_number(remote->options, HX_OPT_JSON) ? print_json(pool) : print_text(pool);
    hx_message_free(&pool->base);
    return status;
}

/* ---- cluster drain */

typedef struct drain_state {
    uint64_t left, handed_over; /* of the member's named contexts and unnamed shards */
    uint64_t used_bytes;        /* which fall while it drops what it has handed over */
    pool_totals totals;
    int64_t moved_ns; /* when one of those last changed */
    bool done;
    hx_progress progress;
} drain_state;

static const member *find_self(const pool_status *pool)
{
    for (size_t i = 0; i < pool->n_members; i++)
        if (!strcmp(pool->members[i]->id, pool->self))
            return pool->members[i];
    return NULL;
}

static hx_status note_status(const hx_remote *remote, const pool_status *pool, drain_state *state)
{
    const member *self = find_self(pool);
    pool_totals sum = add_up(pool);
    uint64_t left = self ? self->contexts + self->unmoved_shards : state->left;
    uint64_t used_bytes = self ? self->used_bytes : 0;
    if (left != state->left || used_bytes < state->used_bytes ||
        sum.unsettled_contexts != state->totals.unsettled_contexts ||
        sum.unmoved_shards != state->totals.unmoved_shards || sum.copied_bytes != state->totals.copied_bytes)
        state->moved_ns = hx_now_ns();
    state->handed_over += state->left - HX_MIN(left, state->left);
    state->left = left;
    state->used_bytes = used_bytes;
    state->totals = sum;
    state->done = self && self->draining && !left && pool->replicated;
    hx_progress_update(&state->progress, state->handed_over, state->handed_over + left);
    uint64_t timeout_s = hx_option_number(remote->options, HX_OPT_TIMEOUT);
    if (state->done || hx_ms_since(state->moved_ns) < 1000.0 * (double)timeout_s)
        return HX_OK;
    return HX_FAIL(
        HX_TIMEOUT,
        "the drain has made no progress for %" PRIu64 " s (--timeout), with %" PRIu64
        " contexts and shards left: %s. It goes on, so do not stop the server yet; see helixkv cluster status",
        timeout_s, left, obstacle(pool));
}

static hx_status await_drain(const hx_remote *remote, drain_state *state)
{
    for (;; usleep(POLL_US)) {
        pool_status *pool;
        HX_TRY(ask_status(remote, &pool));
        hx_status status = note_status(remote, pool, state);
        hx_message_free(&pool->base);
        if (status != HX_OK || state->done)
            return status;
    }
}

static hx_status drain_member(const hx_remote *remote)
{
    Helixkv__V1__DrainRequest request = HELIXKV__V1__DRAIN_REQUEST__INIT;
    HX_TRY(ask(remote, HX_POOL_METHOD("Drain"), &request.base, &helixkv__v1__drain_response__descriptor, NULL));
    drain_state state = {.moved_ns = hx_now_ns(), .progress = hx_progress_start("handing over", "contexts and shards")};
    hx_status status = await_drain(remote, &state);
    hx_progress_end(&state.progress);
    HX_TRY(status);
    const char *server = hx_option_text(remote->options, HX_OPT_SERVER);
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss}", "drained", server));
    printf("drained %s: it has handed over its named contexts and its cache, so it can be stopped\n", server);
    return HX_OK;
}

/* ---- cluster retire */

static hx_status retire_member(const hx_remote *remote)
{
    Helixkv__V1__RetireRequest request = HELIXKV__V1__RETIRE_REQUEST__INIT;
    request.id = (char *)remote->options->operand;
    HX_TRY(ask(remote, HX_POOL_METHOD("Retire"), &request.base, &helixkv__v1__retire_response__descriptor, NULL));
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss}", "retired", request.id));
    printf("retired the member %s\n", request.id);
    return HX_OK;
}

static hx_status run_retire(const hx_options *options)
{
    return hx_remote_run(options, retire_member);
}

static hx_status run_status(const hx_options *options)
{
    return hx_remote_run(options, show_status);
}

static hx_status run_drain(const hx_options *options)
{
    return hx_remote_run(options, drain_member);
}

const hx_command hx_cluster_status_command = {
    .name = "cluster status",
    .summary = "Show a pool's members, capacity and replication",
    .example = "cluster status --server 127.0.0.1:7470",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_status,
};

const hx_command hx_cluster_drain_command = {
    .name = "cluster drain",
    .summary = "Move a member's share to the rest of its pool, and wait until it can be stopped",
    .example = "cluster drain --server 127.0.0.1:7470",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_SERVER),
    .check = hx_remote_check,
    .run = run_drain,
};

const hx_command hx_cluster_retire_command = {
    .name = "cluster retire",
    .operand = "MEMBER",
    .summary = "Take a dead member off a pool's status, and stop keeping deletes for it",
    .example = "cluster retire 3f9c0a5e7d214b68 --server 127.0.0.1:7470",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_retire,
};
