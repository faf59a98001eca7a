/* Eviction in namespaces with layer groups. Every block is a whole number of pages. */
#include "kvstore/group_put.h"
#include "kvstore/index/hit_rate.h"
#include "kvstore/index/lookup.h"
#include "kvstore/private.h"
#include "tests/support/test_store.h"

#include <unistd.h>

#define FULL(tokens)                                                                                                   \
    {                                                                                                                  \
        HX_GROUP_FULL, 1, 1, 4096 / (tokens), tokens, HX_RAW_BYTES, .compress_ratio = 1                                \
    }
#define WINDOW(tokens)                                                                                                 \
    {                                                                                                                  \
        HX_GROUP_WINDOW, 1, 1, 256, 16, HX_RAW_BYTES, .compress_ratio = 1, .window_tokens = (tokens)                   \
    }
#define STATE(pages)                                                                                                   \
    {                                                                                                                  \
        HX_GROUP_STATE, 1, 1, (pages)*4096, 16, HX_RAW_BYTES, .compress_ratio = 1                                      \
    }

enum { PAGE = 4096, STEP = 16, MOST_STEPS = 64, ALL = -1 };

static const hx_group_list RECURRENT = {3, {FULL(16), STATE(7), STATE(1)}}, SLIDING = {2, {FULL(16), WINDOW(64)}},
                           INDEXED = {2, {FULL(16), FULL(8)}}, MIXED = {4, {WINDOW(40), FULL(8), STATE(2), FULL(16)}};
static hx_namespace_spec spec;

static void open_with(const hx_group_list *groups, hx_store_options options)
{
    options.no_io_uring = true;
    reopen(options);
    spec = (hx_namespace_spec){0};
    assert_ok(hx_spec_set_groups(&spec, groups));
    assert_ok(hx_store_create_namespace(store, "groups", &spec, SOON));
}

/* Contexts of one family share their first `shared` steps. */
static hx_chain *chain_with_groups(context which)
{
    static uint32_t tokens[MOST_STEPS * STEP];
    hx_chain *chain;
    for (size_t step = 0; step < which.blocks; step++)
        tokens[step * STEP] = step < which.shared ? which.family : which.id;
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "groups", tokens, which.blocks * STEP, NULL, 0, &chain));
    return chain;
}

/* `groups` has a bit for each. */
static void save_chain(const hx_chain *chain, int groups, hx_put_options options)
{
    static const char page[PAGE];
    hx_selection selection = hx_select_all(&spec, 0);
    size_t bytes = 0;
    for (uint32_t i = 0; i < spec.groups.count; i++) {
        selection.groups[i].on = (unsigned)groups >> i & 1;
        bytes += hx_selected_blocks(&spec, &selection, i, hx_chain_whole_tokens(chain)).count *
                 hx_group_block_bytes(&spec.groups.items[i]);
    }
    hx_group_put *writing;
    options.deadline_ns = SOON;
    assert_ok(hx_group_put_start(chain, &selection, &options, &writing));
    for (; bytes > 0; bytes -= PAGE)
        assert_ok(hx_group_put_append(writing, page, PAGE));
    assert_ok(hx_group_put_finish(writing, &(hx_group_put_result){0}));
}

static void save_groups(context which, int groups, bool durable)
{
    hx_chain *chain = chain_with_groups(which);
    save_chain(chain, groups, (hx_put_options){.durable = durable});
    hx_chain_free(chain);
}

static void save(context which)
{
    save_groups(which, ALL, false);
}

static hx_match match_of(context which, bool reads)
{
    hx_chain *chain = chain_with_groups(which);
    hx_selection all = hx_select_all(&spec, 0);
    if (reads)
        hx_chain_begin_get(chain, (hx_range){0, (uint32_t)hx_chain_blocks(chain)}, &all.groups[0].slice);
    hx_match match = hx_chain_lookup(chain);
    hx_chain_free(chain);
    match.blocks = match.blocks * spec.block_tokens / STEP;
    match.full_blocks = match.full_blocks * spec.block_tokens / STEP;
    return match;
}

static size_t resumes_at(context which)
{
    return match_of(which, false).blocks;
}

/* As a client does. */
static size_t serve(context which)
{
    hx_match match = match_of(which, true);
    context parted = which;
    parted.blocks = match.full_blocks;
    if (match.full_blocks > match.blocks)
        save(parted);
    save(which);
    return match.blocks;
}

