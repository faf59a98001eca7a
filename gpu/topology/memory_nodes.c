#include "gpu/topology/memory_nodes.h"

#include "gpu/topology/scan.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A container may forbid the call, and then has no policy either. */
static bool has_own_policy(void)
{
    int mode;
    return syscall(SYS_get_mempolicy, &mode, NULL, 0, NULL, 0) == 0 && mode != MPOL_DEFAULT && mode != MPOL_LOCAL;
}

void hx_memory_nodes_find(hx_memory_nodes *nodes_out)
{
    nodes_out->count = 0;
    for (size_t cpu = 0; cpu < HX_MAX_CPUS; cpu++)
        nodes_out->node_of_cpu[cpu] = HX_ANY_NODE;
    if (!has_own_policy())
        hx_scan_memory_nodes(nodes_out);
}

static hx_memory_nodes of_process;

static void find_once(void)
{
    hx_memory_nodes_find(&of_process);
}

const hx_memory_nodes *hx_memory_nodes_of_process(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_once);
    return &of_process;
}
