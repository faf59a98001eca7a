/* A store on several simulated drives: how work is spread over them, and that none holds up the others. */
#include "tests/support/test_store.h"
#include "tiers/simulated/simulated_drive.h"

enum { DRIVES = 4 };

static hx_drive_backend *drives[DRIVES];
static hx_path dirs[DRIVES];

static int setup(void **state)
{
    int failed = store_test_setup(state);
    for (size_t i = 0; i < DRIVES; i++)
        failed = failed || hx_path_format(&dirs[i], "%s%zu", data_dir.text, i) != HX_OK ||
                 hx_simulated_drive_create(&(hx_drive_model){0}, &drives[i]) != HX_OK;
    return failed;
}

static int teardown(void **state)
{
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_change(drives[i], &(hx_drive_model){0});
    int failed = store_test_teardown(state);
    for (size_t i = 0; i < DRIVES; i++)
        hx_simulated_drive_free(drives[i]);
    return failed;
}

static void open_on_drives(hx_store_options options)
{
    options.drives = drives;
    for (size_t i = 0; i < DRIVES; i++)
        options.data_dirs[i] = dirs[i].text;
    reopen(options);
}

static void simulated_drives_outlive_their_store(void **state)
{
    (void)state;
    hx_store_options options = {.dram_bytes = 8 * HX_MIB, .disk_bytes = 400000 * HX_GIB};
    open_on_drives(options);
    for (uint32_t id = 1; id <= 8; id++)
        put((context){id, 100});
    open_on_drives(options);
    for (uint32_t id = 1; id <= 8; id++)
        assert_int_equal(get((context){id, 100}), 100);
    assert_int_equal(metric("corrupt_blocks"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(simulated_drives_outlive_their_store, setup, teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
