#include "base/size.h"

#include "base/arith.h"
#include "base/error.h"

#include <ctype.h>
#include <dirent.h>
#include <limits.h>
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

enum { LINE_BYTES = 512 };

/* Empty where the file is absent. */
static void read_first_line(const char *path, char line[LINE_BYTES])
{
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LINE_BYTES, file))
        line[0] = '\0';
    if (file)
        fclose(file);
}

uint64_t hx_memory_of_cpu_nodes(const char *node_dir)
{
    uint64_t bytes = 0;
    DIR *nodes = opendir(node_dir);
    for (const struct dirent *node; nodes && (node = readdir(nodes));) {
        char path[PATH_MAX], cpus[LINE_BYTES], memory[LINE_BYTES];
        snprintf(path, sizeof path, "%s/%s/cpulist", node_dir, node->d_name);
        read_first_line(path, cpus);
        snprintf(path, sizeof path, "%s/%s/meminfo", node_dir, node->d_name);
        read_first_line(path, memory); /* "Node 0 MemTotal: 1024 kB" */
        if (isdigit((unsigned char)cpus[0]) && strchr(memory, ':'))
            bytes += strtoull(strchr(memory, ':') + 1, NULL, 10) * HX_KIB;
    }
    if (nodes)
        closedir(nodes);
    return bytes;
}

/* The first two numbers of a control-group file; 0 where it is absent or says "max". */
static void read_limit(const char *path, uint64_t numbers[2])
{
    char line[LINE_BYTES], *rest;
    read_first_line(path, line);
    numbers[0] = strtoull(line, &rest, 10);
    numbers[1] = strtoull(rest, NULL, 10);
}

uint64_t hx_cgroup_memory_limit(const char *membership_file, const char *cgroup_dir)
{
    char line[LINE_BYTES], path[PATH_MAX];
    read_first_line(membership_file, line); /* "0::/system.slice/helixkv.service" */
    char *group = line + 3;
    if (strncmp(line, "0::/", 4) != 0)
        *group = '\0';
    uint64_t least = UINT64_MAX, limit[2];
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(path, sizeof path, "%s%s/memory.max", cgroup_dir, group);
        read_limit(path, limit);
        least = limit[0] ? HX_MIN(least, limit[0]) : least;
    }
    return least;
}

uint64_t hx_host_memory_bytes(void)
{
    uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t near_cpus = hx_memory_of_cpu_nodes("/sys/devices/system/node");
    physical = near_cpus ? HX_MIN(near_cpus, physical) : physical;
    return HX_MIN(hx_cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup"), physical);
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
