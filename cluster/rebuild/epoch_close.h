/* Ending the epoch of a rebuild. One thread, on one member. */
#ifndef HX_CLUSTER_REBUILD_EPOCH_CLOSE_H
#define HX_CLUSTER_REBUILD_EPOCH_CLOSE_H

#include "cluster/records/node.h"

/* Closes the epoch once no more copies are to be expected, and removes the marks that no open epoch needs. */
hx_status hx_epoch_close_if_due(const hx_node *node);

#endif
