/* Puts ranks on GPUs. A pure function: the same arguments always give the same places. */
#ifndef HX_GPU_TOPOLOGY_PLACEMENT_H
#define HX_GPU_TOPOLOGY_PLACEMENT_H

#include "gpu/topology/topology.h"

/* Fails if the layout has no ranks, or too many. */
hx_status hx_place_check(uint32_t kvp, uint32_t tpa);

/* Fills kvp * tpa places, for rank = kvp_rank * tpa + tpa_rank, so that the GPUs' numbers of ranks differ by at most
 * one. It seeks the least sum of route costs over all pairs of ranks, for the all-reduce, plus that over pairs of equal
 * tpa_rank, for the all-to-all. Rank r goes on GPU r % gpu_count unless something else is cheaper.
 *
 * `bus_ids` are those of the GPUs that CUDA sees, by ordinal. They need not be in `topology`, which may be NULL. */
hx_status hx_place_ranks(const hx_topology *topology, const hx_bus_id *bus_ids, uint32_t gpu_count, uint32_t kvp,
                         uint32_t tpa, hx_place *places_out);

#endif
