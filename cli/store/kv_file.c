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
    uint8_t *window, *strip; /* whole blocks of one group, and one strip of them */
    size_t capacity_bytes;
    uint64_t start, end; /* of the window, in the context's bytes */
    XXH3_state_t *hash;  /* of all that has passed */
    hx_progress progress;

    /* The window's group. */
    uint32_t next_group;
    hx_kv_group group;
    size_t block_bytes;
    uint64_t group_start, group_end;
};

static size_t strip_count(const hx_group *shape)
{
    return (size_t)(shape->value_dim ? 2 : 1) * (shape->dtype == HX_FP8 ? 2 : 1);
}

static uint32_t needed_blocks(const hx_kv_file *file, const hx_group *shape)
{
    return hx_group_needs(shape, hx_round_down(file->token_count, hx_spec_step_tokens(&file->spec))).count;
}

static void name_strips(hx_kv_group *group)
{
    static const char *const names[][4] = {{"keys", "values", "key_scales", "value_scales"},
                                           {"keys", "key_scales"},
                                           {"latents", "latent_scales"},
                                           {"states", "state_scales"}};
    const hx_group *shape = &group->shape;
    size_t planes = shape->value_dim ? 2 : 1;
    size_t form = shape->kind == HX_GROUP_STATE ? 3 : shape->latent_dim ? 2 : planes == 1;
    group->strip_count = strip_count(shape);
    for (size_t i = 0; i < group->strip_count; i++) {
        hx_dtype dtype = i < planes ? shape->dtype : HX_FP32;
        uint32_t width = i >= planes ? 1 : i ? shape->value_dim : shape->head_dim;
        group->strips[i] = (hx_kv_strip){names[form][i], dtype, width, width * HX_MAX(hx_dtype_bytes(dtype), 1)};
    }
}

hx_kv_group hx_kv_file_group(const hx_kv_file *file, uint32_t number)
{
    hx_kv_group group = {.shape = hx_spec_group(&file->spec, number), .tensor_entries = file->tensor_tokens};
    const hx_group *shape = &group.shape;
    name_strips(&group);
    group.block_entries = shape->kind == HX_GROUP_STATE ? 1 : shape->block_tokens / shape->compress_ratio;
    if (hx_spec_has_groups(&file->spec))
        group.tensor_entries = needed_blocks(file, shape) * group.block_entries;
    for (const hx_group *earlier = file->spec.groups.items; earlier < file->spec.groups.items + number; earlier++)
        group.first_tensor += earlier->layers * strip_count(earlier);
    return group;
}

uint64_t hx_kv_file_bytes(const hx_kv_file *file)
{
    return hx_spec_context_bytes(&file->spec, file->token_count);
}

/* A wrong name, salt or group would misplace good bytes, so the checksum covers those too. */
static void hash_identity(XXH3_state_t *hash, const hx_kv_file *file)
{
    XXH3_128bits_reset(hash);
    XXH3_128bits_update(hash, file->name, strlen(file->name) + 1);
    XXH3_128bits_update(hash, file->namespace_name, strlen(file->namespace_name) + 1);
    XXH3_128bits_update(hash, file->spec.fingerprint.bytes, HX_KEY_BYTES);
    XXH3_128bits_update(hash, file->salt, file->salt_bytes);
    XXH3_128bits_update(hash, file->tokens, file->token_count * sizeof *file->tokens);
    XXH3_128bits_update(hash, file->spec.groups.items, file->spec.groups.count * sizeof(hx_group));
}

hx_status hx_kv_stream_open(const hx_kv_file *file, hx_kv_stream **stream_out)
{
    hx_kv_stream *stream = malloc(sizeof *stream);
    if (!stream)
        return HX_OUT_OF_MEMORY();
    size_t capacity_bytes = HX_MAX(HX_MIN(hx_kv_file_bytes(file), WINDOW_BYTES), 1), most_strip_bytes = 1;
    for (uint32_t number = 0; number < hx_spec_group_count(&file->spec); number++) {
        hx_group shape = hx_spec_group(&file->spec, number);
        most_strip_bytes = HX_MAX(most_strip_bytes, capacity_bytes / shape.layers / shape.kv_heads);
    }
    *stream = (hx_kv_stream){.file = file,
                             .total_bytes = hx_kv_file_bytes(file),
                             .window = malloc(capacity_bytes),
                             .strip = malloc(most_strip_bytes),
                             .capacity_bytes = capacity_bytes,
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
    while (stream->start == stream->group_end) {
        stream->group = hx_kv_file_group(stream->file, stream->next_group++);
        stream->block_bytes = hx_group_block_bytes(&stream->group.shape);
        stream->group_start = stream->start;
        stream->group_end += needed_blocks(stream->file, &stream->group.shape) * stream->block_bytes;
    }
    stream->end = HX_MIN(stream->start + hx_round_down(stream->capacity_bytes, stream->block_bytes), stream->group_end);
    hx_progress_update(&stream->progress, stream->start / HX_MIB, stream->total_bytes / HX_MIB);
    return HX_OK;
}

static size_t strip_bytes(const hx_kv_stream *stream, size_t nth)
{
    const hx_kv_group *group = &stream->group;
    return group->block_entries * group->strips[nth % group->strip_count].entry_bytes;
}

/* Where the window's piece of a block's `nth` strip is in the file. */
static uint64_t file_offset(const hx_kv_stream *stream, size_t nth)
{
    const hx_kv_group *group = &stream->group;
    size_t strips = group->strip_count, strip = nth % strips, head = nth / strips % group->shape.kv_heads;
    size_t layer = nth / strips / group->shape.kv_heads;
    uint64_t block = (stream->start - stream->group_start) / stream->block_bytes;
    uint64_t entry = head * group->tensor_entries + block * group->block_entries;
    return stream->file->offsets[group->first_tensor + layer * strips + strip] +
           entry * group->strips[strip].entry_bytes;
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
