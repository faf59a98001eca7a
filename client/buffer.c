/* Transfers to and from a buffer. */
#include "base/error.h"
#include "client/connection.h"
#include "client/sized_struct.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct hx_client_buffer {
    uint8_t *bytes;
    uint64_t size;
};

hx_status hx_client_buffer_create(hx_client *client, uint64_t size, hx_client_buffer **buffer_out)
{
    (void)client;
    hx_client_buffer *buffer = malloc(sizeof *buffer);
    void *bytes = buffer ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0)
                         : MAP_FAILED;
    if (bytes == MAP_FAILED) {
        free(buffer);
        return HX_OUT_OF_MEMORY();
    }
    *buffer = (hx_client_buffer){bytes, size};
    *buffer_out = buffer;
    return HX_OK;
}

void *hx_client_buffer_bytes(const hx_client_buffer *buffer)
{
    return buffer->bytes;
}

void hx_client_buffer_free(hx_client_buffer *buffer)
{
    if (buffer)
        munmap(buffer->bytes, buffer->size);
    free(buffer);
}

static hx_status read_transfer(const hx_client_transfer *transfer, hx_client_transfer *given_out)
{
    HX_TRY(hx_sized_struct_read(transfer, given_out, sizeof *given_out));
    const hx_client_buffer *buffer = given_out->buffer;
    if (!buffer || given_out->offset > buffer->size || given_out->size > buffer->size - given_out->offset)
        return HX_FAIL(HX_INVALID, "the transfer is not within a buffer");
    return HX_OK;
}

static hx_status read_buffer(void *user, uint64_t offset, void *bytes, size_t size)
{
    const hx_client_transfer *from = user;
    memcpy(bytes, from->buffer->bytes + from->offset + offset, size);
    return HX_OK;
}

hx_status hx_client_put_from(hx_client *client, const hx_client_chain *chain, const hx_client_transfer *transfer,
                             hx_client_result *result_out)
{
    hx_client_transfer from;
    HX_TRY(read_transfer(transfer, &from));
    HX_TRY(hx_sized_struct_check(result_out));
    hx_client_source source = {sizeof source, from.size, read_buffer, &from, from.durable};
    hx_client_stored stored = {.struct_size = sizeof stored};
    HX_TRY(hx_client_put(client, chain, &source, &stored));
    hx_client_result result = {0, stored.stored_tokens, stored.new_tokens, from.size, HX_PATH_GRPC};
    hx_sized_struct_write(&result, sizeof result, result_out);
    return HX_OK;
}

static hx_status write_buffer(void *user, uint64_t offset, const void *bytes, size_t size)
{
    hx_client_transfer *rest = user;
    if (size > rest->size)
        return HX_FAIL(HX_INVALID, "the blocks do not fit the transfer's size");
    memcpy(rest->buffer->bytes + rest->offset + offset, bytes, size);
    rest->size -= size;
    return HX_OK;
}

hx_status hx_client_get_into(hx_client *client, const hx_client_chain *chain, const hx_client_transfer *transfer,
                             hx_client_result *result_out)
{
    hx_client_transfer rest;
    HX_TRY(read_transfer(transfer, &rest));
    HX_TRY(hx_sized_struct_check(result_out));
    hx_client_result result = {.bytes = rest.size, .path = HX_PATH_GRPC};
    hx_client_sink sink = {sizeof sink, write_buffer, &rest};
    HX_TRY(hx_client_get(client, chain, &sink, &result.tokens));
    result.bytes -= rest.size;
    hx_sized_struct_write(&result, sizeof result, result_out);
    return HX_OK;
}
