/* A safetensors file is a little-endian 64-bit length, a JSON header of that length, and the tensors back to back. */
#include "engine/model/checkpoint/checkpoint.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/text/json.h"
#include "engine/model/checkpoint/weight_files.h"

#include <assert.h>
#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_HEADER_BYTES (100 * HX_MIB)
enum { LENGTH_BYTES = 8 };

typedef struct shard {
    char *path;
    const char *remedy;
    int fd;
    uint64_t data_offset, data_bytes;
} shard;

typedef struct entry {
    char *name;
    const shard *file;
    char dtype_name[16];
    size_t dimensions;
    uint64_t shape[HX_SHAPE_DIMENSIONS];
    uint64_t rows, columns; /* the last dimension is the columns */
    uint64_t begin, end;    /* within the file's data */
} entry;

struct hx_checkpoint {
    shard *shards;
    size_t shard_count;
    entry *entries; /* by name */
    size_t entry_count;
    json_t *metadata; /* may be NULL */
};

const char *hx_checkpoint_dtype_name(hx_dtype dtype)
{
    static const char *const names[] = {[HX_FP16] = "F16", [HX_BF16] = "BF16", [HX_FP32] = "F32", [HX_FP8] = "F8_E4M3"};
    return names[dtype];
}

/* 0 for a type that is not loaded. Such tensors are harmless until one is asked for. */
static hx_dtype dtype_of(const entry *tensor)
{
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP8; dtype++) {
        if (!strcmp(tensor->dtype_name, hx_checkpoint_dtype_name(dtype)))
            return dtype;
    }
    return 0;
}

static hx_status malformed(const shard *file, const char *name, const char *cause)
{
    return HX_FAIL(HX_CORRUPT, "%s is malformed: tensor %.100s %s; %s", file->path, name, cause, file->remedy);
}

static bool parse_shape(const json_t *shape, entry *tensor)
{
    tensor->dimensions = json_array_size(shape);
    tensor->rows = tensor->columns = 1;
    for (size_t i = 0; i < tensor->dimensions; i++) {
        if (__builtin_mul_overflow(tensor->rows, tensor->columns, &tensor->rows) ||
            !hx_json_unsigned(json_array_get(shape, i), INT64_MAX, &tensor->columns))
            return false;
        if (i < HX_SHAPE_DIMENSIONS)
            tensor->shape[i] = tensor->columns;
    }
    return json_is_array(shape);
}

static hx_status parse_entry(const json_t *fields, entry *tensor)
{
    const shard *file = tensor->file;
    const char *dtype_name = hx_json_text(fields, "dtype", NULL);
    if (!dtype_name || !parse_shape(hx_json_get(fields, "shape"), tensor))
        return malformed(file, tensor->name, "has no valid dtype and shape");
    snprintf(tensor->dtype_name, sizeof tensor->dtype_name, "%s", dtype_name);
    const json_t *offsets = hx_json_get(fields, "data_offsets");
    if (json_array_size(offsets) != 2 || !hx_json_unsigned(json_array_get(offsets, 1), INT64_MAX, &tensor->end) ||
        !hx_json_unsigned(json_array_get(offsets, 0), tensor->end, &tensor->begin))
        return malformed(file, tensor->name, "has no valid data_offsets");
    if (tensor->end > file->data_bytes)
        return HX_FAIL(HX_CORRUPT, "%s is truncated: tensor %.100s ends past the end of the file; %s", file->path,
                       tensor->name, file->remedy);
    uint64_t bytes = hx_dtype_bytes(dtype_of(tensor));
    if (bytes && (__builtin_mul_overflow(bytes, tensor->rows, &bytes) ||
                  __builtin_mul_overflow(bytes, tensor->columns, &bytes) || bytes != tensor->end - tensor->begin))
        return malformed(file, tensor->name, "has a shape that does not fit its data_offsets");
    return HX_OK;
}

static int compare_places(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const entry *)left)->name, ((const entry *)right)->name);
}

/* The format allows no gaps, so a file with bytes added anywhere is caught here rather than read askew. */
static hx_status check_back_to_back(const shard *file, entry *entries, size_t count)
{
    qsort(entries, count, sizeof *entries, compare_places);
    uint64_t end = 0;
    for (size_t i = 0; i < count; end = entries[i++].end) {
        if (entries[i].begin != end)
            return malformed(file, entries[i].name, "overlaps another or follows a gap");
    }
    if (end != file->data_bytes)
        return HX_FAIL(HX_CORRUPT, "%s is malformed: it has bytes after its last tensor; %s", file->path, file->remedy);
    return HX_OK;
}

