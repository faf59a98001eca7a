#include "base/thread.h"

#include "base/arith.h"
#include "base/error.h"

#include <signal.h>
#include <string.h>

/* A thread's own faults must still reach a sanitizer's or a profiler's handler. */
static const int OWN_SIGNALS[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP};

static hx_status start(const char *name, hx_thread_main *run, void *argument, size_t stack_bytes, pthread_t *thread_out)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (stack_bytes)
        pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < HX_COUNT(OWN_SIGNALS); i++)
        sigdelset(&blocked, OWN_SIGNALS[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = pthread_create(thread_out, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error)
        return HX_FAIL(HX_NO_MEMORY, "cannot start the thread '%s': %s", name, strerror(error));
    pthread_setname_np(*thread_out, name);
    return HX_OK;
}

hx_status hx_thread_start(const char *name, hx_thread_main *run, void *argument, pthread_t *thread_out)
{
    return start(name, run, argument, 0, thread_out);
}

hx_status hx_thread_start_detached(const char *name, hx_thread_main *run, void *argument, size_t stack_bytes)
{
    pthread_t thread;
    HX_TRY(start(name, run, argument, stack_bytes, &thread));
    pthread_detach(thread);
    return HX_OK;
}
