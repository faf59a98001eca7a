#include "rpc/transport/ucx/devices.h"

#include "base/error.h"
#include "base/file.h"

#include <glob.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's number for a port that is up. */
enum { PORT_ACTIVE = 4, MAX_SYSFS_BYTES = 4096, MAX_NAME_BYTES = 80, HUGE_PAGE_BITS = 21 };

static long read_number(const hx_path *path, long otherwise)
{
    char *text;
    size_t size;
    if (hx_file_read(path->text, MAX_SYSFS_BYTES, &text, &size) != HX_OK)
        return otherwise;
    long number = strtol(text, NULL, 10);
    free(text);
    return number;
}

static hx_status add_port(hx_ucx_devices *all, const char *name, int numa_node)
{
    hx_nic_group *group = all->groups, *end = all->groups + all->group_count;
    while (group < end && group->numa_node < numa_node)
        group++;
    if (group == end || group->numa_node != numa_node) {
        if (all->group_count == HX_MAX_NIC_GROUPS)
            return HX_FAIL(HX_INVALID, "the ports are on more than %d NUMA nodes; list fewer", HX_MAX_NIC_GROUPS);
        memmove(group + 1, group, (size_t)(end - group) * sizeof *group);
        *group = (hx_nic_group){.numa_node = numa_node};
        all->group_count++;
    }
    size_t used = strlen(group->names), room = sizeof group->names - used;
    if ((size_t)snprintf(group->names + used, room, "%s%s", used ? "," : "", name) >= room)
        return HX_FAIL(HX_INVALID, "NUMA node %d has too many ports; list fewer", numa_node);
    group->port_count++;
    return HX_OK;
}

/* `name` is DEVICE:PORT. */
static hx_status add_if_active(hx_ucx_devices *all, const char *sysfs, const char *name)
{
    int device_bytes = (int)strcspn(name, ":/");
    const char *port = name[device_bytes] == ':' ? name + device_bytes + 1 : "";
    hx_path state, node;
    HX_TRY(hx_path_format(&state, "%s/%.*s/ports/%s/state", sysfs, device_bytes, name, port));
    HX_TRY(hx_path_format(&node, "%s/%.*s/device/numa_node", sysfs, device_bytes, name));
    if (!*port || port[strspn(port, "0123456789")] || read_number(&state, 0) != PORT_ACTIVE)
        return HX_FAIL(HX_NOT_FOUND,
                       "'%s' is no active RDMA port of this host; write auto, or ports such as mlx5_0:1,mlx5_1:1, or "
                       "to try UCX on one host shm or loopback",
                       name);
    return add_port(all, name, (int)read_number(&node, -1));
}

static hx_status add_listed(hx_ucx_devices *all, const char *sysfs, const char *list)
{
    for (const char *next = list;; next++) {
        char name[MAX_NAME_BYTES];
        size_t size = strcspn(next, ",");
        snprintf(name, sizeof name, "%.*s", (int)size, next);
        HX_TRY(add_if_active(all, sysfs, name));
        if (!*(next += size))
            return HX_OK;
    }
}

static hx_status add_all(hx_ucx_devices *all, const char *sysfs)
{
    hx_path pattern;
    HX_TRY(hx_path_format(&pattern, "%s/*/ports/*", sysfs));
    glob_t ports = {0};
    glob(pattern.text, 0, NULL, &ports);
    hx_status status = HX_OK;
    for (size_t i = 0; i < ports.gl_pathc && (status == HX_OK || status == HX_NOT_FOUND); i++) {
        const char *device = ports.gl_pathv[i] + strlen(sysfs) + 1;
        char name[MAX_NAME_BYTES];
        snprintf(name, sizeof name, "%.*s:%s", (int)strcspn(device, "/"), device, strrchr(device, '/') + 1);
        status = add_if_active(all, sysfs, name);
    }
    globfree(&ports);
    if (status != HX_OK && status != HX_NOT_FOUND)
        return status;
    return all->group_count ? HX_OK
                            : HX_FAIL(HX_NOT_FOUND,
                                      "this host has no active RDMA port in %s; check `ibstat`, or to try UCX on one "
                                      "host write shm or loopback",
                                      sysfs);
}

hx_ucx_medium hx_ucx_medium_of(const char *words)
{
    return !strcmp(words, "shm") ? HX_UCX_SHARED_MEMORY : !strcmp(words, "loopback") ? HX_UCX_LOOPBACK : HX_UCX_RDMA;
}

hx_status hx_ucx_devices_find(const char *words, const char *sysfs, hx_ucx_devices *devices_out)
{
    *devices_out = (hx_ucx_devices){.medium = hx_ucx_medium_of(words)};
    if (devices_out->medium != HX_UCX_RDMA)
        return add_port(devices_out, "lo", -1);
    return !strcmp(words, "auto") ? add_all(devices_out, sysfs) : add_listed(devices_out, sysfs, words);
}

uint32_t hx_ucx_group_near(const hx_ucx_devices *devices, uint32_t count, const void *address)
{
    int node;
    if (count > 1 && syscall(SYS_get_mempolicy, &node, NULL, 0, address, MPOL_F_NODE | MPOL_F_ADDR) == 0)
        for (uint32_t i = 0; i < count; i++)
            if (devices->groups[i].numa_node == node)
                return i;
    return (uint32_t)(((uintptr_t)address >> HUGE_PAGE_BITS) % count);
}
