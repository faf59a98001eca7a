#include "engine/model/checkpoint/checkpoint.h"

#include "base/error.h"
#include "engine/model/checkpoint/safetensors.h"
#include "engine/model/checkpoint/weight_files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define REMEDY "download it again"

struct hx_checkpoint {
    const hx_raw_tensor **tensors; /* of all the files, by name */
    size_t tensor_count;
    size_t file_count;
    hx_safetensors *files[];
};

static int compare_names(const void *left, const void *right)
{
    return strcmp((*(const hx_raw_tensor *const *)left)->name, (*(const hx_raw_tensor *const *)right)->name);
}

/* One list, so that a look-up need not ask each of hundreds of files. */
static hx_status merge_tensors(hx_checkpoint *checkpoint)
{
    size_t total = 0;
    for (size_t file = 0; file < checkpoint->file_count; file++)
        total += hx_safetensors_count(checkpoint->files[file]);
    const hx_raw_tensor **tensors = checkpoint->tensors = calloc(total + 1, sizeof *tensors);
    if (!tensors)
        return HX_OUT_OF_MEMORY();
    for (size_t file = 0; file < checkpoint->file_count; file++)
        for (size_t i = 0; i < hx_safetensors_count(checkpoint->files[file]); i++)
            tensors[checkpoint->tensor_count++] = hx_safetensors_at(checkpoint->files[file], i);
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, compare_names);
    for (size_t i = 1; i < checkpoint->tensor_count; i++) {
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return HX_FAIL(HX_CORRUPT, "%s is malformed: tensor %.100s is in another shard too; " REMEDY,
                           tensors[i]->path, tensors[i]->name);
    }
    return HX_OK;
}

static hx_status open_files(hx_checkpoint *checkpoint, const char *model_dir, const hx_file_name *names, size_t count)
{
    checkpoint->file_count = count;
    for (size_t i = 0; i < count; i++) {
        hx_path path;
        HX_TRY(hx_path_format(&path, "%s/%s", model_dir, names[i].text));
        HX_TRY(hx_safetensors_open(path.text, REMEDY, &checkpoint->files[i]));
    }
    return merge_tensors(checkpoint);
}

hx_status hx_checkpoint_open(const char *model_dir, hx_checkpoint **checkpoint_out)
{
    hx_file_name *names = NULL;
    size_t count = 0;
    HX_TRY(hx_weight_files(model_dir, &names, &count));
    hx_checkpoint *checkpoint = calloc(1, sizeof *checkpoint + count * sizeof *checkpoint->files);
    hx_status status = checkpoint ? open_files(checkpoint, model_dir, names, count) : HX_OUT_OF_MEMORY();
    free(names);
    if (status != HX_OK) {
        hx_checkpoint_close(checkpoint);
        return status;
    }
    *checkpoint_out = checkpoint;
    return HX_OK;
}

void hx_checkpoint_close(hx_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        hx_safetensors_close(checkpoint->files[i]);
    free(checkpoint->tensors);
    free(checkpoint);
}

static const hx_raw_tensor *find_tensor(const hx_checkpoint *checkpoint, const char *name)
{
    const hx_raw_tensor *wanted = &(hx_raw_tensor){.name = name};
    const hx_raw_tensor **found =
        bsearch(&wanted, checkpoint->tensors, checkpoint->tensor_count, sizeof wanted, compare_names);
    return found ? *found : NULL;
}

bool hx_checkpoint_has(const hx_checkpoint *checkpoint, const char *name)
{
    return find_tensor(checkpoint, name) != NULL;
}

static hx_status check_shape(const hx_raw_tensor *tensor, hx_tensor_shape shape)
{
    const char *path = tensor->path, *remedy = "check that config.json belongs to these weights";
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
    const hx_raw_tensor *tensor = find_tensor(checkpoint, name);
    if (!tensor)
        return HX_FAIL(HX_NOT_FOUND, "%s%s: no tensor %s; check that config.json belongs to these weights",
                       hx_safetensors_path(checkpoint->files[0]),
                       checkpoint->file_count > 1 ? " and the other shards" : "", name);
    if (!tensor->dtype)
        return HX_FAIL(HX_UNSUPPORTED, "%s: tensor %s is %s; use the model's bf16, fp16, fp32 or E4M3 fp8 release",
                       tensor->path, name, tensor->dtype_name);
    HX_TRY(check_shape(tensor, shape));
    uint64_t plane_bytes = hx_dtype_bytes(tensor->dtype) * shape.rows * shape.columns;
    *tensor_out = (hx_tensor){.dtype = tensor->dtype,
                              .rows = shape.rows,
                              .columns = shape.columns,
                              .fd = tensor->fd,
                              .path = tensor->path,
                              .offset = tensor->offset + shape.plane * plane_bytes};
    return HX_OK;
}

hx_status hx_checkpoint_find(const hx_checkpoint *checkpoint, const char *name, uint32_t rows, uint32_t columns,
                             hx_tensor *tensor_out)
{
    return hx_checkpoint_find_part(checkpoint, name, (hx_tensor_shape){.rows = rows, .columns = columns}, tensor_out);
}
