/* Timed pins: what they keep and for how long, their limits, and that deletes ignore them. */
#include "kvstore/context.h"
#include "kvstore/timed_pins.h"
#include "tests/support/test_store.h"

#include <unistd.h>

enum { HOUR_MS = 3600 * 1000 };
static const hx_store_options ON_DISK = {.dram_bytes = 2 * HX_MIB, .disk_bytes = 8 * HX_MIB};
static hx_timed_pins *pins;

static void open_pins(hx_store_options options)
{
    reopen(options);
    assert_ok(hx_timed_pins_open(store, &pins));
}

static hx_status pin(context which, int64_t ttl_ms)
{
    hx_chain *chain = chain_of(which);
    hx_status status = hx_timed_pins_add(pins, chain, ttl_ms);
    hx_chain_free(chain);
    return status;
}

static void churn(void)
{
    static uint32_t id = 1000;
    for (int i = 0; i < 20; i++)
        put_durably((context){id++, 40});
    hx_store_evict_all(store, HX_DRAM);
}

TEST(a_pin_outlasts_pressure_and_its_blocks_outlast_it)
{
    context kept = {1, 20}, plain = {2, 20}, brief = {3, 10};
    hx_store_options by_age = ON_DISK;
    by_age.lru = true;
    open_pins(by_age);
    assert_ok(pin(kept, HOUR_MS));
    put_durably(kept);
    put_durably(plain);
    churn();
    assert_int_equal(get(kept), 20);
    assert_int_equal(cached(plain), 0);

    put_durably(brief);
    assert_ok(pin(brief, 1));
    for (int64_t deadline_ns = SOON; metric("disk_pinned_bytes") != 20 * (uint64_t)BLOCK_BYTES; usleep(1000))
        assert_true(hx_now_ns() < deadline_ns);
    assert_int_equal(get(brief), 10);
    hx_timed_pins_close(pins);
    assert_int_equal(metric("disk_pinned_bytes"), 0);
}

TEST(without_a_disk_pins_take_an_eighth_of_dram_and_a_longer_prompt_takes_only_its_new_blocks)
{
    enum { MOST = 2 * HX_MIB / 8 / BLOCK_BYTES };
    context first = {1, MOST / 2}, longer = {1, MOST};
    open_pins((hx_store_options){.dram_bytes = 2 * HX_MIB});
    put(longer);
    for (int i = 0; i < 10000; i++) /* more than there may be pins */
        assert_ok(pin(first, HOUR_MS));
    assert_ok(pin(longer, HOUR_MS));
    assert_int_equal(pin((context){2, 1}, HOUR_MS), HX_NO_SPACE);
    hx_store_evict_all(store, HX_DRAM);
    assert_int_equal(get(longer), MOST);
    hx_timed_pins_close(pins);
}

TEST(a_pin_stops_no_delete)
{
    context which = {1, 20};
    size_t deleted;
    open_pins(ON_DISK);
    assert_ok(pin(which, HOUR_MS));
    put_durably(which);
    assert_int_equal(delete_from(which, 5), 15);

    hx_context_options name = {"named", HX_DISK};
    assert_ok(try_put(which, (hx_put_options){.context = &name}, &(hx_put_result){0}));
    assert_ok(hx_context_delete(store, HX_DEFAULT_TENANT, "named", true, SOON, &deleted));
    assert_int_equal(deleted, 20);

    put_durably(which);
    assert_ok(hx_store_delete_namespace(store, HX_DEFAULT_TENANT, SPACE, SOON));
    assert_ok(hx_store_create_namespace(store, SPACE, &test_spec, SOON));
    assert_int_equal(cached(which), 0);
    put_durably(which);
    hx_timed_pins_close(pins);
    assert_int_equal(get(which), 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_pin_outlasts_pressure_and_its_blocks_outlast_it),
        STORE_TEST(without_a_disk_pins_take_an_eighth_of_dram_and_a_longer_prompt_takes_only_its_new_blocks),
        STORE_TEST(a_pin_stops_no_delete),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
