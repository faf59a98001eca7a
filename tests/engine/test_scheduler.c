/* Requests that share the engine get the answers that they would get alone. */
#include "tests/engine/rig.h"

#include <stdio.h>
#include <unistd.h>

typedef struct ticket {
    answer result; /* first, since it is the callbacks' context */
    uint64_t id;
    hx_error error;
    atomic_int place; /* in the order of ending; 0 until then */
} ticket;

static atomic_int endings;
static atomic_bool gate_is_open, gate_is_reached;

static void note_end(void *user, hx_status status, const hx_outcome *outcome)
{
    ticket *own = user;
    own->result.outcome = *outcome;
    hx_error_save(&own->error, status);
    own->place = ++endings;
}

static hx_status try_submit(size_t prompt_tokens, size_t max_tokens, const char *salt, ticket *own)
{
    own->place = 0;
    hx_request request = request_for(prompt_tokens, max_tokens, salt, &own->result);
    request.on_end = note_end;
    return hx_scheduler_submit(scheduler, &request, &own->id);
}

#define AWAIT(condition)                                                                                               \
    for (int64_t deadline_ns = SOON; !(condition); usleep(200))                                                        \
    require(hx_now_ns() < deadline_ns, "still waiting for " #condition)

static hx_status await_end(ticket *own)
{
    AWAIT(own->place);
    return hx_error_restore(&own->error);
}

static void expect_answer(ticket *own, const answer *alone)
{
    assert_ok(await_end(own));
    assert_int_equal(own->result.count, alone->count);
    assert_same_logits(own->result.logits, alone->logits, alone->count);
    free(own->result.logits);
}

static void wait_at_gate(void *user, hx_status status, const hx_outcome *outcome)
{
    (void)status, (void)outcome;
    free(((answer *)user)->logits);
    gate_is_reached = true;
    while (!gate_is_open)
        usleep(200);
}

/* Holds the scheduler's thread, so that what is submitted until the gate opens arrives at once. */
static void close_gate(void)
{
    static answer unused;
    gate_is_open = gate_is_reached = false;
    hx_request request = request_for(1, 0, "", &unused);
    request.on_end = wait_at_gate;
    assert_ok(hx_scheduler_submit(scheduler, &request, NULL));
    AWAIT(gate_is_reached);
}

static uint64_t engine_metric(const char *name)
{
    char full[64];
    snprintf(full, sizeof full, "engine_%s", name);
    return hx_metrics_get(hx_scheduler_metrics(scheduler), full);
}

static void expect_nothing_held(void)
{
    assert_ok(hx_store_flush(store, SOON));
    AWAIT(metric("pinned_blocks") == 0);
    assert_int_equal(engine_metric("running_requests") + engine_metric("waiting_requests"), 0);
}

TEST(requests_join_and_leave_at_every_step)
{
    static const size_t lengths[] = {300, 1, 17, 64, 33, 150, 16}, outputs[] = {5, 40, 1, 9, 22, 3, 14};
    answer alone[HX_COUNT(lengths)];
    ticket tickets[HX_COUNT(lengths)];
    open_engine((hx_layout){2, 1}, 24, 0, (hx_store_options){0});
    for (size_t i = 0; i < HX_COUNT(lengths); i++)
        alone[i] = ask(lengths[i], outputs[i], (char[]){(char)('a' + i), '\0'});
    uint64_t serial_steps = engine_metric("steps");
    close_gate();
    for (size_t i = 0; i < HX_COUNT(lengths); i++)
        assert_ok(try_submit(lengths[i], outputs[i], (char[]){(char)('A' + i), '\0'}, &tickets[i]));
    gate_is_open = true;
    for (size_t i = 0; i < HX_COUNT(lengths); i++) {
        expect_answer(&tickets[i], &alone[i]);
        free(alone[i].logits);
    }
    assert_in_range(engine_metric("steps") - serial_steps, 40, serial_steps / 2);
    expect_nothing_held();
}

TEST(a_long_prefill_does_not_stop_decoding)
{
    ticket decoding, prefilling;
    open_engine((hx_layout){1, 1}, 16, 0, (hx_store_options){0});
    close_gate();
    assert_ok(try_submit(5, 20, "", &decoding));
    assert_ok(try_submit(600, 1, "", &prefilling));
    gate_is_open = true;
    assert_ok(await_end(&decoding));
    assert_ok(await_end(&prefilling));
    assert_true(decoding.place < prefilling.place);
    assert_int_equal(engine_metric("steps"), 1 + hx_div_up(5 + 600, 16)); /* the gate's, and the chunks alone */
    free(decoding.result.logits);
    free(prefilling.result.logits);
}

TEST(a_common_prefix_is_computed_once)
{
    ticket tickets[BATCH];
    open_engine((hx_layout){2, 1}, 48, 0, (hx_store_options){0});
    answer alone = ask(200, 4, "alone");
    close_gate();
    uint64_t before = engine_metric("computed_tokens");
    for (size_t i = 0; i < BATCH; i++)
        assert_ok(try_submit(200, 4, "shared", &tickets[i]));
    gate_is_open = true;
    for (size_t i = 0; i < BATCH; i++) {
        expect_answer(&tickets[i], &alone);
        assert_int_equal(tickets[i].result.outcome.cached_tokens, i ? 192 : 0);
    }
    assert_int_equal(engine_metric("computed_tokens") - before, 192 + BATCH * (8 + 3));
    free(alone.logits);
}

TEST(the_followers_of_a_cancelled_request_go_on)
{
    ticket leader, follower;
    open_engine((hx_layout){1, 1}, 1, 0, (hx_store_options){0});
    answer alone = ask(400, 2, "alone");
    close_gate();
    uint64_t before = engine_metric("steps");
    assert_ok(try_submit(400, MAX_GENERATED, "", &leader));
    assert_ok(try_submit(400, 2, "", &follower));
    gate_is_open = true;
    AWAIT(engine_metric("steps") > before);
    hx_scheduler_cancel(scheduler, leader.id);
    expect_answer(&follower, &alone);
    hx_status status = await_end(&leader);
    assert_true(status == HX_CANCELLED || leader.result.count == MAX_GENERATED); /* if this thread was slow */
    expect_nothing_held();
    free(leader.result.logits);
    free(alone.logits);
}

TEST(a_request_that_waits_for_the_disk_holds_nobody_up)
{
    ticket loading;
    store_timeout_ms = 600000;
    open_engine((hx_layout){1, 1}, 64, 0, (hx_store_options){.no_io_uring = true, .stall_ms = store_timeout_ms});
    answer cold = ask(100, 3, "cold"), other = ask(20, 10, "one");
    evict_above(HX_DISK);
    block_reads = IO_STALLS;
    assert_ok(try_submit(100, 3, "cold", &loading));
    AWAIT(metric("running_loads") > 0);
    expect_same(&other, 20, "another", HX_DEVICE, 0);
    assert_int_equal(loading.place, 0);
    block_reads = IO_WORKS;
    expect_answer(&loading, &cold);
    assert_int_equal(loading.result.outcome.cached_tokens_at[HX_DISK], 96);
    free(cold.logits);
    free(other.logits);
}

static void open_hung_engine(size_t device_tokens, uint64_t dram_bytes, int64_t timeout_ms)
{
    hx_layout layout = {1, 1};
    store_timeout_ms = timeout_ms;
    open_engine(layout, 64, 0,
                (hx_store_options){.device_bytes = hx_sequence_device_bytes(&spec, layout, device_tokens),
                                   .dram_bytes = dram_bytes,
                                   .no_io_uring = true,
                                   .stall_ms = 600000});
}

TEST(a_disk_that_takes_no_writes_stops_nobody_while_dram_has_room)
{
    ticket spilling, other;
    open_hung_engine(128, 0, 600000);
    answer long_alone = ask(300, 3, "alone"), short_alone = ask(20, MAX_GENERATED, "alone");
    expect_nothing_held();
    block_writes = IO_STALLS;
    assert_ok(try_submit(300, 3, "long", &spilling));
    assert_ok(try_submit(20, MAX_GENERATED, "short", &other));
    expect_answer(&other, &short_alone);
    expect_answer(&spilling, &long_alone);
    free(long_alone.logits);
    free(short_alone.logits);
}

static bool (*keep_token)(void *, const hx_choice *, const float *);

static bool stall_the_disk(void *user, const hx_choice *choice, const float *logits)
{
    block_writes = IO_STALLS;
    return keep_token(user, choice, logits);
}

TEST(a_spill_that_is_stuck_gives_way_to_a_request_that_decodes)
{
    ticket spilling, other = {0};
    open_hung_engine(224, TIER_OFF, 600000); /* whole chunks leave too little for the short one to finish */
    answer short_alone = ask(10, MAX_GENERATED, "alone");
    close_gate();
    assert_ok(try_submit(RIG_TOKENS, 1, "long", &spilling));
    hx_request request = request_for(10, MAX_GENERATED, "short", &other.result);
    keep_token = request.on_token;
    request.on_token = stall_the_disk;
    request.on_end = note_end;
    assert_ok(hx_scheduler_submit(scheduler, &request, NULL));
    gate_is_open = true;
    expect_answer(&other, &short_alone);
    block_writes = IO_WORKS;
    hx_status status = await_end(&spilling);
    assert_true(status == HX_BUSY || status == HX_OK); /* if the short one happened to find its room */
    free(spilling.result.logits);
    free(short_alone.logits);
}

TEST(a_spill_that_waits_for_the_disk_can_be_cancelled)
{
    ticket spilling;
    open_hung_engine(128, TIER_OFF, 600000);
    block_writes = IO_STALLS;
    assert_ok(try_submit(300, 3, "", &spilling));
    AWAIT(engine_metric("computed_tokens") == 128);
    usleep(20000);
    hx_scheduler_cancel(scheduler, spilling.id);
    assert_fails(await_end(&spilling), HX_CANCELLED, "cancelled");
    free(spilling.result.logits);
    free(ask(100, 3, "next").logits);
}

TEST(a_spill_that_the_store_is_too_busy_for_may_be_tried_again)
{
    ticket spilling;
    open_hung_engine(128, TIER_OFF, 100);
    block_writes = IO_STALLS;
    assert_ok(try_submit(300, 3, "", &spilling));
    assert_fails(await_end(&spilling), HX_BUSY, "try again");
    free(spilling.result.logits);
}

TEST(a_streamed_request_whose_read_hangs_sits_out)
{
    ticket streamed, other;
    open_hung_engine(256, TIER_OFF, 600000);
    answer long_alone = ask(400, MAX_GENERATED, ""), short_alone = ask(10, 3, "alone");
    expect_nothing_held();
    block_reads = IO_STALLS;
    assert_ok(try_submit(400, MAX_GENERATED, "again", &streamed));
    AWAIT(metric("running_loads") > 0);
    assert_ok(try_submit(10, 3, "other", &other));
    expect_answer(&other, &short_alone);
    assert_int_equal(streamed.place, 0);
    block_reads = IO_WORKS;
    expect_answer(&streamed, &long_alone);
    assert_int_equal(engine_metric("recomputed_tokens"), 0);
    free(long_alone.logits);
    free(short_alone.logits);
}

/* Their prompts fit together, and their outputs do not. Gives the tokens that were computed twice. */
static uint64_t crowd_the_devices(hx_layout layout, hx_store_options options)
{
    ticket tickets[BATCH];
    options.device_bytes = hx_sequence_device_bytes(&spec, layout, (size_t)BATCH * 64);
    open_engine(layout, 64, 0, options);
    answer alone = ask(59, MAX_GENERATED, "alone");
    expect_nothing_held();
    close_gate();
    for (size_t i = 0; i < BATCH; i++)
        assert_ok(try_submit(59, MAX_GENERATED, (char[]){(char)('a' + i), '\0'}, &tickets[i]));
    gate_is_open = true;
    for (size_t i = 0; i < BATCH; i++)
        expect_answer(&tickets[i], &alone);
    assert_true(engine_metric("parked_sequences") > 0);
    expect_nothing_held();
    free(alone.logits);
    return engine_metric("recomputed_tokens");
}

TEST(under_pressure_a_sequence_moves_down_and_resumes)
{
    hx_layout one = {1, 1}, many = {2, HX_MIN(config.kv_heads, 2)};
    assert_int_equal(crowd_the_devices(one, (hx_store_options){.disk_bytes = TIER_OFF}), 0);
    assert_int_equal(crowd_the_devices(many, (hx_store_options){.dram_bytes = TIER_OFF}), 0);
    assert_true(crowd_the_devices(one, (hx_store_options){.dram_bytes = TIER_OFF, .disk_bytes = TIER_OFF}) > 0);
}

/* One of its requests is larger than its quota, and two more fill that. */
TEST(a_tenant_at_its_quota_holds_up_only_its_own)
{
    static const size_t lengths[] = {300, 59, 59};
    hx_quota quotas[] = {{"small", .bytes[HX_DEVICE] = 9 * hx_spec_block_bytes(&spec)}, {HX_DEFAULT_TENANT}};
    ticket small[HX_COUNT(lengths)], other;
    open_engine((hx_layout){1, 1}, 32, 0, (hx_store_options){.quotas = quotas, .quota_count = 2});
    hx_namespace_spec own = spec;
    snprintf(own.tenant, sizeof own.tenant, "small");
    assert_ok(hx_store_create_namespace(store, "model", &own, SOON));
    answer alone[] = {ask(300, MAX_GENERATED, ""), ask(59, MAX_GENERATED, ""), ask(20, 3, "")};
    close_gate();
    for (size_t i = 0; i < HX_COUNT(lengths); i++) {
        char salt[] = {(char)('a' + i), '\0'};
        hx_request request = request_for(lengths[i], MAX_GENERATED, salt, &small[i].result);
        request.tenant = "small";
        request.on_end = note_end;
        small[i].place = 0;
        assert_ok(hx_scheduler_submit(scheduler, &request, NULL));
    }
    assert_ok(try_submit(20, 3, "other", &other));
    gate_is_open = true;
    expect_answer(&other, &alone[2]);
    for (size_t i = 0; i < HX_COUNT(lengths); i++) {
        expect_answer(&small[i], &alone[i > 0]);
        assert_true(other.place < small[i].place);
    }
    for (size_t i = 0; i < HX_COUNT(alone); i++)
        free(alone[i].logits);
}

TEST(a_full_queue_refuses_and_a_close_cancels)
{
    ticket tickets[BATCH + MAX_WAITING + 1], *last = &tickets[BATCH + MAX_WAITING];
    open_engine((hx_layout){1, 1}, 1, 0, (hx_store_options){0});
    close_gate();
    for (ticket *next = tickets; next < last; next++)
        assert_ok(try_submit(1000, 1, (char[]){(char)('a' + (next - tickets)), '\0'}, next));
    assert_fails(try_submit(1, 1, "", last), HX_BUSY, "--max-queue");
    hx_scheduler_cancel(scheduler, last[-1].id);
    gate_is_open = true;
    assert_fails(await_end(&last[-1]), HX_CANCELLED, "the request was cancelled");
    close_engine();
    assert_fails(await_end(&last[-2]), HX_CANCELLED, "the engine is stopping");
    for (ticket *next = tickets; next <= last; next++)
        free(next->result.logits);
}

/* Some are larger than the devices, and every tier is short of room. */
TEST(random_crowds_never_fail_or_differ)
{
    enum { LENGTHS = 5, CROWD = 7, OUTPUT = 21 };
    static const size_t lengths[LENGTHS] = {9, 48, 77, 130, 420};
    hx_layout layout = {2, 1};
    answer alone[LENGTHS];
    uint64_t seed = 1;
    open_engine(layout, 40, 0, (hx_store_options){0});
    for (size_t i = 0; i < LENGTHS; i++)
        alone[i] = ask(lengths[i], OUTPUT, "alone");
    open_engine(layout, 40, 0,
                (hx_store_options){.device_bytes = hx_sequence_device_bytes(&spec, layout, 192),
                                   .dram_bytes = 20 * hx_spec_block_bytes(&spec)});
    for (int round = 0; round < 8; round++) {
        ticket tickets[CROWD];
        size_t kinds[CROWD];
        for (size_t i = 0; i < CROWD; i++) {
            kinds[i] = test_random(&seed) % LENGTHS;
            assert_ok(try_submit(lengths[kinds[i]], OUTPUT, (char[]){(char)('a' + test_random(&seed) % 6), '\0'},
                                 &tickets[i]));
            usleep(test_random(&seed) % 2000);
        }
        hx_scheduler_cancel(scheduler, tickets[0].id);
        for (size_t i = 1; i < CROWD; i++)
            expect_answer(&tickets[i], &alone[kinds[i]]);
        (void)await_end(&tickets[0]);
        free(tickets[0].result.logits);
    }
    expect_nothing_held();
    for (size_t i = 0; i < LENGTHS; i++)
        free(alone[i].logits);
}

int main(int argc, char **argv)
{
    if (!read_arguments(argc, argv))
        return 2;
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(requests_join_and_leave_at_every_step),
        ENGINE_TEST(a_long_prefill_does_not_stop_decoding),
        ENGINE_TEST(a_common_prefix_is_computed_once),
        ENGINE_TEST(the_followers_of_a_cancelled_request_go_on),
        ENGINE_TEST(a_request_that_waits_for_the_disk_holds_nobody_up),
        ENGINE_TEST(a_disk_that_takes_no_writes_stops_nobody_while_dram_has_room),
        ENGINE_TEST(a_spill_that_is_stuck_gives_way_to_a_request_that_decodes),
        ENGINE_TEST(a_spill_that_waits_for_the_disk_can_be_cancelled),
        ENGINE_TEST(a_spill_that_the_store_is_too_busy_for_may_be_tried_again),
        ENGINE_TEST(a_streamed_request_whose_read_hangs_sits_out),
        ENGINE_TEST(under_pressure_a_sequence_moves_down_and_resumes),
        ENGINE_TEST(a_tenant_at_its_quota_holds_up_only_its_own),
        ENGINE_TEST(a_full_queue_refuses_and_a_close_cancels),
        ENGINE_TEST(random_crowds_never_fail_or_differ),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
