/* What only a large store meets: a start that serves while it loads, a namespace whose blocks outlast its name, a
 * catalog that is rewritten in parts, and loops that let go of the lock. */
#include "kvstore/context.h"
#include "kvstore/index/block_table.h"
#include "kvstore/index/lookup.h"
#include "kvstore/private.h"
#include "kvstore/remote_source.h"
#include "kvstore/schema/index_size.h"
#include "kvstore/segment/metadata/format.h"
#include "kvstore/transfer/deletion.h"
#include "kvstore/transfer/disk_blocks.h"
#include "kvstore/transfer/load_start.h"
#include "tests/support/test_store.h"
#include "tiers/simulated/simulated_drive.h"

#include <sys/stat.h>
#include <unistd.h>

static hx_drive_backend *drive;

static int setup(void **state)
{
    return store_test_setup(state) || hx_simulated_drive_create(&(hx_drive_model){0}, &drive) != HX_OK;
}

static void speed_up(void)
{
    hx_simulated_drive_change(drive, &(hx_drive_model){0});
}

static int teardown(void **state)
{
    speed_up();
    int failed = store_test_teardown(state);
    hx_simulated_drive_free(drive);
    return failed;
}

#define DRIVE_TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

static hx_store_options options_of(uint64_t most_blocks_before_serving)
{
    return (hx_store_options){.dram_bytes = 32 * HX_MIB,
                              .disk_bytes = 512 * HX_MIB,
                              .drives = &drive,
                              .most_blocks_before_serving = most_blocks_before_serving};
}

/* ---- Blocks of 64 bytes, which all have their context's number and a version */

static const hx_namespace_spec TINY = {{{2}}, 1, 1, 16, 1, HX_FP16};

static void create_tiny(void)
{
    assert_ok(hx_store_create_namespace(store, "tiny", &TINY, SOON));
}

static hx_chain *tiny_chain(uint32_t id, size_t blocks)
{
    uint32_t *tokens = test_alloc(blocks * sizeof *tokens);
    for (size_t i = 0; i < blocks; i++)
        tokens[i] = id;
    hx_chain *chain;
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, "tiny", tokens, blocks, NULL, 0, &chain));
    free(tokens);
    return chain;
}

static void put_tiny_as(uint32_t id, size_t blocks, uint32_t version, const char *name)
{
    hx_chain *chain = tiny_chain(id, blocks);
    hx_put *writing;
    hx_context_options named = {name, HX_DISK};
    assert_ok(hx_put_start(chain, &(hx_put_options){.deadline_ns = SOON, .context = name ? &named : NULL}, &writing));
    for (size_t i = 0; i < blocks; i++)
        assert_ok(hx_put_append(writing, (uint32_t[16]){id, version}, 64));
    assert_ok(hx_put_finish(writing, &(hx_put_result){0}));
    hx_chain_free(chain);
}

static void put_tiny(uint32_t id, size_t blocks)
{
    put_tiny_as(id, blocks, 0, NULL);
}

static size_t cached_tiny(uint32_t id, size_t blocks)
{
    hx_chain *chain = tiny_chain(id, blocks);
    size_t found = hx_chain_lookup(chain).blocks;
    hx_chain_free(chain);
    return found;
}

static void expect_tiny(uint32_t id, size_t blocks, uint32_t version)
{
    hx_chain *chain = tiny_chain(id, blocks);
    hx_lease *lease;
    size_t ready;
    assert_ok(hx_lease_start(chain, 0, blocks, SOON, &lease));
    assert_ok(hx_lease_wait(lease, SOON, &ready));
    assert_int_equal(ready, blocks);
    for (size_t i = 0; i < blocks; i++)
        assert_memory_equal(joined(hx_lease_block(lease, i)), ((uint32_t[16]){id, version}), 64);
    hx_lease_release(lease);
    hx_chain_free(chain);
}

static hx_status delete_tiny(uint32_t id, size_t blocks, int64_t deadline_ns)
{
    hx_chain *chain = tiny_chain(id, blocks);
    hx_status status = hx_chain_delete(chain, 0, false, deadline_ns, &(size_t){0});
    hx_chain_free(chain);
    return status;
}

/* ---- Serving while it loads */

enum { FOUND_CONTEXTS = 1500, FOUND_BLOCKS = 3, LAST = FOUND_CONTEXTS - 1 };

