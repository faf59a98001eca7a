#include "gpu/ipc/row_map.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

/* Also proves that no sum or product of the shape's sizes overflows. */
static hx_status measure(const hx_row_shape *shape, hx_row_map *map_out)
{
    uint64_t row_bytes = shape->run_bytes, extent = shape->run_bytes, reach;
    for (const hx_axis *axis = shape->axes; axis < shape->axes + shape->axis_count; axis++) {
        if (__builtin_mul_overflow(row_bytes, axis->count, &row_bytes))
            row_bytes = 0;
        if (__builtin_mul_overflow(axis->count - 1, axis->stride_bytes, &reach) ||
            __builtin_add_overflow(extent, reach, &extent))
            extent = UINT64_MAX;
    }
    if (!row_bytes || row_bytes > HX_MAX_ROW_BYTES)
        return HX_FAIL(HX_INVALID, "a row's axes and run must make 1 to %d bytes", HX_MAX_ROW_BYTES);
    if (extent > shape->tensor_bytes || extent == UINT64_MAX)
        return HX_FAIL(HX_INVALID, "a row's strides reach past its tensor of %" PRIu64 " bytes", shape->tensor_bytes);
    *map_out = (hx_row_map){.row_bytes = row_bytes, .last_start = shape->tensor_bytes - extent};
    return HX_OK;
}

hx_status hx_row_map_create(const hx_row_shape *shape, hx_row_map **map_out)
{
    hx_row_map sizes;
    HX_TRY(measure(shape, &sizes));
    const hx_axis *axes = shape->axes;
    size_t count = shape->axis_count;
    sizes.run_bytes = shape->run_bytes;
    while (count && (axes[count - 1].count == 1 || axes[count - 1].stride_bytes == sizes.run_bytes))
        sizes.run_bytes *= axes[--count].count;
    sizes.run_count = sizes.row_bytes / sizes.run_bytes;
    if (sizes.run_count > HX_MAX_ROW_RUNS)
        return HX_FAIL(HX_INVALID, "a row lies in %" PRIu64 " pieces, and the limit is %d", sizes.run_count,
                       HX_MAX_ROW_RUNS);
    hx_row_map *map = calloc(1, sizeof *map + sizes.run_count * sizeof *map->run_offsets);
    if (!map)
        return HX_OUT_OF_MEMORY();
    *map = sizes;
    for (uint64_t run = 0; run < map->run_count; run++)
        for (uint64_t rest = run, axis = count; axis--; rest /= axes[axis].count)
            map->run_offsets[run] += rest % axes[axis].count * axes[axis].stride_bytes;
    *map_out = map;
    return HX_OK;
}

hx_status hx_row_map_check(const hx_row_map *map, const uint64_t *row_starts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (row_starts[i] > map->last_start)
            return HX_FAIL(HX_INVALID,
                           "a block at offset %" PRIu64 " would leave its tensor; the last that fits is at %" PRIu64,
                           row_starts[i], map->last_start);
    return HX_OK;
}
