#include "tests/support/check.h"
#include "tiers/common/extents.h"

enum { UNIT = 64, UNITS = 1000, SLOTS = 60 };

typedef struct range {
    uint64_t offset, bytes;
} range;

static void mark(bool *taken, range held, bool value)
{
    for (size_t unit = held.offset / UNIT; unit * UNIT < held.offset + held.bytes; unit++) {
        require(unit < UNITS && taken[unit] != value, "extents overlap at unit %zu", unit);
        taken[unit] = value;
    }
}

static uint64_t largest_gap(const bool *taken)
{
    uint64_t largest = 0, gap = 0;
    for (size_t unit = 0; unit < UNITS; unit++) {
        gap = taken[unit] ? 0 : gap + UNIT;
        largest = gap > largest ? gap : largest;
    }
    return largest;
}

TEST(extents_never_overlap_and_join_again)
{
    hx_extents extents;
    range held[SLOTS] = {0};
    bool taken[UNITS] = {false};
    uint64_t seed = 1, offset;
    assert_ok(hx_extents_init(&extents, UNITS * UNIT + 7, UNIT));
    for (size_t step = 0; step < 20000 + SLOTS; step++) {
        range *slot = &held[step < 20000 ? test_random(&seed) % SLOTS : step - 20000];
        uint64_t bytes = 1 + test_random(&seed) % 4000;
        if (slot->bytes) {
            mark(taken, *slot, false);
            hx_extents_give_back(&extents, slot->offset, slot->bytes);
            slot->bytes = 0;
        } else if (step < 20000 && hx_extents_take(&extents, bytes, &offset)) {
            *slot = (range){offset, bytes};
            mark(taken, *slot, true);
        }
        assert_int_equal(hx_extents_largest(&extents), largest_gap(taken));
    }
    assert_int_equal(extents.used_bytes, 0);
    assert_true(hx_extents_take(&extents, (uint64_t)UNITS * UNIT, &offset));
    assert_false(hx_extents_take(&extents, 1, &offset));
    hx_extents_destroy(&extents);
}

TEST(recovery_takes_only_sound_ranges_and_leaves_the_gaps_free)
{
    hx_extents extents;
    uint64_t offset;
    assert_ok(hx_extents_init(&extents, 1024, UNIT));
    assert_true(hx_extents_take_at(&extents, 384, 576));
    assert_true(hx_extents_take_at(&extents, 128, 256));
    assert_false(hx_extents_take_at(&extents, 64, 128));
    assert_false(hx_extents_take_at(&extents, 320, 128));
    assert_false(hx_extents_take_at(&extents, 16, 64));
    assert_false(hx_extents_take_at(&extents, 960, 128));
    assert_int_equal(extents.used_bytes, 832);
    assert_false(hx_extents_take(&extents, 129, &offset));
    assert_true(hx_extents_take(&extents, 128, &offset));
    hx_extents_destroy(&extents);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(extents_never_overlap_and_join_again),
                                       cmocka_unit_test(recovery_takes_only_sound_ranges_and_leaves_the_gaps_free)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