static void fill_for_restart(void)
{
    reopen(options_of(0));
    create_tiny();
    for (uint32_t id = 0; id < FOUND_CONTEXTS; id++)
        put_tiny(id, FOUND_BLOCKS);
}

/* Without the key database it reads every header, so the last contexts stay unloaded for half a minute. */
static void restart_slowly(void)
{
    speed_up();
    close_store();
    assert_ok(hx_dir_remove(data_file("index.rocksdb").text));
    hx_simulated_drive_change(drive, &(hx_drive_model){.latency_us = 20000});
    reopen(options_of(1));
    assert_true(hx_store_health(store, HX_DISK).loading);
}

static void finish_loading(void)
{
    speed_up();
    assert_ok(hx_store_await_loaded(store, SOON));
    assert_false(hx_store_health(store, HX_DISK).loading);
}

typedef struct background {
    pthread_t thread;
    hx_status status;
    size_t blocks;
} background;

static void *delete_last(void *argument)
{
    ((background *)argument)->status = delete_tiny(LAST, FOUND_BLOCKS, SOON);
    return NULL;
}

static void *open_named(void *argument)
{
    background *own = argument;
    hx_chain *chain = NULL;
    own->status = hx_context_open(store, HX_DEFAULT_TENANT, "kept", &(hx_context_info){0}, &chain);
    own->blocks = chain ? hx_chain_lookup(chain).blocks : 0;
    hx_chain_free(chain);
    return NULL;
}

TEST(deletes_and_named_contexts_wait_for_the_load)
{
    fill_for_restart();
    put_tiny_as(FOUND_CONTEXTS, 5, 0, "kept");
    restart_slowly();
    assert_int_equal(cached_tiny(LAST, FOUND_BLOCKS), 0);
    assert_int_equal(delete_tiny(LAST - 1, FOUND_BLOCKS, hx_deadline_in_ms(10)), HX_TIMEOUT);
    assert_non_null(strstr(hx_last_error(), "still loading"));
    background deleter, reader;
    assert_int_equal(pthread_create(&deleter.thread, NULL, delete_last, &deleter), 0);
    assert_int_equal(pthread_create(&reader.thread, NULL, open_named, &reader), 0);
    put_durably((context){1, 2});
    assert_int_equal(get((context){1, 2}), 2);
    finish_loading();
    pthread_join(deleter.thread, NULL);
    pthread_join(reader.thread, NULL);
    assert_ok(deleter.status);
    assert_ok(reader.status);
    assert_int_equal(reader.blocks, 5);
    reopen(options_of(0));
    assert_int_equal(cached_tiny(LAST, FOUND_BLOCKS), 0);
    for (uint32_t id = 0; id < LAST; id++)
        expect_tiny(id, FOUND_BLOCKS, 0);
    assert_int_equal(get((context){1, 2}), 2);
}

static void *speed_up_soon(void *unused)
{
    usleep(100000);
    speed_up();
    return unused;
}

TEST(a_named_chain_from_before_the_restart_is_read_only_once_it_is_loaded)
{
    fill_for_restart();
    put_tiny_as(FOUND_CONTEXTS, 5, 0, "kept");
    restart_slowly();
    assert_ok(hx_store_check_context(store, HX_DEFAULT_TENANT, "deleted"));
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, speed_up_soon, NULL), 0);
    hx_status status = hx_store_check_context(store, HX_DEFAULT_TENANT, "kept");
    size_t blocks = cached_tiny(FOUND_CONTEXTS, 5);
    pthread_join(thread, NULL);
    assert_ok(status);
    assert_int_equal(blocks, 5);
}

TEST(a_stop_in_the_middle_of_a_load_loses_nothing)
{
    fill_for_restart();
    restart_slowly();
    put_durably((context){1, 2});
    close_store();
    speed_up();
    reopen(options_of(0));
    assert_int_equal(metric("disk_blocks"), FOUND_CONTEXTS * FOUND_BLOCKS + 2);
    for (uint32_t id = 0; id < FOUND_CONTEXTS; id++)
        expect_tiny(id, FOUND_BLOCKS, 0);
}

