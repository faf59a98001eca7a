/* Fibers, and the wait queues that suspend them. */
#include "base/fiber.h"
#include "base/wait_queue.h"
#include "tests/support/check.h"

static hx_lock lock = HX_LOCK_INIT;
static hx_wait_queue queue;
static hx_fiber *fiber;
static int wakes, steps;
static int64_t until_ns;

static void count_wake(void *context __attribute__((unused)))
{
    wakes++;
}

static void create(hx_fiber_function *run, void *context)
{
    wakes = steps = 0;
    assert_ok(hx_fiber_create(run, count_wake, context, &fiber));
}

static void wake_queue(void)
{
    hx_lock_acquire(&lock);
    assert_true(hx_wait_queue_wake_one(&queue));
    hx_lock_release(&lock);
}

static void fail_and_wait(void *text_out)
{
    hx_error_set("the fiber's");
    hx_lock_acquire(&lock);
    steps += hx_wait_queue_wait(&queue, &lock, INT64_MAX);
    hx_lock_release(&lock);
    hx_error_save(text_out, HX_IO);
}

static void *resume_elsewhere(void *suspended_out)
{
    *(bool *)suspended_out = hx_fiber_resume(fiber, &until_ns);
    return NULL;
}

TEST(a_fiber_goes_on_on_another_thread_with_its_error_text)
{
    hx_error seen;
    create(fail_and_wait, &seen);
    hx_error_set("the thread's");
    assert_true(hx_fiber_resume(fiber, &until_ns));
    assert_string_equal(hx_last_error(), "the thread's");
    assert_true(until_ns == INT64_MAX && !wakes && !hx_fiber_self());
    wake_queue();
    assert_int_equal(wakes, 1);
    pthread_t thread;
    bool suspended = true;
    assert_int_equal(pthread_create(&thread, NULL, resume_elsewhere, &suspended), 0);
    pthread_join(thread, NULL);
    assert_true(!suspended && steps == 1);
    assert_string_equal(seen.text, "the fiber's");
    hx_fiber_free(fiber);
}

static void wait_three_ways(void *context)
{
    int64_t deadline_ns = *(int64_t *)context;
    hx_lock_acquire(&lock);
    while (hx_wait_queue_wait(&queue, &lock, deadline_ns))
        continue;
    steps += hx_wait_is_over(deadline_ns) && !hx_wait_is_over(INT64_MAX);
    steps += hx_wait_queue_wait(&queue, &lock, INT64_MAX);
    steps += hx_wait_queue_wait_uninterrupted(&queue, &lock, deadline_ns);
    hx_lock_release(&lock);
}

TEST(an_interrupt_ends_only_the_waits_that_have_a_deadline)
{
    int64_t deadline_ns = hx_deadline_in_ms(3600000);
    create(wait_three_ways, &deadline_ns);
    assert_true(hx_fiber_resume(fiber, &until_ns) && until_ns == deadline_ns && steps == 0);
    hx_fiber_interrupt(fiber);
    assert_int_equal(wakes, 1);
    assert_true(hx_fiber_resume(fiber, &until_ns) && until_ns == INT64_MAX && steps == 1);
    wake_queue();
    assert_true(hx_fiber_resume(fiber, &until_ns) && until_ns == deadline_ns && steps == 2);
    wake_queue();
    assert_true(!hx_fiber_resume(fiber, &until_ns) && steps == 3 && !queue.first);
    hx_fiber_free(fiber);
}

static void take_turn(void *long_lock)
{
    steps += hx_long_lock_acquire(long_lock, INT64_MAX);
    hx_long_lock_release(long_lock);
}

TEST(a_long_lock_suspends_those_who_want_it)
{
    hx_long_lock turn = {.lock = HX_LOCK_INIT};
    assert_true(hx_long_lock_acquire(&turn, 0));
    assert_false(hx_long_lock_acquire(&turn, 0));
    create(take_turn, &turn);
    assert_true(hx_fiber_resume(fiber, &until_ns) && !steps);
    hx_long_lock_release(&turn);
    assert_true(wakes == 1 && !hx_fiber_resume(fiber, &until_ns) && steps == 1);
    hx_fiber_free(fiber);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_fiber_goes_on_on_another_thread_with_its_error_text),
                                       cmocka_unit_test(an_interrupt_ends_only_the_waits_that_have_a_deadline),
                                       cmocka_unit_test(a_long_lock_suspends_those_who_want_it)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
