/* What the probes of the store share. A probe ends at its first failure. */
#ifndef HX_BENCH_PROBE_H
#define HX_BENCH_PROBE_H

#include "base/arith.h"
#include "base/clock.h"
#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>

static inline void require(bool condition, const char *otherwise)
{
    if (!condition) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, otherwise);
        exit(1);
    }
}

static inline void must(hx_status status)
{
    require(status == HX_OK, hx_last_error());
}

/* The process's own memory, without the files that it maps. */
static inline double resident_bytes(void)
{
    char *text;
    size_t size;
    must(hx_file_read("/proc/self/status", HX_MIB, &text, &size));
    const char *line = strstr(text, "RssAnon:");
    require(line, "the kernel does not report RssAnon");
    double bytes = strtod(line + strlen("RssAnon:"), NULL) * 1024;
    free(text);
    return bytes;
}

#endif