static size_t blocks_of(context which, uint32_t group)
{
    hx_chain *chain = chain_with_groups(which);
    const hx_chain *own = hx_chain_group(chain, group);
    size_t count = 0;
    hx_lock_acquire(&store->lock);
    for (size_t depth = 0; depth < hx_chain_blocks(own); depth++)
        count += hx_chain_block(own, depth) != NULL;
    hx_lock_release(&store->lock);
    hx_chain_free(chain);
    return count;
}

static hx_store_options in_pages(uint64_t pages, bool lru)
{
    return (hx_store_options){.dram_bytes = pages * PAGE, .lru = lru};
}

TEST(all_groups_and_both_points_of_a_request_are_one_turn)
{
    open_with(&MIXED, in_pages(400, false));
    serve((context){1, 20, 9, 11});
    assert_int_equal(hx_index_ticks(store->index), 1);
    assert_int_equal(serve((context){2, 20, 9, 11}), 0);
    assert_int_equal(serve((context){3, 20, 9, 11}), 11);
    assert_int_equal(hx_index_ticks(store->index), 3);
}

TEST(a_get_keeps_the_point_that_it_reads)
{
    open_with(&RECURRENT, in_pages(18 + 18 + 18, true));
    for (uint32_t id = 1; id <= 3; id++)
        save((context){id, 10});
    match_of((context){1, 12}, true);
    save((context){4, 10});
    assert_int_equal(resumes_at((context){1, 10}), 10);
    assert_int_equal(match_of((context){2, 10}, false).full_blocks, 0);
}

TEST(blocks_past_the_last_point_go_first_once_their_request_is_over)
{
    context old = {1, 10}, first_turn = {2, 4}, unfinished = {2, 24};
    open_with(&RECURRENT, in_pages(18 + 12 + 20, true));
    save(old), save(first_turn), save_groups(unfinished, 1, false);
    usleep(1100 * 1000);
    save((context){3, 12});
    assert_int_equal(resumes_at(old), 10);
    assert_int_equal(resumes_at(unfinished), 4);
    assert_int_equal(blocks_of(unfinished, 0), 4);
}

TEST(they_stay_while_it_is_in_progress)
{
    open_with(&RECURRENT, in_pages(18 + 18 + 18, true));
    hx_chain *chain = chain_with_groups((context){1, 10});
    save_chain(chain, 1, (hx_put_options){0});
    for (uint32_t id = 2; id < 9; id++)
        save((context){id, 10});
    save_chain(chain, 6, (hx_put_options){0});
    hx_chain_free(chain);
    assert_int_equal(resumes_at((context){1, 10}), 10);
}

TEST(a_point_without_full_blocks_goes_first_too)
{
    open_with(&RECURRENT, in_pages(18 + 18, true));
    save((context){1, 10}), save_groups((context){2, 10}, 6, false);
    usleep(1100 * 1000);
    save((context){3, 10});
    assert_int_equal(resumes_at((context){1, 10}), 10);
    assert_int_equal(blocks_of((context){2, 10}, 1), 0);
}

TEST(old_windows_go_though_each_touches_the_next)
{
    open_with(&SLIDING, in_pages(60 + 8, true));
    for (size_t steps = 2; steps <= 60; steps += 2)
        assert_int_equal(serve((context){1, steps}), steps - 2);
    assert_int_equal(resumes_at((context){1, 60}), 60);
}

/* Ten conversations fit with their last snapshots, and some more, but not with two each. */
TEST(it_learns_that_earlier_turns_are_not_resumed)
{
    size_t hits[2] = {0, 0};
    for (int lru = 0; lru < 2; lru++) {
        open_with(&RECURRENT, in_pages(10 * (8 + 8) + 24, lru));
        for (uint32_t turn = 0; turn < 600; turn++) {
            size_t steps = 3 + turn / 10 % 6;
            hits[lru] += serve((context){1 + turn % 10 + turn / 60 * 10, steps}) == steps - 1 && turn >= 300;
        }
    }
    assert_true(hits[0] > 2 * hits[1] && hits[0] > 150);
}

static size_t pages_of(context which)
{
    size_t bytes = 0;
    for (uint32_t group = 0; group < spec.groups.count; group++)
        bytes += blocks_of(which, group) * hx_group_block_bytes(&spec.groups.items[group]);
    return bytes / PAGE;
}

