#include "base/time_slice.h"

#include <linux/sched.h>
#include <linux/sched/types.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local hx_time_slice current;

hx_time_slice hx_time_slice_get(void)
{
    return current;
}

void hx_time_slice_set(hx_time_slice slice)
{
    if (slice == current || slice == HX_SLICE_UNSET)
        return;
    current = slice;
    struct sched_attr settings = {0};
    if (syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) != 0 || settings.sched_policy != SCHED_NORMAL)
        return;
    settings.sched_runtime = slice * 1000ULL;
    syscall(SYS_sched_setattr, 0, &settings, 0);
}
