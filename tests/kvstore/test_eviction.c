/* The default policy in the store: what counts as one request, and what it keeps once it has learned. */
#include "kvstore/index/eviction.h"
#include "kvstore/index/lookup.h"
#include "kvstore/private.h"
#include "tests/support/test_store.h"

enum { ROOM = 60, REGULARS = 10, LENGTH = 4 };

static uint64_t turns(void)
{
    return hx_index_ticks(store->index);
}

static void read_part(context which, hx_range blocks, hx_range layers, bool later_heads)
{
    hx_chain *chain = chain_of(which);
    hx_lease *lease;
    if (later_heads)
        hx_chain_begin_get(chain, blocks, &(hx_slice){layers, {1, 1}});
    assert_ok(hx_lease_start_window(chain, blocks, layers, SOON, &lease));
    hx_lease_release(lease);
    hx_chain_free(chain);
}

TEST(the_calls_of_one_request_are_one_turn)
{
    context prompt = {1, 12}, grown = {1, 15};
    hx_match match;
    reopen((hx_store_options){.dram_bytes = (uint64_t)ROOM * BLOCK_BYTES});
    put((context){1, 10});
    for (uint64_t turn = 2; turn <= 3; turn++, prompt.blocks += 5, grown.blocks += 5) {
        hx_chain *chain = chain_of(prompt);
        assert_ok(hx_chain_prefetch(chain, (hx_range){0, 100}, &match));
        hx_chain_free(chain);
        read_part(prompt, (hx_range){5, 5}, (hx_range){0, LAYERS}, false);
        read_part(prompt, (hx_range){0, 5}, (hx_range){0, 1}, false);
        read_part(prompt, (hx_range){0, 5}, (hx_range){1, 2}, false);
        read_part(prompt, (hx_range){0, 5}, (hx_range){0, 1}, true);
        cached(prompt), put(grown);
        assert_int_equal(turns(), turn);
    }
    get(prompt), get(prompt), put((context){2, 1}), put((context){2, 2});
    assert_int_equal(turns(), 7);
}

/* Regulars come round in turn, and between them more one-off contexts than LRU can outlast. Returns the late hits. */
static size_t serve_regulars(int rounds)
{
    static uint32_t stranger = 1000;
    size_t hits = 0;
    for (int round = 0; round < rounds; round++) {
        for (uint32_t id = 1; id <= REGULARS; id++) {
            size_t got = get((context){id, LENGTH});
            hits += round + 1 == rounds ? got : 0;
            assert_int_equal(put((context){id, LENGTH}), LENGTH);
            assert_int_equal(put((context){stranger++, LENGTH}), LENGTH);
        }
    }
    return hits;
}

static void open_and_learn(void)
{
    reopen((hx_store_options){.dram_bytes = (uint64_t)ROOM * BLOCK_BYTES});
    assert_int_equal(serve_regulars(20), REGULARS * LENGTH);
}

static float promise_of(context which)
{
    hx_chain *chain = chain_of(which);
    hx_lock_acquire(&store->lock);
    float promise = hx_eviction_reuse_chance(store->index, hx_chain_block(chain, 0));
    hx_lock_release(&store->lock);
    hx_chain_free(chain);
    return promise;
}

TEST(regulars_outlive_one_off_contexts_unless_lru_is_chosen)
{
    open_and_learn();
    put((context){50, LENGTH});
    assert_true(promise_of((context){1, LENGTH}) > 2 * promise_of((context){50, LENGTH}));
    reopen((hx_store_options){.dram_bytes = (uint64_t)ROOM * BLOCK_BYTES, .lru = true});
    assert_int_equal(serve_regulars(20), 0);
}

TEST(the_disk_learns_too)
{
    reopen((hx_store_options){.disk_bytes = 2 * HX_MIB, .no_io_uring = true});
    size_t hits = 0;
    for (uint32_t round = 0; round < 150; round++) {
        context regular = {1 + round % REGULARS, 6};
        size_t got = get(regular);
        hits += round >= 140 ? got : 0;
        put_durably(regular), put_durably((context){1000 + round, 12});
    }
    assert_true(metric("disk_blocks") < REGULARS * 18 * 3 / 4); /* so LRU would have none */
    assert_int_equal(hits, REGULARS * 6);
}

TEST(a_put_in_progress_is_not_cut_short_for_being_unpromising)
{
    context slow = {50, LENGTH};
    hx_put_result result;
    open_and_learn();
    hx_chain *chain = chain_of(slow);
    hx_put *writing = start_put(chain);
    append_bytes(writing, slow, 0, 2 * (size_t)BLOCK_BYTES);
    serve_regulars(2);
    append_bytes(writing, slow, 2 * (size_t)BLOCK_BYTES, LENGTH * (size_t)BLOCK_BYTES);
    assert_ok(hx_put_finish(writing, &result));
    hx_chain_free(chain);
    assert_int_equal(result.stored_blocks, LENGTH);
}

TEST(what_it_has_learned_breaks_no_guarantee)
{
    context leased = {50, LENGTH};
    hx_lease *lease;
    open_and_learn();
    put(leased);
    hx_chain *chain = chain_of(leased);
    assert_ok(hx_lease_start(chain, LENGTH - 1, 1, SOON, &lease));
    hx_chain_free(chain);
    serve_regulars(2);
    assert_int_equal(put((context){51, ROOM - LENGTH}), ROOM - LENGTH);
    assert_int_equal(get(leased), LENGTH);
    hx_lease_release(lease);
    assert_int_equal(put((context){52, 100}), ROOM);
}

TEST(with_no_reuse_to_learn_from_the_latest_contexts_stay)
{
    reopen((hx_store_options){.dram_bytes = (uint64_t)ROOM * BLOCK_BYTES});
    for (uint32_t id = 1; id <= 1000; id++) {
        put((context){id, 2});
        assert_true(id < ROOM / 2 || cached((context){id - ROOM / 2 + 1, 2}) == 2);
    }
}

TEST(blocks_found_at_restart_go_in_the_order_they_were_written)
{
    hx_store_options options = {.disk_bytes = 2 * HX_MIB, .no_io_uring = true};
    reopen(options);
    for (uint32_t id = 1; id <= 4; id++)
        put_durably((context){id, 20});
    reopen(options);
    get((context){1, 20});
    for (uint32_t id = 10; cached((context){2, 20}); id++)
        put_durably((context){id, 4});
    assert_int_equal(cached((context){1, 20}) + cached((context){4, 20}), 40);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(the_calls_of_one_request_are_one_turn),
        STORE_TEST(regulars_outlive_one_off_contexts_unless_lru_is_chosen),
        STORE_TEST(the_disk_learns_too),
        STORE_TEST(a_put_in_progress_is_not_cut_short_for_being_unpromising),
        STORE_TEST(what_it_has_learned_breaks_no_guarantee),
        STORE_TEST(with_no_reuse_to_learn_from_the_latest_contexts_stay),
        STORE_TEST(blocks_found_at_restart_go_in_the_order_they_were_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
