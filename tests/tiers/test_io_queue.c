#include "base/arith.h"
#include "tests/support/check.h"
#include "tiers/file/io_queue.h"

static hx_io_queue queue;
static hx_io_request requests[64];
static size_t flying;
static char memory[64 * HX_MIB];

static void add(hx_operation operation, const hx_piece *pieces, size_t count)
{
    hx_io_queue_add(&queue, hx_io_transfer_create(operation, pieces, count, NULL, NULL));
}

/* Issues all that may go, and returns the bytes in flight of one kind. */
static size_t issue(int64_t now_ns, hx_operation operation)
{
    while (hx_io_queue_next(&queue, now_ns, &requests[flying]))
        assert_true(++flying < HX_COUNT(requests));
    return queue.bytes_in_flight[operation];
}

static void land_all(void)
{
    while (flying--)
        if (hx_io_queue_end(&queue, &requests[flying], HX_OK))
            free(requests[flying].transfer);
    flying = 0;
}

TEST(pieces_that_follow_each_other_on_the_drive_are_one_request)
{
    const hx_piece pieces[] = {
        {memory + 65536, 0, 4096}, {memory, 4096, 4096}, {memory + 4096, 8192, 4096}, {memory + 8192, 20480, 4096}};
    hx_io_queue_init(&queue);
    add(HX_READ, pieces, HX_COUNT(pieces));
    issue(0, HX_READ);
    assert_int_equal(flying, 2);
    assert_int_equal(requests[0].count, 2);
    assert_false(hx_io_request_advance(&requests[0], 5000));
    assert_int_equal(requests[0].offset, 5000);
    assert_ptr_equal(requests[0].vectors[requests[0].first].iov_base, memory + 904);
    assert_true(hx_io_request_advance(&requests[0], 7288));
    land_all();
}

TEST(writes_give_way_to_reads_and_neither_starves)
{
    hx_io_queue_init(&queue);
    add(HX_READ_FOR_WRITE, &(hx_piece){memory, 0, HX_MIB}, 1);
    issue(0, HX_READ);
    land_all();
    add(HX_WRITE, &(hx_piece){memory, 0, sizeof memory}, 1);
    size_t alone = issue(0, HX_WRITE);
    assert_true(alone > 8 * HX_MIB);
    land_all();
    add(HX_READ, &(hx_piece){memory, 0, HX_MIB}, 1);
    assert_in_range(issue(0, HX_WRITE), 1, HX_MIB / 2);
    assert_int_equal(queue.bytes_in_flight[HX_READ], HX_MIB);
    land_all();
    assert_in_range(issue(1000000, HX_WRITE), 1, HX_MIB / 2); /* the next read is expected */
    add(HX_READ, &(hx_piece){memory, 0, 24 * HX_MIB}, 1);
    assert_in_range(issue(1000000, HX_WRITE), 4 * HX_MIB, 8 * HX_MIB);
    land_all();
    assert_int_equal(issue(INT64_MAX, HX_WRITE), alone);
    do
        land_all();
    while (issue(INT64_MAX, HX_WRITE));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(pieces_that_follow_each_other_on_the_drive_are_one_request),
                                       cmocka_unit_test(writes_give_way_to_reads_and_neither_starves)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