/* A context that has lost any part is finished off before another loses one. */
static void check_at_most_one_is_broken(uint32_t contexts, size_t steps)
{
    size_t broken = 0;
    for (uint32_t id = 1; id <= contexts; id++) {
        context which = {id, steps + id % 7};
        broken += pages_of(which) * PAGE != hx_spec_context_bytes(&spec, resumes_at(which) * STEP) && pages_of(which);
    }
    assert_in_range(broken, 0, 1);
}

TEST(the_groups_of_a_context_go_together)
{
    const hx_group_list *shapes[] = {&RECURRENT, &SLIDING, &INDEXED, &MIXED};
    for (uint64_t trial = 0, seed = 1; trial < 2 * HX_COUNT(shapes); trial++) {
        open_with(shapes[trial / 2], in_pages(200, trial % 2));
        for (int request = 0; request < 150; request++) {
            uint32_t id = 1 + test_random(&seed) % 20;
            context which = {id, 8 + id % 7};
            match_of(which, true), save(which);
            assert_int_equal(resumes_at(which), which.blocks);
            check_at_most_one_is_broken(20, 8);
        }
    }
}

TEST(so_they_do_on_disk_and_after_a_restart)
{
    hx_store_options options = {.dram_bytes = (uint64_t)100 * PAGE, .disk_bytes = 6 * HX_MIB};
    open_with(&MIXED, options);
    for (uint32_t id = 1; id <= 12; id++)
        save_groups((context){id, 20 + id % 7}, ALL, true);
    save_groups((context){13, 20 + 13 % 7}, 2 | 8, true);
    open_with(&MIXED, options);
    assert_int_equal(match_of((context){13, 20}, false).full_blocks, 20);
    for (uint32_t id = 14; id <= 40; id++) {
        save_groups((context){id, 20 + id % 7}, ALL, true);
        hx_store_evict_all(store, HX_DRAM);
        bool all_whole = true;
        for (uint32_t old = 1; old <= 12; old++)
            all_whole &= resumes_at((context){old, 20 + old % 7}) > 0;
        if (all_whole)
            continue;
        assert_int_equal(pages_of((context){13, 20 + 13 % 7}), 0);
        check_at_most_one_is_broken(id, 20);
    }
    assert_int_equal(pages_of((context){13, 20 + 13 % 7}), 0);
}

/* More of them than a search looks at in one hold. */
TEST(thousands_of_leased_leaves_are_passed_over)
{
    enum { LEASED = 2500 };
    static hx_lease *leases[LEASED];
    open_with(&(hx_group_list){1, {STATE(1)}}, in_pages(LEASED + 1, true));
    for (uint32_t i = 0; i < LEASED; i++) {
        hx_chain *chain = chain_with_groups((context){1 + i, 1});
        save_chain(chain, ALL, (hx_put_options){0});
        assert_ok(hx_lease_start(chain, 0, 1, SOON, &leases[i]));
        hx_chain_free(chain);
    }
    save((context){5001, 1}), save((context){5002, 1});
    assert_int_equal(resumes_at((context){5002, 1}), 1);
    hx_chain *last = chain_with_groups((context){5002, 1});
    hx_lease_release(leases[LEASED - 9]);
    assert_ok(hx_lease_start(last, 0, 1, SOON, &leases[LEASED - 9]));
    save((context){5003, 1});
    assert_int_equal(resumes_at((context){5003, 1}), 1);
    assert_int_equal(resumes_at((context){LEASED - 8, 1}), 0);
    for (uint32_t i = 0; i < LEASED; i++)
        hx_lease_release(leases[i]);
    hx_chain_free(last);
}

int main(void)
{
    const struct CMUnitTest tests[] = {STORE_TEST(all_groups_and_both_points_of_a_request_are_one_turn),
                                       STORE_TEST(a_get_keeps_the_point_that_it_reads),
                                       STORE_TEST(blocks_past_the_last_point_go_first_once_their_request_is_over),
                                       STORE_TEST(they_stay_while_it_is_in_progress),
                                       STORE_TEST(a_point_without_full_blocks_goes_first_too),
                                       STORE_TEST(old_windows_go_though_each_touches_the_next),
                                       STORE_TEST(it_learns_that_earlier_turns_are_not_resumed),
                                       STORE_TEST(the_groups_of_a_context_go_together),
                                       STORE_TEST(so_they_do_on_disk_and_after_a_restart),
                                       STORE_TEST(thousands_of_leased_leaves_are_passed_over)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
