/* The store's rules, in DRAM: names, prefixes, eviction, leases and slices. */
#include "tests/support/test_store.h"

#include <unistd.h>

static void open_with_room(size_t blocks)
{
    reopen((hx_store_options){.dram_bytes = blocks * BLOCK_BYTES});
}

static hx_lease *lease_all(context which)
{
    hx_chain *chain = chain_of(which);
    hx_lease *lease;
    size_t ready;
    assert_ok(hx_lease_start(chain, 0, which.blocks, SOON, &lease));
    assert_ok(hx_lease_wait(lease, SOON, &ready));
    assert_int_equal(ready, which.blocks);
    hx_chain_free(chain);
    return lease;
}

TEST(a_lookup_finds_the_longest_prefix)
{
    open_with_room(100);
    assert_int_equal(put((context){1, 10, .family = 9, .shared = 4}), 10);
    assert_int_equal(get((context){1, 20, .family = 9, .shared = 4}), 10);
    assert_int_equal(get((context){2, 10, .family = 9, .shared = 4}), 4);
    assert_int_equal(get((context){1, 10}), 0); /* the same later tokens, after another start */
    assert_int_equal(get((context){1, 0}), 0);
}

TEST(the_first_write_wins)
{
    hx_put_result result;
    open_with_room(100);
    put((context){1, 3});
    assert_ok(try_put((context){1, 3, .version = 1}, (hx_put_options){0}, &result));
    assert_int_equal(result.new_blocks, 0);
    assert_int_equal(get((context){1, 3}), 3);
    assert_int_equal(delete_from((context){1, 3}, 0), 3);
    put((context){1, 3, .version = 1});
    assert_int_equal(get((context){1, 3, .version = 1}), 3);
}

TEST(eviction_takes_the_oldest_context_from_its_end)
{
    context a = {1, 10, .family = 9, .shared = 2}, b = {2, 10, .family = 9, .shared = 2};
    open_with_room(20);
    put(a), put(b), get(a);
    put((context){3, 5});
    assert_int_equal(cached(b), 7);
    assert_int_equal(cached(a), 10);
    put((context){4, 12});
    assert_int_equal(cached(b), 2);
    assert_int_equal(cached(a), 3);
    assert_int_equal(metric("blocks"), 20); /* none is left without its prefix */
}

TEST(a_context_larger_than_the_store_keeps_its_start)
{
    open_with_room(8);
    put((context){1, 4});
    assert_int_equal(put((context){2, 30}), 8);
    assert_int_equal(get((context){2, 30}), 8);
    assert_int_equal(metric("dram_used_bytes"), 8 * BLOCK_BYTES);
}

TEST(a_put_stops_when_another_evicts_its_parent)
{
    context slow = {1, 20};
    hx_put_result result;
    open_with_room(8);
    hx_chain *chain = chain_of(slow);
    hx_put *writing = start_put(chain);
    append_bytes(writing, slow, 0, 5 * (size_t)BLOCK_BYTES + 1);
    put((context){2, 3});
    append_bytes(writing, slow, 5 * (size_t)BLOCK_BYTES + 1, 20 * (size_t)BLOCK_BYTES);
    assert_ok(hx_put_finish(writing, &result));
    hx_chain_free(chain);
    assert_int_equal(result.stored_blocks, 4);
    assert_int_equal(get(slow) + get((context){2, 3}), 7);
}

TEST(a_full_tier_that_is_all_leased_is_busy)
{
    hx_put_result result;
    open_with_room(4);
    put((context){1, 4});
    hx_lease *lease = lease_all((context){1, 4});
    assert_fails(try_put((context){2, 1}, (hx_put_options){.deadline_ns = hx_deadline_in_ms(20)}, &result), HX_BUSY,
                 "all of the dram tier is leased");
    assert_int_equal(cached((context){1, 4}), 4);
    hx_lease_release(lease);
    assert_int_equal(put((context){2, 1}), 1);
}

TEST(a_lease_keeps_deleted_bytes)
{
    char expected[BLOCK_BYTES];
    open_with_room(3);
    put((context){1, 2});
    hx_lease *lease = lease_all((context){1, 2});
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, SPACE, SOON));
    assert_ok(hx_store_create_namespace(store, SPACE, &test_spec, SOON));
    assert_int_equal(cached((context){1, 2}), 0);
    put((context){2, 1}), put((context){3, 1});
    fill_block((context){1, 2}, 1, expected);
    assert_memory_equal(joined(hx_lease_block(lease, 1)), expected, BLOCK_BYTES);
    hx_lease_release(lease);
    assert_int_equal(metric("dram_used_bytes"), BLOCK_BYTES);
}

TEST(space_moves_between_block_sizes)
{
    hx_namespace_spec large = test_spec;
    hx_chain *chain;
    hx_put *writing;
    hx_put_result result;
    open_with_room(40);
    for (uint32_t id = 1; id <= 40; id++)
        put((context){id, 1});
    large.layers *= 30;
    assert_ok(hx_store_create_namespace(store, "large", &large, SOON));
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "large", (uint32_t[16]){0}, 16, NULL, 0, &chain));
    assert_ok(hx_put_start(chain, &(hx_put_options){.deadline_ns = SOON}, &writing));
    for (int i = 0; i < 30; i++)
        assert_ok(hx_put_append(writing, (char[BLOCK_BYTES]){0}, BLOCK_BYTES));
    assert_ok(hx_put_finish(writing, &result));
    hx_chain_free(chain);
    assert_int_equal(result.stored_blocks, 1);
    assert_int_equal(get((context){31, 1}), 1);
    assert_int_equal(put((context){50, 40}), 40);
}

