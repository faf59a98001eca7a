/* Turns blocks into tensors and back. */
#include "cli/store/kv_file.h"

#include "base/file.h"
#include "base/hex.h"
#include "base/log.h"

#include <stdlib.h>
#include <xxhash.h>

/* The larger it is, the longer each strip's piece of it: about 48 KiB for a 70B model. */
#define WINDOW_BYTES HX_MAX_BLOCK_BYTES

struct hx_kv_stream {
    const hx_kv_file *file;
    uint64_t total_bytes;
    size_t block_bytes;
    uint8_t *window, *strip; /* whole blocks, and one strip of them */
    size_t capacity_bytes;
    uint64_t start, end; /* of the window, in the context's bytes */
    XXH3_state_t *hash;  /* of all that has passed */
    hx_progress progress;
};

size_t hx_kv_file_strips(const hx_namespace_spec *spec)
{
    return (size_t)hx_spec_planes(spec) * (spec->dtype == HX_FP8 ? 2 : 1);
}

size_t hx_kv_file_token_bytes(const hx_namespace_spec *spec, size_t strip)
{
    return strip < hx_spec_planes(spec) ? hx_dtype_bytes(spec->dtype) * spec->head_dim : sizeof(float);
}

uint64_t hx_kv_file_bytes(const hx_kv_file *file)
{
    return file->token_count / file->spec.block_tokens * hx_spec_block_bytes(&file->spec);
}

/* A wrong name or salt would misplace good bytes, so the checksum covers those too. */
static void hash_identity(XXH3_state_t *hash, const hx_kv_file *file)
{
    XXH3_128bits_reset(hash);
    XXH3_128bits_update(hash, file->name, strlen(file->name) + 1);
    XXH3_128bits_update(hash, file->namespace_name, strlen(file->namespace_name) + 1);
    XXH3_128bits_update(hash, file->spec.fingerprint.bytes, HX_KEY_BYTES);
    XXH3_128bits_update(hash, file->salt, file->salt_bytes);
    XXH3_128bits_update(hash, file->tokens, file->token_count * sizeof *file->tokens);
}

hx_status hx_kv_stream_open(const hx_kv_file *file, hx_kv_stream **stream_out)
{
    hx_kv_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return HX_OUT_OF_MEMORY();
    size_t block_bytes = hx_spec_block_bytes(&file->spec),
           most_strip_bytes = hx_spec_head_bytes(&file->spec) / hx_spec_planes(&file->spec);
    size_t blocks = HX_MAX(HX_MIN(hx_kv_file_bytes(file), WINDOW_BYTES) / block_bytes, 1);
    *stream = (hx_kv_stream){.file = file,
                             .total_bytes = hx_kv_file_bytes(file),
                             .block_bytes = block_bytes,
                             .window = malloc(blocks * block_bytes),
                             .strip = malloc(blocks * most_strip_bytes),
                             .capacity_bytes = blocks * block_bytes,
                             .hash = XXH3_createState(),
                             .progress = hx_progress_start(file->parsed ? "reading" : "writing", "MiB")};
    if (!stream->window || !stream->strip || !stream->hash) {
        hx_kv_stream_close(stream);
        return HX_OUT_OF_MEMORY();
    }
    hash_identity(stream->hash, file);
    *stream_out = stream;
    return HX_OK;
}

void hx_kv_stream_close(hx_kv_stream *stream)
{
    if (!stream)
        return;
    hx_progress_end(&stream->progress);
    XXH3_freeState(stream->hash);
    free(stream->window);
    free(stream->strip);
    free(stream);
}

static hx_status advance(hx_kv_stream *stream)
{
    if (stream->end == stream->total_bytes)
        return HX_FAIL(HX_IO, "the context has more bytes than its geometry makes; try again");
    stream->start = stream->end;
    stream->end = HX_MIN(stream->start + stream->capacity_bytes, stream->total_bytes);
    hx_progress_update(&stream->progress, stream->start / HX_MIB, stream->total_bytes / HX_MIB);
    return HX_OK;
}

