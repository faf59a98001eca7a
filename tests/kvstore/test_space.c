/* How the disk's room and endurance are spent: holes, compaction, stripes and the write budget. */
#include "kvstore/drive_drop.h"
#include "kvstore/segment/write_budget.h"
#include "tests/support/test_store.h"

#include <stdio.h>

TEST(a_disk_of_mixed_lengths_and_hot_prefixes_stays_full_of_live_blocks)
{
    enum { DISK_MIB = 48, HOT = 60 };
    uint64_t seed = 1, live_sum = 0, samples = 0;
    reopen((hx_store_options){.dram_bytes = 4 * HX_MIB, .disk_bytes = DISK_MIB * HX_MIB});
    for (uint32_t id = 1; id <= 1500; id++) {
        size_t blocks = 3 + test_random(&seed) % (id % 4 ? 12 : 100);
        put((context){id, blocks, .family = 10000 + id % HOT, .shared = 2});
        assert_ok(hx_store_flush(store, SOON));
        live_sum += id > 500 ? metric("disk_live_bytes") : 0;
        samples += id > 500;
    }
    /* The catalog's share and the runs' headers take 5% at this block size. */
    assert_in_range(100 * live_sum / samples / (DISK_MIB * HX_MIB), 82, 95);
    assert_in_range(100 * metric("disk_written_bytes") / metric("disk_admitted_bytes"), 100, 125);
    assert_int_equal(metric("disk_live_bytes"), metric("disk_blocks") * BLOCK_BYTES);
    reopen((hx_store_options){.disk_bytes = DISK_MIB * HX_MIB});
    for (uint32_t id = 1; id <= 1500; id++)
        assert_true(get((context){id, 110, .family = 10000 + id % HOT, .shared = 2}) >= 2);
    assert_int_equal(metric("corrupt_blocks"), 0);
}

TEST(compaction_moves_the_middle_of_a_run_and_keeps_its_place_in_the_context)
{
    hx_store_options options = {.dram_bytes = 4 * HX_MIB, .disk_bytes = 8 * HX_MIB};
    reopen(options);
    for (uint32_t id = 1; id <= 40; id++) {
        put_durably((context){id, 30});
        delete_from((context){id, 30}, 6);
        delete_from((context){id, 4}, 2);
    }
    assert_true(metric("disk_compacted_bytes") > 0);
    close_store();
    assert_ok(hx_dir_remove(data_file("index.rocksdb").text));
    reopen(options);
    for (uint32_t id = 1; id <= 40; id++) {
        assert_int_equal(get((context){id, 30}), 2);
        put((context){id, 4});
        assert_int_equal(get((context){id, 30}), 6);
    }
}

static hx_path drives[4];

/* `order` names the directories by their digits. */
static hx_store_options striped(const char *order)
{
    hx_store_options options = {.dram_bytes = 4 * HX_MIB, .disk_bytes = strlen(order) * 8 * HX_MIB};
    for (size_t i = 0; order[i]; i++) {
        hx_path *path = &drives[order[i] - '0'];
        assert_ok(hx_path_format(path, "%s%c", data_dir.text, order[i]));
        options.data_dirs[i] = path->text;
    }
    return options;
}

static void assert_refused(const char *order, const char *cause)
{
    hx_store_options options = striped(order);
    hx_store *other;
    close_store();
    assert_fails(hx_store_open(&options, &other), HX_INVALID, cause);
}

TEST(stripes_hold_more_than_one_drive_and_open_in_any_order)
{
    context which = {1, 1500};
    reopen(striped("012"));
    assert_int_equal(put_durably(which), 1500);
    assert_refused("01", "one of 3 striped");
    assert_refused("123", "holds the catalog");
    assert_refused("0120", "one directory");
    reopen(striped("201"));
    assert_int_equal(get(which), 1500);
    assert_int_equal(hx_store_default_disk_bytes(striped("012").data_dirs), 24 * HX_MIB);
}

TEST(a_drive_may_be_added_or_replaced_but_stores_never_mix)
{
    reopen(striped("3"));
    put((context){9, 10});
    reopen(striped("0"));
    put((context){1, 100});
    assert_refused("03", "different stores");
    reopen(striped("10"));
    assert_int_equal(get((context){1, 100}), 100);
    for (size_t blocks = 30; blocks <= 300; blocks += 30) /* drives take turns only while they are equally busy */
        put_durably((context){2, blocks});
    assert_refused("02", "drive drop");
    assert_ok(hx_store_drop_lost(striped("0").data_dirs));
    reopen(striped("02"));
    assert_int_equal(get((context){1, 100}), 100);
    assert_in_range(cached((context){2, 300}), 0, 30);
    assert_in_range(metric("disk_blocks"), 220, 250);
    assert_int_equal(put_durably((context){2, 300}), 300);
    assert_int_equal(metric("corrupt_blocks"), 0);
    reopen(striped("3"));
    assert_int_equal(get((context){9, 10}), 10);
}

TEST(the_write_budget_refuses_cache_writes_and_outlasts_a_restart)
{
    hx_store_options options = {.dram_bytes = 8 * HX_MIB, .disk_bytes = 16 * HX_MIB, .daily_write_bytes = 16 * HX_MIB};
    reopen(options);
    for (uint32_t id = 1; id <= 20; id++) {
        assert_int_equal(put((context){id, 20}), 20);
        assert_ok(hx_store_flush(store, SOON));
    }
    assert_in_range(metric("disk_written_bytes"), HX_MIB, 2 * HX_MIB + 64 * HX_KIB);
    assert_int_equal(metric("disk_refused_blocks") + metric("disk_blocks"), 400);
    assert_int_equal(put_durably((context){100, 100}), 100);
    reopen(options);
    put((context){101, 5});
    assert_int_equal(metric("disk_refused_blocks"), 5);
}

TEST(the_write_budget_holds_over_any_day_and_goes_to_the_most_promising)
{
    enum { DAILY = 20000, OFFERS_A_DAY = 86400, DAYS = 3 };
    static uint64_t spent_by[DAYS * OFFERS_A_DAY];
    hx_write_budget budget;
    assert_ok(hx_write_budget_open(&budget, DAILY, data_dir.text));
    uint64_t seed = 1, spent = 0, best = 0, worst = 0;
    int64_t start_ns = hx_now_ns();
    for (int64_t second = 0; second < (int64_t)HX_COUNT(spent_by); second++) {
        uint64_t tenth = test_random(&seed) % 10;
        bool admitted = hx_write_budget_admits(&budget, start_ns + second * 1000000000, spent, 1, (float)(1 << tenth));
        spent_by[second] = spent += admitted;
        assert_true(spent - (second < OFFERS_A_DAY ? 0 : spent_by[second - OFFERS_A_DAY]) <= DAILY);
        best += admitted && tenth >= 7;
        worst += admitted && tenth < 7;
    }
    assert_true(spent > DAYS * DAILY * 85 / 100);
    assert_true(best > 20 * worst);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_disk_of_mixed_lengths_and_hot_prefixes_stays_full_of_live_blocks),
        STORE_TEST(compaction_moves_the_middle_of_a_run_and_keeps_its_place_in_the_context),
        STORE_TEST(stripes_hold_more_than_one_drive_and_open_in_any_order),
        STORE_TEST(a_drive_may_be_added_or_replaced_but_stores_never_mix),
        STORE_TEST(the_write_budget_refuses_cache_writes_and_outlasts_a_restart),
        STORE_TEST(the_write_budget_holds_over_any_day_and_goes_to_the_most_promising),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
