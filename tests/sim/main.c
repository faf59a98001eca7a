/* simulator                      a few seeds and sweeps
 * simulator seeds FIRST COUNT    lives that each end in one crash or stop
 * simulator sweep FIRST COUNT N  lives whose power is cut at every Nth step */
#include "base/arith.h"
#include "base/log.h"
#include "tests/sim/sim.h"
#include "tests/support/faulty_io.h"
#include "tests/support/io_record.h"

#include <stdio.h>
#include <unistd.h>

enum { LIVES = 2, MAX_CALLS = 60 };
enum { HARMLESS = 1 << IO_DELAY | 1 << IO_SHORT };

/* The promises that stood when the recording had that length. */
typedef struct moment {
    size_t steps;
    model promised;
} moment;

typedef struct seed_range {
    uint64_t first, count;
} seed_range;

simulation sim;
static moment moments[MAX_CALLS + 3];
static size_t moment_count;
static seed_range seeds = {1, 40}, sweeps = {1, 3};
static size_t sweep_stride = 23;
static uint64_t current_seed;
/* The seed's calls so far, shown if it fails, since threads may keep it from failing again. */
static struct {
    FILE *file;
    char *text;
    size_t size;
} story;
static struct {
    uint64_t crashes, evicted_blocks, compacted_bytes, corrupt_blocks, disk_errors;
} totals;

void say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(story.file, "%5zu ", io_record_length());
    vfprintf(story.file, format, arguments);
    fputc('\n', story.file);
    va_end(arguments);
}

/* The length first: an eviction is counted before it is written. */
static void mark(void)
{
    size_t steps = io_record_length();
    if (store)
        observe();
    moments[moment_count++] = (moment){steps, promised};
}

static unsigned choose_weather(void)
{
    static const unsigned kinds[] = {0,
                                     0,
                                     0,
                                     1 << IO_WRITE_ERROR,
                                     1 << IO_SYNC_ERROR,
                                     1 << IO_WRITE_ERROR | 1 << IO_SYNC_ERROR,
                                     1 << IO_READ_ERROR,
                                     1 << IO_READ_FLIP};
    unsigned mishaps = choose(1 << IO_MISHAPS) & HARMLESS;
    mishaps |= kinds[choose(HX_COUNT(kinds))];
    return choose(24) ? mishaps : (1U << IO_MISHAPS) - 1;
}

static void live(void)
{
    unsigned weather = choose_weather();
    moment_count = 0;
    mark();
    choose_options();
    start_store(choose(4) ? 0 : weather);
    if (!has_suffered() && choose(2)) /* reading settles doubts, so not always */
        audit();
    mark();
    say("weather %#x", weather);
    set_weather(weather);
    for (size_t calls = MAX_CALLS / 2 + choose(MAX_CALLS / 2); calls > 0; calls--) {
        act();
        mark();
    }
    totals.evicted_blocks += metric("disk_evicted_blocks");
    totals.compacted_bytes += metric("disk_compacted_bytes");
    totals.corrupt_blocks += metric("corrupt_blocks");
    totals.disk_errors += metric("disk_errors");
    stop_store();
    mark();
}

static void crash(size_t steps, uint64_t seed)
{
    size_t next = 1;
    while (next + 1 < moment_count && moments[next].steps <= steps)
        next++;
    say("%s at step %zu", seed == IO_KEEP_ALL ? "kill" : "power cut", steps);
    promised = model_between(&moments[next - 1].promised, &moments[next].promised);
    io_record_cut_power(steps, seed);
    totals.crashes++;
}

/* RocksDB's files are otherwise those of the end of the life, whatever step the others are at. */
static void lose_index(void)
{
    for (size_t i = 0; sim.options.data_dirs[i]; i++) {
        hx_path path;
        assert_ok(hx_path_format(&path, "%s/index.rocksdb", sim.options.data_dirs[i]));
        assert_ok(hx_dir_remove(path.text));
    }
}

