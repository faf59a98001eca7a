#include "rpc/dataplane/client/get_reader.h"

#include "base/arith.h"
#include "base/error.h"
#include "rpc/dataplane/schema/spec_message.h"

#include <string.h>

static uint64_t block_bytes(const hx_get_reader *reader)
{
    return reader->shape.layers * reader->shape.row_bytes;
}

static uint64_t layer_offset(const hx_get_reader *reader, uint64_t nth)
{
    return nth * reader->shape.blocks * reader->shape.row_bytes;
}

static uint64_t total_bytes(const hx_get_reader *reader)
{
    return reader->has_groups ? reader->groups.parts.total_bytes : layer_offset(reader, reader->shape.layers);
}

/* How far the bytes may go before the next layer's end, or the call's. */
static uint64_t next_boundary(const hx_get_reader *reader)
{
    if (!reader->by_layer)
        return total_bytes(reader);
    return reader->has_groups ? hx_get_groups_layer(&reader->groups, reader->layers_done).end
                              : layer_offset(reader, HX_MIN(reader->layers_done + 1, reader->shape.layers));
}

static hx_status protocol_error(void)
{
    return HX_FAIL(HX_IO, "the server's answer does not fit the get; check that it is helixkv " HX_VERSION " or later");
}

static hx_status lacks_blocks(void)
{
    return HX_FAIL(HX_NOT_FOUND, "it does not have all the blocks");
}

hx_status hx_get_shape_read(const Helixkv__V1__GetStart *start, hx_get_shape *shape_out)
{
    if (!start || !start->spec || protobuf_c_message_get_packed_size(&start->spec->base) > HX_MAX_SPEC_BYTES ||
        !start->layers || !start->row_bytes || !start->spec->block_tokens ||
        start->row_bytes > UINT64_MAX / start->layers / HX_MAX(start->blocks, 1))
        return protocol_error();
    *shape_out = (hx_get_shape){start->blocks, start->layers, start->row_bytes, start->spec->block_tokens, {0}};
    protobuf_c_message_pack(&start->spec->base, shape_out->spec);
    return HX_OK;
}

void hx_get_reader_set_shape(hx_get_reader *reader, const hx_get_shape *shape)
{
    reader->shape = *shape;
    reader->shaped = true;
    reader->matched_blocks = shape->blocks;
}

void hx_get_reader_set_groups(hx_get_reader *reader, const hx_get_groups *groups)
{
    reader->groups = *groups;
    reader->shaped = reader->has_groups = true;
}

bool hx_get_reader_resume(hx_get_reader *reader, Helixkv__V1__Part *part_out)
{
    Helixkv__V1__Part part = reader->part;
    bool missing = true;
    if (reader->has_groups) {
        hx_kv_parts rest;
        reader->first_offset = reader->by_layer ? hx_get_groups_from_layer(&reader->groups, reader->layers_done, &rest)
                                                : hx_get_groups_from_byte(&reader->groups, reader->delivered, &rest);
        part = *hx_parts_describe(&reader->groups.spec, &rest, &reader->rest);
        missing = rest.selected > 0;
    } else if (reader->shaped && reader->by_layer) {
        part.first_layer += (uint32_t)reader->layers_done;
        part.layers = (uint32_t)(reader->shape.layers - reader->layers_done);
        reader->first_offset = layer_offset(reader, reader->layers_done);
        missing = part.layers > 0;
    } else if (reader->shaped) {
        uint64_t blocks_done = reader->delivered / block_bytes(reader);
        part.first_block += blocks_done;
        part.blocks = reader->shape.blocks - blocks_done;
        reader->first_offset = blocks_done * block_bytes(reader);
        missing = part.blocks > 0;
    }
    reader->started = reader->ended = reader->refused = reader->damaged = false;
    reader->offset = reader->first_offset;
    reader->moved_bytes = 0;
    *part_out = part;
    return missing;
}

/* ---- Responses */

/* Nothing of another position may follow what has been delivered. */
static hx_status take_later_groups(hx_get_reader *reader, const hx_namespace_spec *spec, uint64_t matched_tokens)
{
    const hx_namespace_spec *known = &reader->groups.spec;
    if (!hx_key_equal(&spec->fingerprint, &known->fingerprint) ||
        memcmp(&spec->groups, &known->groups, sizeof spec->groups) != 0)
        return HX_FAIL(HX_NOT_FOUND, "the namespace was replaced during the get");
    reader->lost = matched_tokens != hx_get_groups_matched_tokens(&reader->groups);
    return reader->lost ? lacks_blocks() : HX_OK;
}

