#include "base/size.h"

#include "base/arith.h"
#include "base/error.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const struct {
    const char *name;
    double bytes;
} units[] = {{"B", 1}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}, {"PiB", 0x1p50},
             {"", 1},  {"KB", 1e3},     {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12},    {"PB", 1e15}};
enum { BINARY_UNITS = 6 };

hx_status hx_size_parse(const char *text, uint64_t *bytes_out)
{
    const char *number_end = text + strspn(text, "0123456789."), *unit = number_end + strspn(number_end, " ");
    char *parsed_end;
    double number = strtod(text, &parsed_end);
    for (size_t i = 0; number_end != text && parsed_end == number_end && i < HX_COUNT(units); i++) {
        if (strcasecmp(unit, units[i].name) != 0)
            continue;
        double bytes = number * units[i].bytes;
        if (bytes >= 0x1p62)
            return HX_FAIL(HX_INVALID, "'%s' is too large a size", text);
        if (bytes > 0 && bytes < 1)
            break;
        *bytes_out = (uint64_t)bytes;
        return HX_OK;
    }
    return HX_FAIL(HX_INVALID, "'%s' is not a size; write it like 512MiB or 2TB", text);
}

hx_size_text hx_size_format(uint64_t bytes)
{
    size_t unit = 0;
    while (unit + 1 < BINARY_UNITS && (double)bytes >= units[unit + 1].bytes)
        unit++;
    hx_size_text size;
    int decimals = bytes % (uint64_t)units[unit].bytes ? 1 : 0;
    snprintf(size.text, sizeof size.text, "%.*f %s", decimals, (double)bytes / units[unit].bytes, units[unit].name);
    return size;
}

/* The first two numbers of a control-group file; 0 where it is absent or says "max". */
static void read_limit(const char *path, uint64_t numbers[2])
{
    char line[64] = "", *rest;
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    numbers[0] = strtoull(line, &rest, 10);
    numbers[1] = strtoull(rest, NULL, 10);
}

uint64_t hx_host_memory_bytes(void)
{
    uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE), limit[2];
    read_limit("/sys/fs/cgroup/memory.max", limit);
    return limit[0] ? HX_MIN(limit[0], physical) : physical;
}

uint32_t hx_host_cores(void)
{
    cpu_set_t allowed;
    uint64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (uint64_t)CPU_COUNT(&allowed)
                                                                         : (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t quota[2];
    read_limit("/sys/fs/cgroup/cpu.max", quota);
    return (uint32_t)(quota[0] && quota[1] ? HX_MIN(cores, hx_div_up(quota[0], quota[1])) : cores);
}