static void end_life(void)
{
    size_t first = moments[0].steps, span = io_record_length() - first, how = choose(5);
    size_t steps = first + span - span * HX_MIN(choose(1000), 999) / 1000 / (1 + choose(3));
    uint64_t seed = test_random(&sim.random) | 1;
    if (how == 0) {
        io_record_resume(io_record_length());
    } else if (how == 1) {
        crash(steps, IO_KEEP_ALL);
        io_record_resume(steps);
    } else {
        crash(steps, seed);
        io_record_start(sim.root.text);
    }
    if (!choose(3))
        lose_index();
}

static void restart_and_audit(void)
{
    start_store(0);
    audit();
    stop_store();
}

static void begin(uint64_t seed)
{
    current_seed = seed;
    sim = (simulation){.random = seed, .root = sim.root};
    rewind(story.file);
    io_seed = test_random(&sim.random);
    io_mishaps[IO_WRITE_FLIP] = 0;
    io_record_stop();
    assert_ok(hx_dir_remove(sim.root.text));
    assert_ok(hx_dir_create(sim.root.text, 0700));
    io_record_start(sim.root.text);
    choose_contexts(&sim.random);
    model_reset();
}

TEST(every_seed_keeps_every_promise)
{
    for (uint64_t seed = seeds.first; seed < seeds.first + seeds.count; seed++) {
        begin(seed);
        for (size_t life = 0; life < LIVES; life++) {
            live();
            end_life();
        }
        restart_and_audit();
    }
    current_seed = 0;
}

TEST(so_does_a_power_cut_at_every_nth_step)
{
    for (uint64_t seed = sweeps.first; seed < sweeps.first + sweeps.count; seed++) {
        begin(seed);
        live();
        io_record_resume(io_record_length());
        live();
        hx_store_options options = sim.options;
        for (size_t steps = moments[0].steps + seed % sweep_stride; steps <= io_record_length();
             steps += sweep_stride) {
            sim.options = options;
            crash(steps, seed << 32 | steps);
            restart_and_audit();
        }
    }
    current_seed = 0;
}

static int name_failure(void **state)
{
    (void)state;
    fflush(story.file);
    if (current_seed)
        fprintf(stderr, "%.*sfailed at seed %zu\n", (int)story.size, story.text, (size_t)current_seed);
    if (!store)
        return 0;
    /* It may hold leases, and so cannot be closed. */
    (void)hx_dir_remove(sim.root.text);
    _exit(1);
}

static bool read_arguments(int count, char **arguments)
{
    if (count == 1)
        return true;
    if (count < 4)
        return false;
    seed_range given = {strtoull(arguments[2], NULL, 10), strtoull(arguments[3], NULL, 10)};
    bool sweep = count == 5 && !strcmp(arguments[1], "sweep");
    seeds = sweep ? (seed_range){0} : given;
    sweeps = sweep ? given : (seed_range){0};
    sweep_stride = sweep ? strtoull(arguments[4], NULL, 10) : 1;
    return given.first && given.count && sweep_stride && (sweep || (count == 4 && !strcmp(arguments[1], "seeds")));
}

int main(int count, char **arguments)
{
    if (!read_arguments(count, arguments)) {
        fprintf(stderr, "usage: simulator [seeds FIRST COUNT | sweep FIRST COUNT N], with numbers from 1\n");
        return 2;
    }
    /* In memory if it can be, where RocksDB's syncs cost nothing. */
    if (hx_path_format(&sim.root, "%s/helixkv-sim-XXXXXX", access("/dev/shm", W_OK) ? "." : "/dev/shm") != HX_OK ||
        !mkdtemp(sim.root.text))
        return 1;
    hx_log_set_level(HX_LOG_ERROR);
    story.file = open_memstream(&story.text, &story.size);
    const struct CMUnitTest tests[] = {cmocka_unit_test_teardown(every_seed_keeps_every_promise, name_failure),
                                       cmocka_unit_test_teardown(so_does_a_power_cut_at_every_nth_step, name_failure)};
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    printf("%zu crashes, %zu blocks evicted, %zu KiB compacted, %zu blocks found damaged, %zu disk errors\n",
           (size_t)totals.crashes, (size_t)totals.evicted_blocks, (size_t)(totals.compacted_bytes / HX_KIB),
           (size_t)totals.corrupt_blocks, (size_t)totals.disk_errors);
    io_record_free();
    fclose(story.file);
    free(story.text);
    return hx_dir_remove(sim.root.text) != HX_OK || failed;
}
