/* The pool as the store's remote source: each of the store's operations, handed on to the part that does it. */
#ifndef HX_CLUSTER_REMOTE_SOURCE_H
#define HX_CLUSTER_REMOTE_SOURCE_H

#include "cluster/parts.h"

/* It borrows the cluster. */
hx_remote_source hx_cluster_source(hx_cluster *cluster);

#endif