static hx_status add_entries(hx_checkpoint *checkpoint, const shard *file, json_t *header)
{
    if (file == checkpoint->shards)
        checkpoint->metadata = json_incref(json_object_get(header, "__metadata__"));
    json_object_del(header, "__metadata__");
    size_t first = checkpoint->entry_count;
    entry *entries = reallocarray(checkpoint->entries, first + json_object_size(header) + 1, sizeof *entries);
    if (!entries)
        return HX_OUT_OF_MEMORY();
    checkpoint->entries = entries;
    for (void *item = json_object_iter(header); item; item = json_object_iter_next(header, item)) {
        entry *tensor = &entries[checkpoint->entry_count++];
        *tensor = (entry){.name = strdup(json_object_iter_key(item)), .file = file};
        if (!tensor->name)
            return HX_OUT_OF_MEMORY();
        HX_TRY(parse_entry(json_object_iter_value(item), tensor));
    }
    return check_back_to_back(file, entries + first, checkpoint->entry_count - first);
}

static hx_status locate_data(shard *file)
{
    struct stat info;
    if (fstat(file->fd, &info) != 0)
        return hx_file_fail("examine", file->path);
    if (!S_ISREG(info.st_mode))
        return HX_FAIL(HX_INVALID, "%s is not a regular file", file->path);
    uint64_t length = 0;
    HX_TRY(hx_file_read_at(file->fd, file->path, &length, LENGTH_BYTES, 0));
    if (!memcmp(&length, "version ", LENGTH_BYTES))
        return HX_FAIL(HX_CORRUPT, "%s is a Git LFS pointer, not the weights; run git lfs pull", file->path);
    length = le64toh(length);
    if (length > MAX_HEADER_BYTES)
        return HX_FAIL(HX_CORRUPT, "%s is not a safetensors file; %s", file->path, file->remedy);
    file->data_offset = LENGTH_BYTES + length;
    if (file->data_offset > (uint64_t)info.st_size)
        return HX_FAIL(HX_CORRUPT, "%s is truncated within its header; %s", file->path, file->remedy);
    file->data_bytes = (uint64_t)info.st_size - file->data_offset;
    return HX_OK;
}

static hx_status read_header(hx_checkpoint *checkpoint, const shard *file)
{
    size_t length = file->data_offset - LENGTH_BYTES;
    char *text = malloc(length + 1);
    if (!text)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_file_read_at(file->fd, file->path, text, length, LENGTH_BYTES);
    if (status == HX_OK) {
        json_error_t error;
        json_t *header = json_loadb(text, length, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
        status = json_is_object(header) ? add_entries(checkpoint, file, header)
                                        : HX_FAIL(HX_CORRUPT, "%s has a malformed header (%s); %s", file->path,
                                                  header ? "not an object" : error.text, file->remedy);
        json_decref(header);
    }
    free(text);
    return status;
}

static hx_status open_shard(hx_checkpoint *checkpoint, const char *path, const char *remedy)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block before it is refused */
    if (fd < 0)
        return hx_file_fail("open", path);
    shard *file = &checkpoint->shards[checkpoint->shard_count++];
    *file = (shard){.path = strdup(path), .remedy = remedy, .fd = fd};
    if (!file->path)
        return HX_OUT_OF_MEMORY();
    HX_TRY(locate_data(file));
    return read_header(checkpoint, file);
}

static hx_status open_shards(hx_checkpoint *checkpoint, const char *model_dir, const hx_file_name *names, size_t count)
{
    checkpoint->shards = calloc(count, sizeof *checkpoint->shards);
    if (!checkpoint->shards)
        return HX_OUT_OF_MEMORY();
    for (size_t i = 0; i < count; i++) {
        hx_path path;
        HX_TRY(hx_path_format(&path, "%s/%s", model_dir, names[i].text));
        HX_TRY(open_shard(checkpoint, path.text, "download it again"));
    }
    entry *entries = checkpoint->entries;
    assert(entries); /* there is at least one shard */
    qsort(entries, checkpoint->entry_count, sizeof *entries, compare_names);
    for (size_t i = 1; i < checkpoint->entry_count; i++) {
        if (compare_names(&entries[i - 1], &entries[i]) == 0)
            return malformed(entries[i].file, entries[i].name, "is in another shard too");
    }
    return HX_OK;
}

hx_status hx_checkpoint_open(const char *model_dir, hx_checkpoint **checkpoint_out)
{
    hx_file_name *names = NULL;
    size_t count = 0;
    HX_TRY(hx_weight_files(model_dir, &names, &count));
    hx_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    hx_status status = checkpoint ? open_shards(checkpoint, model_dir, names, count) : HX_OUT_OF_MEMORY();
    free(names);
    if (status != HX_OK) {
        hx_checkpoint_close(checkpoint);
        return status;
    }
    *checkpoint_out = checkpoint;
    return HX_OK;
}

