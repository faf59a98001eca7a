/* A safetensors file is a little-endian 64-bit length, a JSON header of that length, and the tensors back to back. */
#include "engine/model/checkpoint/safetensors.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text/json.h"

#include <endian.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_HEADER_BYTES (100 * HX_MIB)
enum { LENGTH_BYTES = 8 };

struct hx_safetensors {
    char *path;
    const char *remedy; /* only while it opens */
    int fd;
    uint64_t data_offset, data_bytes;
    hx_raw_tensor *tensors; /* by name */
    size_t count;
    json_t *metadata; /* may be NULL */
};

const char *hx_safetensors_dtype_name(hx_dtype dtype)
{
    static const char *const names[] = {[HX_FP16] = "F16", [HX_BF16] = "BF16", [HX_FP32] = "F32", [HX_FP8] = "F8_E4M3"};
    return names[dtype];
}

/* 0 for a type that is not loaded. Such tensors are harmless until one is asked for. */
static hx_dtype dtype_of(const hx_raw_tensor *tensor)
{
    for (hx_dtype dtype = HX_FP16; dtype <= HX_FP8; dtype++) {
        if (!strcmp(tensor->dtype_name, hx_safetensors_dtype_name(dtype)))
            return dtype;
    }
    return 0;
}

static hx_status malformed(const hx_safetensors *file, const char *name, const char *cause)
{
    return HX_FAIL(HX_CORRUPT, "%s is malformed: tensor %.100s %s; %s", file->path, name, cause, file->remedy);
}

static bool parse_shape(const json_t *shape, hx_raw_tensor *tensor)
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

static hx_status parse_tensor(const hx_safetensors *file, const json_t *fields, hx_raw_tensor *tensor)
{
    const char *dtype_name = hx_json_text(fields, "dtype", NULL);
    if (!dtype_name || !parse_shape(hx_json_get(fields, "shape"), tensor))
        return malformed(file, tensor->name, "has no valid dtype and shape");
    snprintf(tensor->dtype_name, sizeof tensor->dtype_name, "%s", dtype_name);
    tensor->dtype = dtype_of(tensor);
    const json_t *offsets = hx_json_get(fields, "data_offsets");
    uint64_t begin, end;
    if (json_array_size(offsets) != 2 || !hx_json_unsigned(json_array_get(offsets, 1), INT64_MAX, &end) ||
        !hx_json_unsigned(json_array_get(offsets, 0), end, &begin))
        return malformed(file, tensor->name, "has no valid data_offsets");
    if (end > file->data_bytes)
        return HX_FAIL(HX_CORRUPT, "%s is truncated: tensor %.100s ends past the end of the file; %s", file->path,
                       tensor->name, file->remedy);
    tensor->offset = file->data_offset + begin;
    tensor->bytes = end - begin;
    uint64_t bytes = hx_dtype_bytes(tensor->dtype);
    if (bytes && (__builtin_mul_overflow(bytes, tensor->rows, &bytes) ||
                  __builtin_mul_overflow(bytes, tensor->columns, &bytes) || bytes != tensor->bytes))
        return malformed(file, tensor->name, "has a shape that does not fit its data_offsets");
    return HX_OK;
}

static int compare_places(const void *left, const void *right)
{
    const hx_raw_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const hx_raw_tensor *)left)->name, ((const hx_raw_tensor *)right)->name);
}

/* The format allows no gaps, so a file with bytes added anywhere is caught here rather than read askew. */
static hx_status check_back_to_back(hx_safetensors *file)
{
    qsort(file->tensors, file->count, sizeof *file->tensors, compare_places);
    uint64_t end = file->data_offset;
    for (size_t i = 0; i < file->count; end += file->tensors[i++].bytes) {
        if (file->tensors[i].offset != end)
            return malformed(file, file->tensors[i].name, "overlaps another or follows a gap");
    }
    if (end - file->data_offset != file->data_bytes)
        return HX_FAIL(HX_CORRUPT, "%s is malformed: it has bytes after its last tensor; %s", file->path, file->remedy);
    return HX_OK;
}

static hx_status list_tensors(hx_safetensors *file, json_t *header)
{
    file->metadata = json_incref(json_object_get(header, "__metadata__"));
    json_object_del(header, "__metadata__");
    file->tensors = calloc(json_object_size(header) + 1, sizeof *file->tensors);
    if (!file->tensors)
        return HX_OUT_OF_MEMORY();
    for (void *item = json_object_iter(header); item; item = json_object_iter_next(header, item)) {
        hx_raw_tensor *tensor = &file->tensors[file->count++];
        *tensor = (hx_raw_tensor){.name = strdup(json_object_iter_key(item)), .path = file->path, .fd = file->fd};
        if (!tensor->name)
            return HX_OUT_OF_MEMORY();
        HX_TRY(parse_tensor(file, json_object_iter_value(item), tensor));
    }
    HX_TRY(check_back_to_back(file));
    qsort(file->tensors, file->count, sizeof *file->tensors, compare_names);
    return HX_OK;
}

static hx_status locate_data(hx_safetensors *file)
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

static hx_status read_header(hx_safetensors *file)
{
    size_t length = file->data_offset - LENGTH_BYTES;
    char *text = malloc(length + 1);
    if (!text)
        return HX_OUT_OF_MEMORY();
    hx_status status = hx_file_read_at(file->fd, file->path, text, length, LENGTH_BYTES);
    if (status == HX_OK) {
        json_error_t error;
        json_t *header = json_loadb(text, length, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
        status = json_is_object(header) ? list_tensors(file, header)
                                        : HX_FAIL(HX_CORRUPT, "%s has a malformed header (%s); %s", file->path,
                                                  header ? "not an object" : error.text, file->remedy);
        json_decref(header);
    }
    free(text);
    return status;
}

static hx_status open_and_read(hx_safetensors *file, const char *path)
{
    file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block before it is refused */
    if (file->fd < 0)
        return hx_file_fail("open", path);
    file->path = strdup(path);
    if (!file->path)
        return HX_OUT_OF_MEMORY();
    HX_TRY(locate_data(file));
    return read_header(file);
}

hx_status hx_safetensors_open(const char *path, const char *remedy, hx_safetensors **file_out)
{
    hx_safetensors *file = calloc(1, sizeof *file);
    if (!file)
        return HX_OUT_OF_MEMORY();
    file->remedy = remedy;
    hx_status status = open_and_read(file, path);
    if (status != HX_OK) {
        hx_safetensors_close(file);
        return status;
    }
    *file_out = file;
    return HX_OK;
}

void hx_safetensors_close(hx_safetensors *file)
{
    if (!file)
        return;
    for (size_t i = 0; i < file->count; i++)
        free((char *)file->tensors[i].name);
    if (file->fd >= 0)
        close(file->fd);
    json_decref(file->metadata);
    free(file->tensors);
    free(file->path);
    free(file);
}

const char *hx_safetensors_path(const hx_safetensors *file)
{
    return file->path;
}

size_t hx_safetensors_count(const hx_safetensors *file)
{
    return file->count;
}

const hx_raw_tensor *hx_safetensors_at(const hx_safetensors *file, size_t index)
{
    return &file->tensors[index];
}

const hx_raw_tensor *hx_safetensors_find(const hx_safetensors *file, const char *name)
{
    return bsearch(&(hx_raw_tensor){.name = name}, file->tensors, file->count, sizeof *file->tensors, compare_names);
}

const char *hx_safetensors_metadata(const hx_safetensors *file, const char *key)
{
    return hx_json_text(file->metadata, key, NULL);
}
