#include "rpc/transport/ucx/library.h"

#include "base/error.h"
#include "base/log.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

enum { OLDEST_MINOR_VERSION = 13 };
static const char SONAME[] = "libucp.so.0";

struct hx_ucx_library hx_libucp;
static hx_error outcome;

/* UCX would write to standard output. It reports each lost peer as an error, which its call does too. */
__attribute__((format(printf, 6, 0))) static ucs_log_func_rc_t
take_log_line(const char *file, unsigned line, const char *function, ucs_log_level_t level,
              const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    (void)function, (void)component;
    char text[HX_ERROR_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    hx_log(level == UCS_LOG_LEVEL_FATAL ? HX_LOG_ERROR : HX_LOG_DEBUG, "UCX: %s (%s:%u)", text, file, line);
    return UCS_LOG_FUNC_RC_STOP;
}

/* As it loads, UCX takes over SIGHUP and the signals of crashes, which are the program's. */
static void *open_keeping_signals(void)
{
    struct sigaction before[SIGSYS + 1] = {0}, after;
    stack_t stack;
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, NULL, &before[number]);
    sigaltstack(NULL, &stack);
    void *library = dlopen(SONAME, RTLD_NOW);
    sigaltstack(&stack, NULL);
    for (int number = 1; number <= SIGSYS; number++)
        if (sigaction(number, NULL, &after) == 0 && after.sa_handler != before[number].sa_handler)
            sigaction(number, &before[number], NULL);
    return library;
}

static hx_status load(void)
{
    void *library = open_keeping_signals();
    if (!library)
        return HX_FAIL(HX_UNSUPPORTED, "UCX does not load (%s); install it, which on Debian is the package libucx0",
                       dlerror());
#define FIND(name)                                                                                                     \
    if (!(*(void **)&hx_libucp.name = dlsym(library, #name)))                                                          \
    return HX_FAIL(HX_UNSUPPORTED, "%s lacks " #name "; install UCX 1.%d or later", SONAME, OLDEST_MINOR_VERSION)
    HX_UCX_FUNCTIONS(FIND);
    unsigned major, minor, release;
    hx_libucp.ucp_get_version(&major, &minor, &release);
    if (major == 1 && minor < OLDEST_MINOR_VERSION)
        return HX_FAIL(HX_UNSUPPORTED, "UCX 1.%u is too old; install 1.%d or later", minor, OLDEST_MINOR_VERSION);
    hx_libucp.ucs_log_push_handler(take_log_line);
    return HX_OK;
}

static void load_once(void)
{
    hx_error_save(&outcome, load());
}

hx_status hx_ucx_library_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return hx_error_restore(&outcome);
}