TEST(a_block_that_is_put_before_it_is_loaded_ends_with_one_copy)
{
    fill_for_restart();
    restart_slowly();
    put_tiny(LAST, FOUND_BLOCKS);
    assert_ok(hx_store_flush(store, SOON));
    uint64_t admitted_bytes = metric("disk_admitted_bytes");
    put_tiny(LAST - 1, FOUND_BLOCKS); /* written, but not synced */
    for (int64_t deadline_ns = SOON; metric("disk_admitted_bytes") == admitted_bytes; usleep(1000))
        assert_true(hx_now_ns() < deadline_ns);
    finish_loading();
    assert_int_equal(metric("disk_blocks"), FOUND_CONTEXTS * FOUND_BLOCKS);
    put_tiny_as(LAST - 1, FOUND_BLOCKS, 0, "kept");
    assert_ok(delete_tiny(LAST, FOUND_BLOCKS, SOON));
    reopen(options_of(0));
    assert_int_equal(cached_tiny(LAST, FOUND_BLOCKS), 0);
    assert_int_equal(metric("disk_blocks"), LAST * FOUND_BLOCKS);
    expect_tiny(LAST - 1, FOUND_BLOCKS, 0);
}

TEST(reading_a_new_copy_does_not_vouch_for_the_one_that_the_load_finds)
{
    fill_for_restart();
    restart_slowly();
    put_tiny(LAST, 1); /* written, but not synced */
    for (int64_t deadline_ns = SOON; !metric("disk_admitted_bytes"); usleep(1000))
        assert_true(hx_now_ns() < deadline_ns);
    hx_store_evict_all(store, HX_DRAM);
    hx_chain *chain = tiny_chain(LAST, 1);
    hx_load *load = NULL;
    hx_lock_acquire(&store->lock);
    hx_status status = hx_load_add(&load, &(hx_alloc_request){chain, 0, .tier = HX_DRAM}, HX_DISK);
    hx_lock_release(&store->lock);
    assert_ok(status);
    finish_loading();
    hx_lock_acquire(&store->lock);
    hx_load_start(load);
    hx_lock_release(&store->lock);
    assert_ok(hx_store_flush(store, SOON));
    assert_false(hx_chain_is_durable(chain, false)); /* a power cut may have torn the found copy */
    hx_chain_free(chain);
    put_tiny_as(LAST, 1, 0, "kept");
}

TEST(a_namespace_that_is_deleted_before_it_is_loaded_stays_empty)
{
    fill_for_restart();
    for (int stops_early = 0; stops_early < 2; stops_early++) {
        restart_slowly();
        assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, "tiny", SOON));
        create_tiny();
        put_tiny_as(LAST, 2, 7, NULL);
        if (!stops_early)
            finish_loading();
        close_store();
        speed_up();
        reopen(options_of(0));
        assert_int_equal(metric("disk_blocks"), 2);
        expect_tiny(LAST, 2, 7);
        assert_ok(delete_tiny(LAST, 2, SOON));
        for (uint32_t id = 0; id < FOUND_CONTEXTS; id++)
            put_tiny(id, FOUND_BLOCKS);
    }
}

TEST(a_parent_that_is_younger_on_disk_is_loaded_before_its_children)
{
    enum { BLOCKS = 3 * HX_MAX_SEGMENT_SLOTS };
    reopen(options_of(0));
    create_tiny();
    put_tiny(1, BLOCKS);
    assert_ok(hx_store_flush(store, SOON));
    assert_ok(delete_tiny(1, 10, SOON));
    put_tiny(1, 10);
    reopen(options_of(0));
    hx_chain *chain = tiny_chain(1, BLOCKS);
    hx_lock_acquire(&store->lock);
    size_t linked = 0;
    for (size_t depth = 0; depth < BLOCKS; depth++)
        linked += !hx_chain_block(chain, depth)->on_disk.orphan;
    hx_lock_release(&store->lock);
    hx_chain_free(chain);
    assert_int_equal(linked, BLOCKS);
}

/* ---- Long loops */

TEST(a_namespace_that_is_made_again_sees_none_of_the_blocks_that_are_still_going)
{
    enum { CONTEXTS = 300, BLOCKS = 1000 };
    reopen((hx_store_options){.dram_bytes = 64 * HX_MIB});
    create_tiny();
    for (uint32_t id = 0; id < CONTEXTS; id++)
        put_tiny(id, BLOCKS);
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, "tiny", SOON));
    create_tiny();
    for (uint32_t id = CONTEXTS - 1; id >= CONTEXTS - 10; id--) { /* the last to go */
        assert_int_equal(cached_tiny(id, BLOCKS), 0);
        put_tiny_as(id, BLOCKS, 1, NULL);
    }
    for (int64_t deadline_ns = SOON; metric("deleted_blocks"); usleep(1000))
        assert_true(hx_now_ns() < deadline_ns);
    assert_int_equal(metric("blocks"), 10 * BLOCKS);
    for (uint32_t id = CONTEXTS - 10; id < CONTEXTS; id++)
        expect_tiny(id, BLOCKS, 1);
    hx_store_evict_all(store, HX_DRAM);
    assert_int_equal(metric("blocks"), 0);
}

