/* Where the bytes of KV blocks lie in another engine's tensors, which have one for each layer and strides of their own.
 * A row is one layer of one block. The sizes come from a client, so all are checked. Any thread. */
#ifndef HX_GPU_IPC_ROW_MAP_H
#define HX_GPU_IPC_ROW_MAP_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

/* docs/reference/protocols.md states these limits. */
enum { HX_MAX_ROW_AXES = 4, HX_MAX_ROW_RUNS = 1 << 16, HX_MAX_ROW_BYTES = 64 << 20 };

typedef struct hx_axis {
    uint64_t count, stride_bytes;
} hx_axis;

/* A row is runs of adjacent bytes, one for each index of the axes. The last axis counts fastest. */
typedef struct hx_row_shape {
    hx_axis axes[HX_MAX_ROW_AXES];
    size_t axis_count;
    uint64_t run_bytes;
    uint64_t tensor_bytes; /* no row may leave it */
} hx_row_shape;

typedef struct hx_row_map {
    uint64_t row_bytes, run_bytes, run_count;
    uint64_t last_start;    /* the furthest offset in a tensor at which a row still fits */
    uint64_t run_offsets[]; /* from a row's start */
} hx_row_map;

/* Joins the runs that adjoin. Release the map with free. */
hx_status hx_row_map_create(const hx_row_shape *shape, hx_row_map **map_out);
/* Refuses a row that would leave its tensor. */
hx_status hx_row_map_check(const hx_row_map *map, const uint64_t *row_starts, size_t count);

#endif
