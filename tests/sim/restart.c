/* Opening, watching and closing the simulated store. */
#include "base/arith.h"
#include "tests/sim/peek.h"
#include "tests/sim/sim.h"
#include "tests/support/faulty_io.h"
#include "tests/support/io_record.h"

#include <unistd.h>

enum { MAX_DRIVES = 3 };

static hx_path drives[MAX_DRIVES];
static bool has_bad_header; /* without named contexts, a start takes a header that it cannot read for lost */
static bool was_loading;    /* when it was last observed */

/* A flipped write stays on the disk, so its count outlasts a restart. */
static bool may_be_damaged(void)
{
    return has_bad_header || io_mishaps[IO_READ_FLIP] || io_mishaps[IO_WRITE_FLIP];
}

bool has_suffered(void)
{
    return may_be_damaged() || io_mishaps[IO_READ_ERROR] || io_mishaps[IO_WRITE_ERROR] || io_mishaps[IO_SYNC_ERROR];
}

void set_weather(unsigned mishaps)
{
    static const unsigned chances[IO_MISHAPS] = {
        [IO_DELAY] = 100,     [IO_SHORT] = 150,    [IO_WRITE_ERROR] = 20, [IO_SYNC_ERROR] = 50,
        [IO_READ_ERROR] = 30, [IO_READ_FLIP] = 50, [IO_WRITE_FLIP] = 30};
    for (size_t i = 0; i < IO_MISHAPS; i++)
        io_chances[i] = mishaps >> i & 1 ? chances[i] : 0;
}

void observe(void)
{
    if (was_loading) {
        was_loading = metric("disk_unloaded_blocks") > 0;
        has_bad_header = io_mishaps[IO_READ_ERROR] >= 3;
    }
    /* Compaction copies without verifying, so it makes a flipped read last. */
    if (io_mishaps[IO_READ_FLIP] && (metric("disk_compacted_bytes") || sim.evictions == UINT64_MAX))
        io_mishaps[IO_WRITE_FLIP]++;
    uint64_t evictions = metric("disk_evicted_blocks");
    model_excuse((excuses){evictions != sim.evictions, may_be_damaged()});
    sim.evictions = evictions;
}

static size_t drive_count(void)
{
    size_t count = 0;
    while (sim.options.data_dirs[count])
        count++;
    return count;
}

/* Drives are only ever added. */
void choose_options(void)
{
    static const uint64_t dram_kib[] = {0, 160, 400, 2048}, drive_kib[] = {1024, 1024, 1280, 1792};
    size_t before = drive_count(), added = !choose(4), count = HX_MIN(HX_MAX(before, 1) + added, MAX_DRIVES);
    size_t first = choose(count);
    sim.options = (hx_store_options){.dram_bytes = dram_kib[choose(4)] * HX_KIB, .no_io_uring = true};
    sim.options.disk_bytes = count * drive_kib[choose(4)] * HX_KIB;
    sim.options.lru = choose(8); /* learning costs more than all else */
    sim.options.most_blocks_before_serving = choose(3) ? 0 : 1;
    sim.options.dirty_bytes = choose(4) ? 0 : 64 * HX_KIB;
    for (size_t i = 0; i < count; i++) {
        assert_ok(hx_path_format(&drives[i], "%s/drive%zu", sim.root.text, i));
        sim.options.data_dirs[(first + i) % count] = drives[i].text;
    }
}

static hx_status try_start(void)
{
    say("start: %zu drives, disk %zu KiB, dram %zu KiB", drive_count(), (size_t)(sim.options.disk_bytes / HX_KIB),
        (size_t)(sim.options.dram_bytes / HX_KIB));
    hx_status status = hx_store_open(&sim.options, &store);
    if (status != HX_OK)
        say("  failed: %s", hx_last_error());
    return status;
}

void start_store(unsigned mishaps)
{
    for (size_t i = 0; i < IO_MISHAPS; i++)
        io_mishaps[i] = i == IO_WRITE_FLIP ? io_mishaps[i] : 0;
    set_weather(mishaps);
    hx_status status = try_start();
    set_weather(0);
    has_bad_header = io_mishaps[IO_READ_ERROR] >= 3;
    bool retried = status != HX_OK; /* the first try may have evicted */
    if (retried && has_suffered()) {
        io_record_resume(io_record_length());
        status = try_start();
    }
    while (status == HX_NO_SPACE && strstr(hx_last_error(), "named contexts")) {
        sim.options.disk_bytes += HX_MIB / 2;
        status = try_start();
    }
    assert_ok(status);
    if (!promised.has_namespaces)
        assert_ok(create_namespaces());
    promised.has_namespaces = true;
    was_loading = sim.options.most_blocks_before_serving;
    sim.evictions = retried ? UINT64_MAX : 0;
    observe();
}

void stop_store(void)
{
    release_held_lease();
    hx_status status = hx_store_flush(store, SOON);
    require(status == HX_OK || (has_suffered() && status != HX_TIMEOUT), "%s", hx_last_error());
    peek_drop_lone_slices(store);
    /* A context that is pinned to DRAM may still be on its way there. */
    for (int64_t deadline_ns = SOON; metric("pinned_blocks"); usleep(100))
        require(hx_now_ns() < deadline_ns, "%zu blocks are still pinned", (size_t)metric("pinned_blocks"));
    observe();
    hx_store_close(store);
    store = NULL;
    set_weather(0);
}

void audit(void)
{
    bool served[BLOCKS] = {false};
    for (int which = 0; which < CONTEXTS; which++)
        read_context(which, served);
    observe();
    for (int which = 0; which < CONTEXTS; which++)
        check_kept(which, served);
    for (int i = 0; i < NAMES; i++)
        check_named_is_whole(i, check_name(i), served);
    for (size_t i = 0; i < drive_count() && !io_mishaps[IO_WRITE_FLIP]; i++) { /* a flip may forge a stamp */
        hx_path path;
        assert_ok(hx_path_format(&path, "%s/blocks.dat", drives[i].text));
        check_purged(path.text);
    }
}