static hx_status take_groups(hx_get_reader *reader, const Helixkv__V1__GetStart *start)
{
    hx_get_groups announced;
    if (!start || hx_spec_read(start->spec, &announced.spec) != HX_OK)
        return protocol_error();
    reader->started = true;
    if (reader->has_groups)
        return take_later_groups(reader, &announced.spec, start->matched_tokens);
    if (!hx_spec_has_groups(&announced.spec) || !reader->target.check_groups)
        return protocol_error();
    HX_TRY(hx_get_groups_settle(&announced, &reader->part, start->matched_tokens));
    hx_get_reader_set_groups(reader, &announced);
    hx_status status = reader->target.check_groups(reader->target.context, &announced);
    reader->refused = status != HX_OK;
    return status;
}

static hx_status take_start(hx_get_reader *reader, const Helixkv__V1__GetStart *start)
{
    if (reader->shaped ? reader->has_groups : start && start->n_groups)
        return take_groups(reader, start);
    hx_get_shape announced;
    HX_TRY(hx_get_shape_read(start, &announced));
    reader->started = true;
    HX_TRY(reader->target.check_shape(reader->target.context, &announced));
    if (!reader->shaped)
        hx_get_reader_set_shape(reader, &announced);
    return HX_OK;
}

/* Bytes that are in place already have a size and no address. */
static hx_status take_bytes(hx_get_reader *reader, hx_span bytes)
{
    if (bytes.size > next_boundary(reader) - reader->offset)
        return protocol_error();
    uint64_t repeated = HX_MIN(reader->delivered - reader->offset, bytes.size);
    if (bytes.bytes && repeated < bytes.size) {
        hx_status status = reader->target.write(reader->target.context, reader->delivered,
                                                (hx_span){bytes.bytes + repeated, bytes.size - repeated});
        reader->refused = status != HX_OK;
        HX_TRY(status);
    }
    reader->offset += bytes.size;
    reader->delivered = HX_MAX(reader->delivered, reader->offset);
    return HX_OK;
}

static hx_status take_shared(hx_get_reader *reader, const hx_get_source *source, uint64_t moved_bytes)
{
    const Helixkv__V1__Region *region = source->region;
    if (moved_bytes < reader->moved_bytes || moved_bytes - reader->moved_bytes > region->size)
        return protocol_error();
    if (moved_bytes == reader->moved_bytes)
        return HX_OK;
    while (reader->moved_bytes < moved_bytes) {
        uint64_t place = reader->moved_bytes % region->size;
        hx_span bytes = {region->ring ? source->ring + place : NULL,
                         HX_MIN(moved_bytes - reader->moved_bytes, region->size - place)};
        HX_TRY(take_bytes(reader, bytes));
        reader->moved_bytes += bytes.size;
    }
    Helixkv__V1__GetRequest taken = HELIXKV__V1__GET_REQUEST__INIT;
    taken.moved_bytes = moved_bytes;
    /* No message is needed for bytes whose room in the ring the server will never want. */
    bool wanted = region->ring && reader->first_offset + region->size < total_bytes(reader);
    return wanted ? hx_message_send(source->call, &taken.base) : HX_OK;
}

static hx_status end_layer(hx_get_reader *reader, uint32_t layer, uint64_t matched_tokens)
{
    hx_status status = reader->target.end_layer(reader->target.context, layer, matched_tokens);
    reader->refused = status != HX_OK;
    return status;
}

static hx_status take_group_layer_end(hx_get_reader *reader, const Helixkv__V1__LayerEnd *end)
{
    const hx_get_groups *groups = &reader->groups;
    hx_group_layer next = hx_get_groups_layer(groups, reader->layers_done);
    if (!reader->by_layer || next.group == groups->spec.groups.count || end->group != next.group ||
        end->layer != next.layer || reader->offset != next.end)
        return protocol_error();
    reader->layers_done++;
    return end_layer(reader, hx_groups_first_layer(&groups->spec, next.group) + next.layer,
                     hx_get_groups_matched_tokens(groups));
}

