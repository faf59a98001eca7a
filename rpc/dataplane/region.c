#include "rpc/dataplane/region.h"

#include "base/error.h"

#include <inttypes.h>

hx_status hx_region_check(const hx_region *region)
{
    return region->cancelled ? HX_FAIL(HX_UNAVAILABLE, "the client took its buffer back") : HX_OK;
}

hx_status hx_region_check_parts(const hx_region *region, const hx_kv_parts *parts)
{
    if (!region || !region->pages)
        return HX_OK;
    if (parts->selected > 1)
        return HX_FAIL(HX_INVALID, "a device buffer holds one layer group; name it in the part's groups");
    const hx_kv_part *part = &parts->groups[hx_parts_first_group(parts)];
    const hx_page_layout *layout = hx_imported_layout(region->pages);
    if (layout->layers != part->slice.layers.count || layout->row_bytes != part->row_bytes ||
        region->block_count != part->blocks.count)
        return HX_FAIL(HX_INVALID,
                       "the part has %u blocks of %u layers of %zu bytes, but the device buffer's region has %zu of %u "
                       "of %" PRIu64,
                       part->blocks.count, part->slice.layers.count, part->row_bytes, region->block_count,
                       layout->layers, layout->row_bytes);
    return HX_OK;
}

typedef struct source_reader {
    const hx_region *region;
    uint64_t offset;
    void *to;
    size_t size;
    bool succeeded;
} source_reader;

static void call_source(void *context)
{
    source_reader *reader = context;
    const hx_caller_memory *source = reader->region->source;
    reader->succeeded = source->read(source->context, reader->offset, reader->to, reader->size);
}

/* A source may be a stream, so it gives every byte, wanted or not. */
static hx_status fill_from_source(void *context, void *to, size_t size)
{
    source_reader *reader = context;
    reader->to = to ? to : reader->region->scratch;
    reader->size = size;
    hx_fiber_call_outside(call_source, reader);
    reader->offset += size;
    return reader->succeeded ? HX_OK : HX_FAIL(HX_CANCELLED, "the source failed");
}

hx_status hx_region_read(const hx_region *region, uint64_t offset, size_t size, hx_group_put *put)
{
    if (region->source)
        return hx_group_put_fill(put, size, fill_from_source, &(source_reader){.region = region, .offset = offset});
    return hx_group_put_append(put, region->bytes + offset, size);
}
