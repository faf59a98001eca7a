#include "base/wait_queue.h"
#include "base/wakeup.h"
#include "tests/support/check.h"

#include <sched.h>
#include <unistd.h>

static hx_lock lock = HX_LOCK_INIT;
static int visits;

static void *visit(void *unused)
{
    hx_lock_acquire(&lock);
    visits++;
    hx_lock_release(&lock);
    return unused;
}

TEST(a_pause_lets_in_all_who_were_waiting)
{
    enum { WAITERS = 3, ROUNDS = 20 };
    for (int round = 1; round <= ROUNDS; round++) {
        pthread_t threads[WAITERS];
        hx_lock_acquire(&lock);
        uint64_t arrivals = lock.arrivals;
        for (int i = 0; i < WAITERS; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, visit, NULL), 0);
        while (lock.arrivals < arrivals + WAITERS)
            sched_yield();
        hx_lock_pause(&lock);
        int seen = visits;
        hx_lock_release(&lock);
        for (int i = 0; i < WAITERS; i++)
            pthread_join(threads[i], NULL);
        assert_int_equal(seen, round * WAITERS);
    }
}

static void keep_site(void *sites, const char *site, int64_t wall_ns, int64_t cpu_ns)
{
    (void)wall_ns, (void)cpu_ns;
    *(const char **)sites = site;
}

TEST(a_hold_ends_at_a_sleep_or_a_yield)
{
    const char *site;
    hx_lock_set_profiler(&lock, (hx_lock_profiler){keep_site, &site});
    uint64_t holds = lock.counters.holds, held_ns = lock.counters.held_ns;
    int64_t start_ns = hx_now_ns(), deadline_ns = hx_deadline_in_ms(200);
    hx_lock_acquire(&lock);
    hx_wait_queue_wait(&(hx_wait_queue){0}, &lock, deadline_ns);
    while (!hx_lock_yield(&lock))
        continue;
    hx_lock_release(&lock);
    assert_int_equal(lock.counters.holds, holds + 3);
    assert_in_range(lock.counters.held_ns - held_ns, 1, hx_now_ns() - start_ns);
    assert_string_equal(site, __func__);
    hx_lock_set_profiler(&lock, (hx_lock_profiler){0});
}

TEST(a_wakeup_waits_for_the_last_lock)
{
    hx_lock inner = HX_LOCK_INIT;
    hx_wakeup wakeup;
    hx_wakeup_init(&wakeup);
    hx_lock_acquire(&lock);
    hx_lock_acquire(&inner);
    hx_wakeup_send(&wakeup);
    hx_lock_release(&inner);
    assert_false(wakeup.posted);
    hx_lock_release(&lock);
    assert_true(wakeup.posted);
    assert_true(hx_wakeup_await(&wakeup, 0));
}

static void *sleep_briefly(void *queue)
{
    hx_lock_acquire(&lock);
    while (!visits)
        hx_wait_queue_wait(queue, &lock, hx_deadline_in_ms(5));
    hx_lock_release(&lock);
    return NULL;
}

/* If it kept its lock while it waited for its wake-up, this would hang. */
TEST(a_sleeper_that_is_woken_late_lets_its_waker_in)
{
    hx_lock outer = HX_LOCK_INIT;
    hx_wait_queue queue = {0};
    pthread_t sleeper;
    visits = 0;
    assert_int_equal(pthread_create(&sleeper, NULL, sleep_briefly, &queue), 0);
    hx_lock_acquire(&outer);
    for (bool woken = false; !woken; sched_yield()) {
        hx_lock_acquire(&lock);
        visits = woken = hx_wait_queue_wake_one(&queue);
        hx_lock_release(&lock);
    }
    usleep(100000);
    hx_lock_acquire(&lock);
    assert_null(queue.first);
    hx_lock_release(&lock);
    hx_lock_release(&outer);
    pthread_join(sleeper, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_pause_lets_in_all_who_were_waiting),
                                       cmocka_unit_test(a_hold_ends_at_a_sleep_or_a_yield),
                                       cmocka_unit_test(a_wakeup_waits_for_the_last_lock),
                                       cmocka_unit_test(a_sleeper_that_is_woken_late_lets_its_waker_in)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