static hx_status take_layer_end(hx_get_reader *reader, const hx_get_source *source, const Helixkv__V1__LayerEnd *end)
{
    if (reader->has_groups)
        return take_group_layer_end(reader, end);
    const hx_get_shape *shape = &reader->shape;
    uint64_t blocks = end->matched_tokens / shape->block_tokens;
    if (!reader->by_layer || reader->layers_done == shape->layers ||
        end->layer != reader->part.first_layer + reader->layers_done ||
        reader->offset != layer_offset(reader, reader->layers_done) + blocks * shape->row_bytes)
        return protocol_error();
    if (source->must_have_all && blocks < shape->blocks)
        return lacks_blocks();
    reader->matched_blocks = HX_MIN(reader->matched_blocks, blocks);
    reader->delivered = reader->offset = layer_offset(reader, ++reader->layers_done);
    return end_layer(reader, end->layer, reader->matched_blocks * shape->block_tokens);
}

static hx_status take_end(hx_get_reader *reader, const hx_get_source *source, const Helixkv__V1__GetEnd *end)
{
    reader->ended = true;
    if (reader->has_groups) {
        reader->lost = end->lost;
        return end->lost || reader->offset == total_bytes(reader) ? HX_OK : protocol_error();
    }
    if (reader->by_layer)
        return reader->layers_done == reader->shape.layers ? HX_OK : protocol_error();
    if (reader->offset != reader->first_offset + end->matched_tokens / reader->shape.block_tokens * block_bytes(reader))
        return protocol_error();
    if (source->must_have_all && reader->offset < total_bytes(reader))
        return lacks_blocks();
    reader->matched_blocks = reader->offset / block_bytes(reader);
    return HX_OK;
}

static hx_status take_data(hx_get_reader *reader, hx_call *call, hx_incoming *incoming, uint64_t checksum)
{
    size_t size = incoming->unread_bytes;
    bool is_new = size && reader->offset == reader->delivered && size <= next_boundary(reader) - reader->offset;
    void *place =
        is_new && reader->target.place ? reader->target.place(reader->target.context, reader->offset, size) : NULL;
    HX_TRY(hx_message_read_data(call, incoming, place));
    hx_cursor data = incoming->data;
    reader->damaged = (data.size && !checksum && hx_call_is_checked(call)) || hx_cursor_verify(data, checksum) != HX_OK;
    if (reader->damaged)
        return HX_FAIL(HX_CORRUPT, "the network damaged the blocks: they do not match their checksum");
    if (place) {
        HX_TRY(take_bytes(reader, (hx_span){NULL, size}));
        if (reader->target.placed)
            reader->target.placed(reader->target.context, reader->delivered);
        return HX_OK;
    }
    while (data.size)
        HX_TRY(take_bytes(reader, hx_cursor_take(&data, SIZE_MAX)));
    return HX_OK;
}

static hx_status take_response(hx_get_reader *reader, const hx_get_source *source, hx_incoming *incoming)
{
    const Helixkv__V1__GetResponse *response = (const Helixkv__V1__GetResponse *)incoming->message;
    if (reader->ended)
        return protocol_error();
    if (!reader->started)
        HX_TRY(take_start(reader, response->start));
    HX_TRY(take_data(reader, source->call, incoming, response->checksum));
    if (source->region)
        HX_TRY(take_shared(reader, source, response->moved_bytes));
    if (response->layer_end)
        HX_TRY(take_layer_end(reader, source, response->layer_end));
    if (!response->end)
        return HX_OK;
    HX_TRY(take_end(reader, source, response->end));
    return hx_call_end_sending(source->call);
}

hx_status hx_get_reader_read(hx_get_reader *reader, const hx_get_source *source)
{
    for (;;) {
        hx_incoming incoming;
        hx_status status = hx_message_receive_incoming(source->call, &helixkv__v1__get_response__descriptor, &incoming);
        if (status == HX_UNAVAILABLE && reader->ended) /* only the status was lost */
            return HX_OK;
        HX_TRY(status);
        if (!incoming.message)
            return reader->ended ? HX_OK
                                 : HX_FAIL(HX_IO, "the server ended a Get without saying how many tokens matched");
        status = take_response(reader, source, &incoming);
        hx_message_free(incoming.message);
        HX_TRY(status);
    }
}
