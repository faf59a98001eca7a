/* Which devices UCX may use, from the operator's words. It needs no UCX. Any thread. */
#ifndef HX_RPC_TRANSPORT_UCX_DEVICES_H
#define HX_RPC_TRANSPORT_UCX_DEVICES_H

#include "helixkv/status.h"

#include <stdint.h>

enum { HX_MAX_NIC_GROUPS = 8, HX_NIC_NAMES_BYTES = 512 };

/* The last two reach only this host, and are for trying UCX without a NIC. */
typedef enum hx_ucx_medium { HX_UCX_RDMA, HX_UCX_SHARED_MEMORY, HX_UCX_LOOPBACK } hx_ucx_medium;

/* The ports on one NUMA node. */
typedef struct hx_nic_group {
    int numa_node; /* -1 if the host does not say */
    uint32_t port_count;
    char names[HX_NIC_NAMES_BYTES]; /* as in "mlx5_0:1,mlx5_1:1" */
} hx_nic_group;

typedef struct hx_ucx_devices {
    hx_ucx_medium medium;
    uint32_t group_count;
    hx_nic_group groups[HX_MAX_NIC_GROUPS]; /* in order of node */
} hx_ucx_devices;

#define HX_RDMA_SYSFS "/sys/class/infiniband"

hx_ucx_medium hx_ucx_medium_of(const char *words);
/* `words` are "auto" for every active RDMA port, a list of such ports, "shm" or "loopback". `sysfs` is HX_RDMA_SYSFS
 * but in tests. */
hx_status hx_ucx_devices_find(const char *words, const char *sysfs, hx_ucx_devices *devices_out);
/* The first `count` groups' one that is on the node of this page, or else any of them. */
uint32_t hx_ucx_group_near(const hx_ucx_devices *devices, uint32_t count, const void *address);

#endif
