#include "base/log.h"

#include "base/clock.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { PROGRESS_DELAY_MS = 500, TERMINAL_INTERVAL_MS = 100, FILE_INTERVAL_MS = 2000 };

static atomic_int threshold = HX_LOG_INFO;

void hx_log_set_level(hx_log_level level)
{
    threshold = (int)level;
}

void hx_log(hx_log_level level, const char *format, ...)
{
    static const char *const labels[] = {"error: ", "warning: ", "", "debug: "};
    if ((int)level > threshold)
        return;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "helixkv: %s%s\n", labels[level], text);
}

hx_progress hx_progress_start(const char *what, const char *unit)
{
    return (hx_progress){.what = what, .unit = unit, .next_ns = hx_deadline_in_ms(PROGRESS_DELAY_MS)};
}

void hx_progress_update(hx_progress *progress, uint64_t done, uint64_t total)
{
    if (threshold < HX_LOG_INFO || hx_now_ns() < progress->next_ns)
        return;
    bool terminal = isatty(STDERR_FILENO);
    fprintf(stderr, "%shelixkv: %s: %" PRIu64 " of %" PRIu64 " %s%s", terminal ? "\r" : "", progress->what, done, total,
            progress->unit, terminal ? "\033[K" : "\n");
    progress->shown = true;
    progress->next_ns = hx_deadline_in_ms(terminal ? TERMINAL_INTERVAL_MS : FILE_INTERVAL_MS);
}

void hx_progress_end(hx_progress *progress)
{
    if (progress->shown && isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
    progress->shown = false;
}
