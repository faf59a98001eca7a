#include "tests/support/check.h"
#include "tiers/extents.h"

enum { UNIT = 64, UNITS = 1000, SLOTS = 60 };

static void mark(bool *taken, const hx_extent *extent, bool value)
{
    for (size_t unit = extent->offset / UNIT; unit < (extent->offset + extent->bytes) / UNIT; unit++) {
        require(unit < UNITS && taken[unit] != value, "extents overlap at unit %zu", unit);
        taken[unit] = value;
    }
}

TEST(extents_never_overlap_and_join_again)
{
    hx_extents extents;
    hx_extent *held[SLOTS] = {0};
    bool taken[UNITS] = {false};
    uint64_t seed = 1;
    assert_ok(hx_extents_init(&extents, UNITS * UNIT + 7, UNIT));
    for (size_t step = 0; step < 20000 + SLOTS; step++) {
        hx_extent **slot = &held[step < 20000 ? test_random(&seed) % SLOTS : step - 20000];
        uint64_t bytes = 1 + test_random(&seed) % 4000;
        if (*slot) {
            mark(taken, *slot, false);
            hx_extents_give_back(&extents, *slot);
            *slot = NULL;
        } else if (step < 20000 && (*slot = hx_extents_take(&extents, bytes))) {
            assert_in_range((*slot)->bytes, bytes, bytes + UNIT - 1);
            mark(taken, *slot, true);
        }
    }
    assert_int_equal(extents.used_bytes, 0);
    assert_non_null(hx_extents_take(&extents, (uint64_t)UNITS * UNIT));
    assert_null(hx_extents_take(&extents, 1));
    hx_extents_destroy(&extents);
}

TEST(recovery_takes_only_sound_ranges_and_leaves_the_gaps_free)
{
    hx_extents extents;
    assert_ok(hx_extents_init(&extents, 1024, UNIT));
    assert_non_null(hx_extents_take_at(&extents, 128, 256));
    assert_null(hx_extents_take_at(&extents, 320, 128));
    assert_null(hx_extents_take_at(&extents, 400, 64));
    assert_null(hx_extents_take_at(&extents, 960, 128));
    assert_non_null(hx_extents_take_at(&extents, 384, 640));
    assert_null(hx_extents_take(&extents, 129));
    assert_non_null(hx_extents_take(&extents, 128));
    hx_extents_destroy(&extents);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(extents_never_overlap_and_join_again),
                                       cmocka_unit_test(recovery_takes_only_sound_ranges_and_leaves_the_gaps_free)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