static size_t strip_bytes(const hx_kv_stream *stream, size_t nth)
{
    const hx_namespace_spec *spec = &stream->file->spec;
    return spec->block_tokens * hx_kv_file_token_bytes(spec, nth % hx_kv_file_strips(spec));
}

/* Where the window's piece of a block's `nth` strip is in the file. */
static uint64_t file_offset(const hx_kv_stream *stream, size_t nth)
{
    const hx_kv_file *file = stream->file;
    size_t strips = hx_kv_file_strips(&file->spec), strip = nth % strips, head = nth / strips % file->spec.kv_heads;
    size_t layer = nth / strips / file->spec.kv_heads;
    uint64_t token = head * file->tensor_tokens + stream->start / stream->block_bytes * file->spec.block_tokens;
    return file->offsets[layer * strips + strip] + token * hx_kv_file_token_bytes(&file->spec, strip);
}

static hx_status load_next_window(hx_kv_stream *stream)
{
    HX_TRY(advance(stream));
    size_t blocks = (stream->end - stream->start) / stream->block_bytes;
    for (size_t nth = 0, start = 0, size; start < stream->block_bytes; nth++, start += size) {
        size = strip_bytes(stream, nth);
        HX_TRY(hx_file_read_at(stream->file->fd, stream->file->path, stream->strip, blocks * size,
                               file_offset(stream, nth)));
        for (size_t block = 0; block < blocks; block++)
            memcpy(stream->window + block * stream->block_bytes + start, stream->strip + block * size, size);
    }
    XXH3_128bits_update(stream->hash, stream->window, blocks * stream->block_bytes);
    return HX_OK;
}

static hx_status save_window(hx_kv_stream *stream)
{
    size_t blocks = (stream->end - stream->start) / stream->block_bytes;
    for (size_t nth = 0, start = 0, size; start < stream->block_bytes; nth++, start += size) {
        size = strip_bytes(stream, nth);
        for (size_t block = 0; block < blocks; block++)
            memcpy(stream->strip + block * size, stream->window + block * stream->block_bytes + start, size);
        HX_TRY(hx_file_write_at(stream->file->fd, stream->file->path, stream->strip, blocks * size,
                                file_offset(stream, nth)));
    }
    XXH3_128bits_update(stream->hash, stream->window, blocks * stream->block_bytes);
    return HX_OK;
}

hx_status hx_kv_stream_read(void *user, uint64_t offset, void *bytes, size_t size)
{
    hx_kv_stream *stream = user;
    for (uint64_t next = offset, end = offset + size; next < end; next = HX_MIN(end, stream->end)) {
        if (next == stream->end)
            HX_TRY(load_next_window(stream));
        memcpy((uint8_t *)bytes + (next - offset), stream->window + (next - stream->start),
               HX_MIN(end, stream->end) - next);
    }
    return HX_OK;
}

hx_status hx_kv_stream_write(void *user, uint64_t offset, const void *bytes, size_t size)
{
    hx_kv_stream *stream = user;
    for (uint64_t next = offset, end = offset + size; next < end; next = HX_MIN(end, stream->end)) {
        if (next == stream->end)
            HX_TRY(advance(stream));
        memcpy(stream->window + (next - stream->start), (const uint8_t *)bytes + (next - offset),
               HX_MIN(end, stream->end) - next);
        if (end >= stream->end)
            HX_TRY(save_window(stream));
    }
    return HX_OK;
}

hx_status hx_kv_stream_checksum(hx_kv_stream *stream, char digits_out[HX_CHECKSUM_DIGITS + 1])
{
    while (stream->end < stream->total_bytes)
        HX_TRY(load_next_window(stream));
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(stream->hash));
    hx_hex_format(digest.digest, sizeof digest.digest, digits_out);
    return HX_OK;
}