TEST(a_put_that_outlives_its_namespace_leaves_the_next_ones_blocks_alone)
{
    reopen(options_of(0));
    create_tiny();
    hx_chain *old = tiny_chain(1, 1);
    hx_put *writing = start_put(old);
    assert_ok(hx_put_append(writing, (uint32_t[8]){1}, 32));
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, "tiny", SOON));
    create_tiny();
    put_tiny_as(1, 1, 1, NULL);
    assert_ok(hx_store_flush(store, SOON));
    hx_store_evict_all(store, HX_DRAM);
    hx_lock_acquire(&store->lock);
    hx_block_mark_unreadable(hx_index_find(store->index, &old->prefix.keys[1])); /* so that it wants bytes */
    hx_lock_release(&store->lock);
    hx_status status = hx_put_append(writing, (uint32_t[8]){0}, 32);
    hx_put_abort(writing);
    hx_chain_free(old);
    expect_tiny(1, 1, 1);
    assert_int_equal(status, HX_NOT_FOUND);
}

TEST(a_delete_leaves_the_blocks_that_were_pinned_after_its_check)
{
    reopen(options_of(0));
    create_tiny();
    put_tiny(1, 8);
    put_tiny_as(1, 5, 0, "kept");
    hx_chain *chain = tiny_chain(1, 8);
    size_t deleted;
    hx_lock_acquire(&store->lock);
    hx_status status = hx_delete_blocks(
        store->transfers, &(hx_delete_set){chain->space, chain->prefix.keys + 1, {0, 8}}, false, SOON, &deleted);
    hx_lock_release(&store->lock);
    hx_chain_free(chain);
    assert_ok(status);
    assert_int_equal(deleted, 3);
    expect_tiny(1, 5, 0);
}

static bool has_draft(void)
{
    return access(data_file(HX_CATALOG_FILE ".new").text, F_OK) == 0;
}

/* Each change is one flush, and so one part of the draft. It stops after every count of them in turn. */
TEST(a_catalog_that_is_rewritten_in_parts_has_every_change)
{
    enum { CONTEXTS = 13000 };
    static bool deleted[CONTEXTS];
    reopen(options_of(0));
    create_tiny();
    for (uint32_t id = 0; id < CONTEXTS; id++)
        put_tiny(id, 1);
    uint32_t changes = 0, parts = 0;
    for (bool finished = false; !finished; parts++) {
        close_store();
        FILE *catalog = fopen(data_file(HX_CATALOG_FILE).text, "a");
        assert_true(catalog && fputs("a torn end", catalog) >= 0 && fclose(catalog) == 0);
        reopen(options_of(1));
        assert_ok(hx_store_await_loaded(store, SOON));
        assert_true(has_draft());
        for (uint32_t i = 0; i < parts; i++, changes++) { /* behind the cursor and ahead of it */
            uint32_t id = changes % 2 ? changes : CONTEXTS - 1 - changes - 1;
            assert_ok(delete_tiny(id, 1, SOON));
            deleted[id] = true;
        }
        finished = !has_draft();
        reopen(options_of(0));
        for (uint32_t id = 0; id < CONTEXTS; id++)
            assert_int_equal(cached_tiny(id, 1), !deleted[id]);
    }
    assert_true(parts > 2);
}

/* Every context is a child of the root, and some go while the replay is among them. */
TEST(a_replay_of_events_misses_no_child)
{
    enum { CONTEXTS = 3000 };
    static hx_changes changes;
    reopen((hx_store_options){
        .dram_bytes = HX_MIB, .event_log_count = 1, .event_logs = &(hx_event_log_name){.name = "tiny"}});
    create_tiny();
    for (uint32_t id = 0; id < CONTEXTS; id++)
        put_tiny(id, 2);
    hx_event_log *log = hx_store_event_log(store, 0);
    while (hx_event_log_take(log, &changes))
        continue;
    hx_event_log_restart(log);
    int told[CONTEXTS] = {0};
    for (uint32_t round = 0, more = true; more || round < 8; round++) {
        for (uint32_t id = round; round < 4 && id < CONTEXTS; id += 16)
            assert_ok(delete_tiny(id, 2, SOON));
        more = hx_event_log_take(log, &changes);
        for (size_t i = 0; i < changes.count; i++) {
            int *blocks = &told[changes.tokens[i]];
            assert_int_equal(*blocks, !changes.items[i].is_first + !changes.items[i].gained);
            *blocks += changes.items[i].gained ? 1 : -1;
        }
    }
    for (uint32_t id = 0; id < CONTEXTS; id++)
        assert_int_equal(told[id], id % 16 < 4 ? 0 : 2);
}

