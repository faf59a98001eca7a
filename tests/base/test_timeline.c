#include "base/clock.h"
#include "base/file.h"
#include "base/timeline.h"
#include "tests/support/check.h"

#include <jansson.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HEAD_EVENTS = 2 };
static char path[] = "/tmp/helixkv-timeline-XXXXXX";

static void add_spans(size_t count)
{
    for (size_t i = 0; i < count; i++)
        hx_timeline_add(&(hx_timeline_span){HX_STEP_TRACK, "step", hx_now_ns(), hx_now_ns(), {{"number", i}}});
}

static size_t spans_in_file(void)
{
    json_error_t error;
    json_t *whole = json_load_file(path, 0, &error);
    require(whole, "%s", error.text);
    size_t count = json_array_size(json_object_get(whole, "traceEvents"));
    json_decref(whole);
    return count - HEAD_EVENTS;
}

TEST(it_holds_what_came_between_opening_and_closing)
{
    add_spans(1);
    assert_ok(hx_timeline_open(path, UINT64_MAX));
    assert_int_equal(spans_in_file(), 0);
    add_spans(10000);
    hx_timeline_close();
    add_spans(1);
    assert_int_equal(spans_in_file(), 10000);
}

TEST(a_flood_leaves_a_whole_file_within_the_limit)
{
    enum { LIMIT_BYTES = 600000 };
    struct stat file;
    assert_ok(hx_timeline_open(path, LIMIT_BYTES));
    add_spans(300000);
    hx_timeline_close();
    assert_int_equal(stat(path, &file), 0);
    assert_in_range(file.st_size, LIMIT_BYTES / 2, LIMIT_BYTES);
    assert_true(spans_in_file() > 0);
}

int main(void)
{
    close(mkstemp(path));
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_holds_what_came_between_opening_and_closing),
                                       cmocka_unit_test(a_flood_leaves_a_whole_file_within_the_limit)};
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failures;
}
