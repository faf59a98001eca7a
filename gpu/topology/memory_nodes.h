/* The NUMA nodes on which this process may place memory. Plain data, which any thread may read. */
#ifndef HX_GPU_TOPOLOGY_MEMORY_NODES_H
#define HX_GPU_TOPOLOGY_MEMORY_NODES_H

#include <stdbool.h>
#include <stdint.h>

enum { HX_MAX_MEMORY_NODES = 64, HX_MAX_CPUS = 4096 };

typedef struct hx_memory_node {
    int id;
    uint64_t memory_bytes;
    bool runs_here; /* the process may run on some CPU of it */
} hx_memory_node;

/* It has none if the process has a memory policy of its own, as under numactl --membind or --interleave, or if hwloc
 * fails. Placement is then left to the kernel. */
typedef struct hx_memory_nodes {
    uint32_t count;
    hx_memory_node items[HX_MAX_MEMORY_NODES]; /* those that have CPUs, and that the cpuset allows */
    int16_t node_of_cpu[HX_MAX_CPUS];          /* an id, or HX_ANY_NODE */
} hx_memory_nodes;

void hx_memory_nodes_find(hx_memory_nodes *nodes_out);
/* What the first call in this process found. */
const hx_memory_nodes *hx_memory_nodes_of_process(void);

#endif
