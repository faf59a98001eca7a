/* Byte counts as people write them, and how much this host has. */
#ifndef HX_BASE_SIZE_H
#define HX_BASE_SIZE_H

#include "helixkv/status.h"

#include <stdint.h>

/* Reads 4096, 512MiB, 1.5GiB, 2TB, "10 GB" or 10gb. KB, MB, GB and TB are powers of 1000. */
hx_status hx_size_parse(const char *text, uint64_t *bytes_out);

typedef struct hx_size_text {
    char text[24];
} hx_size_text;

/* "23.5 GiB". Use as `hx_size_format(n).text` within one expression. */
hx_size_text hx_size_format(uint64_t bytes);

/* The memory of the NUMA nodes in sysfs that have CPUs, or 0 if unknown. On Grace the others are the GPUs' own. */
uint64_t hx_memory_of_cpu_nodes(const char *node_dir);
/* The least limit of the process's control group (version 2) and of those above it, or UINT64_MAX. */
uint64_t hx_cgroup_memory_limit(const char *membership_file, const char *cgroup_dir);
/* The lower of those two. */
uint64_t hx_host_memory_bytes(void);
/* The cores that this process may run on, or the container's CPU quota where that is lower. */
uint32_t hx_host_cores(void);

#endif