/* ---- Keys and sizes */

TEST(keys_that_differ_only_in_the_last_indexed_byte_are_apart)
{
    reopen((hx_store_options){.dram_bytes = HX_MIB});
    create_tiny();
    put_tiny(1, 1);
    hx_chain *chain = tiny_chain(1, 1);
    assert_int_equal(hx_chain_lookup(chain).blocks, 1);
    chain->prefix.keys[1].bytes[23] ^= 1;
    assert_int_equal(hx_chain_lookup(chain).blocks, 0);
    hx_chain_free(chain);
}

static uint64_t size_for(uint64_t dram_bytes, uint64_t disk_bytes, uint64_t host_bytes)
{
    hx_store_options options = {.dram_bytes = dram_bytes, .disk_bytes = disk_bytes};
    assert_ok(hx_index_choose_size(&options, host_bytes - dram_bytes, host_bytes));
    return options.max_blocks;
}

TEST(the_index_is_sized_by_the_budgets_and_the_host)
{
    assert_true(size_for(1900 * HX_GIB, 240000 * HX_GIB, 2048 * HX_GIB) > 300000000);
    assert_int_equal(size_for(HX_GIB, HX_GIB, 64 * HX_GIB), 1 << 22);
    assert_true(size_for(256 * HX_MIB, 1000 * HX_GIB, 512 * HX_MIB) * HX_INDEX_BYTES_A_BLOCK <= 128 * HX_MIB);
    hx_store_options options = {.max_blocks = 1000000000};
    assert_int_equal(hx_index_choose_size(&options, 8 * HX_GIB, 16 * HX_GIB), HX_INVALID);
    assert_non_null(strstr(hx_last_error(), "--max-blocks"));
}

TEST(a_smaller_index_keeps_named_contexts_or_refuses_to_start)
{
    fill_for_restart();
    put_tiny_as(FOUND_CONTEXTS, 300, 0, "kept");
    close_store();
    hx_store_options options = options_of(0);
    options.data_dirs[0] = data_dir.text;
    options.max_blocks = 399;
    assert_int_equal(hx_store_open(&options, &store), HX_NO_SPACE);
    assert_non_null(strstr(hx_last_error(), "--max-blocks must be at least 400"));
    options.max_blocks = 400;
    reopen(options);
    assert_int_equal(metric("blocks"), 400);
    expect_tiny(FOUND_CONTEXTS, 300, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        DRIVE_TEST(deletes_and_named_contexts_wait_for_the_load),
        DRIVE_TEST(a_named_chain_from_before_the_restart_is_read_only_once_it_is_loaded),
        DRIVE_TEST(a_stop_in_the_middle_of_a_load_loses_nothing),
        DRIVE_TEST(a_block_that_is_put_before_it_is_loaded_ends_with_one_copy),
        DRIVE_TEST(reading_a_new_copy_does_not_vouch_for_the_one_that_the_load_finds),
        DRIVE_TEST(a_namespace_that_is_deleted_before_it_is_loaded_stays_empty),
        DRIVE_TEST(a_parent_that_is_younger_on_disk_is_loaded_before_its_children),
        DRIVE_TEST(a_namespace_that_is_made_again_sees_none_of_the_blocks_that_are_still_going),
        DRIVE_TEST(a_put_that_outlives_its_namespace_leaves_the_next_ones_blocks_alone),
        DRIVE_TEST(a_delete_leaves_the_blocks_that_were_pinned_after_its_check),
        DRIVE_TEST(a_catalog_that_is_rewritten_in_parts_has_every_change),
        DRIVE_TEST(a_replay_of_events_misses_no_child),
        DRIVE_TEST(keys_that_differ_only_in_the_last_indexed_byte_are_apart),
        DRIVE_TEST(the_index_is_sized_by_the_budgets_and_the_host),
        DRIVE_TEST(a_smaller_index_keeps_named_contexts_or_refuses_to_start)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
