#include "gpu/host/threads/signal.h"

#include "base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SPIN_NS = 300000, POLLS_BETWEEN_YIELDS = 64, NS_PER_S = 1000000000 };

static bool reached(unsigned count, unsigned target)
{
    return count - target <= INT_MAX;
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* "yield" does not pause a core that has one thread */
#endif
}

void hx_signal_raise(hx_signal *signal)
{
    /* Sequentially consistent on both sides: either this sees the sleeper, or the sleeper sees the new count. */
    signal->count++;
    if (signal->sleepers)
        syscall(SYS_futex, &signal->count, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static bool spin_until(hx_signal *signal, unsigned target)
{
    for (int64_t end_ns = hx_now_ns() + SPIN_NS; hx_now_ns() < end_ns;) {
        for (int i = 0; i < POLLS_BETWEEN_YIELDS; i++) {
            if (reached(signal->count, target))
                return true;
            relax();
        }
        sched_yield(); /* with more threads than cores, the awaited one may need this core */
    }
    return false;
}

bool hx_signal_wait(hx_signal *signal, unsigned target, bool spin, int64_t deadline_ns)
{
    if (reached(signal->count, target) || (spin && spin_until(signal, target)))
        return true;
    struct timespec until = {.tv_sec = deadline_ns / NS_PER_S, .tv_nsec = deadline_ns % NS_PER_S};
    signal->sleepers++;
    unsigned count;
    while (!reached(count = signal->count, target) && hx_now_ns() < deadline_ns)
        syscall(SYS_futex, &signal->count, FUTEX_WAIT_BITSET_PRIVATE, count, &until, NULL, FUTEX_BITSET_MATCH_ANY);
    signal->sleepers--;
    return reached(count, target);
}