hx_status hx_checkpoint_open_file(const char *path, const char *remedy, hx_checkpoint **checkpoint_out)
{
    hx_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (checkpoint)
        checkpoint->shards = calloc(1, sizeof *checkpoint->shards);
    hx_status status = checkpoint && checkpoint->shards ? open_shard(checkpoint, path, remedy) : HX_OUT_OF_MEMORY();
    if (status != HX_OK) {
        hx_checkpoint_close(checkpoint);
        return status;
    }
    assert(checkpoint->entries);
    qsort(checkpoint->entries, checkpoint->entry_count, sizeof *checkpoint->entries, compare_names);
    *checkpoint_out = checkpoint;
    return HX_OK;
}

void hx_checkpoint_close(hx_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->entry_count; i++)
        free(checkpoint->entries[i].name);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        close(checkpoint->shards[i].fd);
        free(checkpoint->shards[i].path);
    }
    json_decref(checkpoint->metadata);
    free(checkpoint->entries);
    free(checkpoint->shards);
    free(checkpoint);
}

static const entry *find_entry(const hx_checkpoint *checkpoint, const char *name)
{
    entry wanted = {.name = (char *)name};
    return bsearch(&wanted, checkpoint->entries, checkpoint->entry_count, sizeof wanted, compare_names);
}

bool hx_checkpoint_has(const hx_checkpoint *checkpoint, const char *name)
{
    return find_entry(checkpoint, name) != NULL;
}

static hx_status check_shape(const entry *tensor, hx_tensor_shape shape)
{
    const char *path = tensor->file->path, *remedy = "check that config.json belongs to these weights";
    if (shape.planes && (tensor->dimensions != 3 || tensor->shape[0] != shape.planes ||
                         tensor->shape[1] != shape.rows || tensor->columns != shape.columns))
        return HX_FAIL(HX_INVALID, "%s: tensor %s is not %u x %u x %u; %s", path, tensor->name, shape.planes,
                       shape.rows, shape.columns, remedy);
    if (!shape.planes && (tensor->dimensions > 2 || tensor->rows != shape.rows || tensor->columns != shape.columns))
        return HX_FAIL(HX_INVALID, "%s: tensor %s is %" PRIu64 " x %" PRIu64 "%s, not %u x %u; %s", path, tensor->name,
                       tensor->rows, tensor->columns, tensor->dimensions > 2 ? " in more than two dimensions" : "",
                       shape.rows, shape.columns, remedy);
    return HX_OK;
}

hx_status hx_checkpoint_find_part(const hx_checkpoint *checkpoint, const char *name, hx_tensor_shape shape,
                                  hx_tensor *tensor_out)
{
    const entry *tensor = find_entry(checkpoint, name);
    if (!tensor)
        return HX_FAIL(HX_NOT_FOUND, "%s%s: no tensor %s; check that config.json belongs to these weights",
                       checkpoint->shards[0].path, checkpoint->shard_count > 1 ? " and the other shards" : "", name);
    const shard *file = tensor->file;
    if (!dtype_of(tensor))
        return HX_FAIL(HX_UNSUPPORTED, "%s: tensor %s is %s; use the model's bf16, fp16, fp32 or E4M3 fp8 release",
                       file->path, name, tensor->dtype_name);
    HX_TRY(check_shape(tensor, shape));
    uint64_t plane_bytes = hx_dtype_bytes(dtype_of(tensor)) * shape.rows * shape.columns;
    *tensor_out = (hx_tensor){.dtype = dtype_of(tensor),
                              .rows = shape.rows,
                              .columns = shape.columns,
                              .fd = file->fd,
                              .path = file->path,
                              .offset = file->data_offset + tensor->begin + shape.plane * plane_bytes};
    return HX_OK;
}

hx_status hx_checkpoint_find(const hx_checkpoint *checkpoint, const char *name, uint32_t rows, uint32_t columns,
                             hx_tensor *tensor_out)
{
    return hx_checkpoint_find_part(checkpoint, name, (hx_tensor_shape){.rows = rows, .columns = columns}, tensor_out);
}

size_t hx_checkpoint_count(const hx_checkpoint *checkpoint)
{
    return checkpoint->entry_count;
}

bool hx_checkpoint_describe(const hx_checkpoint *checkpoint, const char *name, hx_raw_tensor *tensor_out)
{
    const entry *tensor = find_entry(checkpoint, name);
    if (!tensor)
        return false;
    *tensor_out = (hx_raw_tensor){.dtype_name = tensor->dtype_name,
                                  .dtype = dtype_of(tensor),
                                  .dimensions = tensor->dimensions,
                                  .fd = tensor->file->fd,
                                  .offset = tensor->file->data_offset + tensor->begin,
                                  .bytes = tensor->end - tensor->begin};
    memcpy(tensor_out->shape, tensor->shape, sizeof tensor->shape);
    return true;
}

const char *hx_checkpoint_metadata(const hx_checkpoint *checkpoint, const char *key)
{
    return hx_json_text(checkpoint->metadata, key, NULL);
}