TEST(the_index_has_a_cap)
{
    reopen((hx_store_options){.dram_bytes = 16 * HX_MIB, .max_blocks = 10});
    put((context){1, 8}), put((context){2, 8});
    assert_int_equal(metric("blocks"), 10);
    assert_int_equal(get((context){1, 8}), 2);
    assert_int_equal(put((context){3, 50}), 10);
}

TEST(names_of_one_spec_share_blocks_until_the_last_goes)
{
    hx_namespace_spec other = test_spec;
    hx_namespace_info info;
    other.dtype = HX_BF16;
    open_with_room(10);
    put((context){1, 3});
    assert_fails(hx_store_create_namespace(store, SPACE, &other, SOON), HX_EXISTS, "another geometry");
    assert_fails(hx_store_create_namespace(store, "a b", &other, SOON), HX_INVALID, "characters");
    assert_ok(hx_store_create_namespace(store, "alias", &test_spec, SOON));
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, SPACE, SOON));
    assert_ok(hx_store_get_namespace(store, HX_DEFAULT_TENANT, "alias", &info));
    assert_int_equal(info.blocks, 3);
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, "alias", SOON));
    assert_int_equal(metric("blocks"), 0);
}

static void cut_slice(const char *block, hx_slice slice, char *bytes_out)
{
    for (size_t layer = slice.layers.first; layer < slice.layers.first + slice.layers.count; layer++)
        for (size_t head = slice.heads.first; head < slice.heads.first + slice.heads.count; head++)
            bytes_out = mempcpy(bytes_out, block + (layer * KV_HEADS + head) * HEAD_BYTES, HEAD_BYTES);
}

static hx_status put_slice(context which, hx_slice slice, uint64_t write_id, int64_t deadline_ns)
{
    hx_chain *chain = chain_of(which);
    hx_put *writing = NULL;
    hx_put_result result;
    hx_status status = hx_put_start(chain, &(hx_put_options){false, deadline_ns, &slice, write_id}, &writing);
    for (size_t depth = 0; status == HX_OK && depth < which.blocks; depth++) {
        char block[BLOCK_BYTES], part[BLOCK_BYTES];
        fill_block(which, depth, block);
        cut_slice(block, slice, part);
        status = hx_put_append(writing, part, (size_t)HEAD_BYTES * slice.layers.count * slice.heads.count);
    }
    if (status == HX_OK)
        status = hx_put_finish(writing, &result);
    else
        hx_put_abort(writing);
    hx_chain_free(chain);
    return status;
}

static const hx_slice LEFT = {{0, LAYERS}, {0, 2}}, TOP_RIGHT = {{0, 1}, {2, 1}}, LOWER_RIGHT = {{1, 2}, {2, 1}};

TEST(slices_of_one_write_join_and_those_of_two_never_mix)
{
    context mine = {1, 3}, theirs = {1, 3, .version = 1};
    open_with_room(10);
    assert_ok(put_slice(mine, LOWER_RIGHT, 7, SOON));
    assert_ok(put_slice(theirs, TOP_RIGHT, 8, hx_deadline_in_ms(300)));
    assert_ok(put_slice(mine, LEFT, 7, SOON));
    assert_int_equal(cached(mine), 0);
    assert_fails(put_slice(mine, (hx_slice){{0, 1}, {1, 2}}, 7, SOON), HX_INVALID, "overlaps");
    assert_fails(put_slice(mine, (hx_slice){{2, 2}, {0, 1}}, 7, SOON), HX_INVALID, "3 layers");
    assert_ok(put_slice(mine, TOP_RIGHT, 7, SOON));
    assert_int_equal(get(mine), 3);

    char block[BLOCK_BYTES], expected[BLOCK_BYTES] = {0}, got[BLOCK_BYTES] = {0};
    hx_slice middle = {{1, 2}, {1, 2}};
    hx_lease *lease = lease_all(mine);
    fill_block(mine, 2, block);
    cut_slice(block, middle, expected);
    read_slice(lease, 2, &test_spec, middle, got);
    assert_memory_equal(got, expected, BLOCK_BYTES);
    hx_lease_release(lease);
    assert_int_equal(put((context){2, 10}), 10); /* the other write's parts give their room back */
}

TEST(slices_left_alone_expire)
{
    open_with_room(10);
    assert_ok(put_slice((context){1, 1}, LEFT, 7, hx_deadline_in_ms(1)));
    usleep(5000);
    assert_ok(put_slice((context){1, 1}, (hx_slice){{0, LAYERS}, {2, 1}}, 7, SOON));
    assert_int_equal(cached((context){1, 1}), 0);
    assert_ok(put_slice((context){1, 1}, LEFT, 7, SOON));
    assert_int_equal(get((context){1, 1}), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_lookup_finds_the_longest_prefix),
        STORE_TEST(the_first_write_wins),
        STORE_TEST(eviction_takes_the_oldest_context_from_its_end),
        STORE_TEST(a_context_larger_than_the_store_keeps_its_start),
        STORE_TEST(a_put_stops_when_another_evicts_its_parent),
        STORE_TEST(a_full_tier_that_is_all_leased_is_busy),
        STORE_TEST(a_lease_keeps_deleted_bytes),
        STORE_TEST(space_moves_between_block_sizes),
        STORE_TEST(the_index_has_a_cap),
        STORE_TEST(names_of_one_spec_share_blocks_until_the_last_goes),
        STORE_TEST(slices_of_one_write_join_and_those_of_two_never_mix),
        STORE_TEST(slices_left_alone_expire),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
