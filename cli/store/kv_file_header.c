/* The names, shapes and metadata of a context's file, and its token ids. */
#include "cli/store/kv_file.h"

#include "base/file.h"
#include "base/hex.h"
#include "cli/common/output.h"
#include "cli/store/group_file.h"
#include "client/namespaces.h"

#include <endian.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#define TOKENS "token_ids"
#define VERSION_KEY "helixkv_context"
#define VERSION "1"
#define GROUPS_VERSION "2" /* which a release without groups refuses */
#define GROUPS_KEY "groups"
#define CHECKSUM_KEY "xxh3_128"
enum { TOKENS_AT_ONCE = 4096 };

typedef struct tensor_form {
    char name[64];
    const char *dtype_name;
    hx_kv_strip strip;
    uint32_t heads;
    uint64_t entries;
} tensor_form;

static size_t count_tensors(const hx_kv_file *file)
{
    hx_kv_group last = hx_kv_file_group(file, hx_spec_group_count(&file->spec) - 1);
    return last.first_tensor + last.shape.layers * last.strip_count;
}

/* `nth` counts groups, layers and then strips. */
static tensor_form form_of(const hx_kv_file *file, size_t nth)
{
    uint32_t number = hx_spec_group_count(&file->spec) - 1;
    hx_kv_group group;
    while ((group = hx_kv_file_group(file, number)).first_tensor > nth)
        number--;
    nth -= group.first_tensor;
    hx_kv_strip strip = group.strips[nth % group.strip_count];
    tensor_form form = {"", strip.dtype == HX_RAW_BYTES ? "U8" : hx_safetensors_dtype_name(strip.dtype), strip,
                        group.shape.kv_heads, group.tensor_entries};
    int length = hx_spec_has_groups(&file->spec) ? snprintf(form.name, sizeof form.name, "groups.%u.", number) : 0;
    snprintf(form.name + length, sizeof form.name - (size_t)length, "layers.%zu.%s", nth / group.strip_count,
             strip.name);
    return form;
}

void hx_kv_file_close(hx_kv_file *file)
{
    if (file->parsed)
        free(file->tokens);
    free(file->offsets);
    hx_safetensors_close(file->parsed);
}

/* ---- Writing */

/* Metadata can only be text. */
static json_t *geometry_json(const hx_namespace_spec *spec)
{
    if (!hx_spec_has_groups(spec))
        return json_pack("{so so so so* ss}", "layers", json_sprintf("%u", spec->layers), "kv_heads",
                         json_sprintf("%u", spec->kv_heads), "head_dim", json_sprintf("%u", spec->head_dim),
                         "latent_dim", spec->latent_dim ? json_sprintf("%u", spec->latent_dim) : NULL, "dtype",
                         hx_dtype_name(spec->dtype));
    hx_client_namespace space;
    hx_namespace_from_spec(spec, &space);
    json_t *groups = hx_groups_json(&space);
    char *text = json_dumps(groups, 0);
    json_t *geometry = json_pack("{ss}", GROUPS_KEY, text);
    json_decref(groups);
    free(text);
    return geometry;
}

static json_t *metadata_json(const hx_kv_file *file, const char *checksum)
{
    char fingerprint[2 * HX_KEY_BYTES + 1], salt[2 * HX_MAX_SALT_BYTES + 1];
    const hx_namespace_spec *spec = &file->spec;
    hx_hex_format(spec->fingerprint.bytes, HX_KEY_BYTES, fingerprint);
    hx_hex_format(file->salt, file->salt_bytes, salt);
    json_t *names = json_pack("{ss ss ss}", VERSION_KEY, hx_spec_has_groups(spec) ? GROUPS_VERSION : VERSION, "name",
                              file->name, "namespace", file->namespace_name);
    return hx_json_join(hx_json_join(names, geometry_json(spec)),
                        json_pack("{so ss ss ss}", "block_tokens", json_sprintf("%u", hx_spec_step_tokens(spec)),
                                  "fingerprint", fingerprint, "salt_hex", salt, CHECKSUM_KEY, checksum));
}

static uint64_t id_bytes(const hx_kv_file *file)
{
    return file->token_count * sizeof(int64_t);
}

static uint64_t tensor_bytes(const tensor_form *form)
{
    return form->heads * form->entries * form->strip.entry_bytes;
}

/* Within the data, which starts with the token ids. With groups the widest values come first, so that all are aligned.
 */
static void place_tensors(hx_kv_file *file)
{
    uint64_t next = id_bytes(file);
    for (size_t value_bytes = sizeof(float); value_bytes; value_bytes /= 2) {
        for (size_t nth = 0, count = count_tensors(file); nth < count; nth++) {
            tensor_form form = form_of(file, nth);
            if (value_bytes == (hx_spec_has_groups(&file->spec) ? form.strip.entry_bytes / form.strip.width : 1)) {
                file->offsets[nth] = next;
                next += tensor_bytes(&form);
            }
        }
    }
}

/* Padded with spaces, so that the data is aligned. The caller frees it. NULL when out of memory. */
static char *format_header(const hx_kv_file *file, const char *checksum)
{
    json_t *header =
        json_pack("{so s{ss s[I] s[iI]}}", "__metadata__", metadata_json(file, checksum), TOKENS, "dtype", "I64",
                  "shape", (json_int_t)file->token_count, "data_offsets", 0, (json_int_t)id_bytes(file));
    int failures = 0;
    for (size_t nth = 0, count = count_tensors(file); nth < count; nth++) {
        tensor_form form = form_of(file, nth);
        uint64_t start = file->offsets[nth] - file->data_offset, end = start + tensor_bytes(&form);
        failures |= json_object_set_new(header, form.name,
                                        json_pack("{ss s[III] s[II]}", "dtype", form.dtype_name, "shape",
                                                  (json_int_t)form.heads, (json_int_t)form.entries,
                                                  (json_int_t)form.strip.width, "data_offsets", (json_int_t)start,
                                                  (json_int_t)end));
    }
    char *text = failures ? NULL : json_dumps(header, JSON_COMPACT), *padded = NULL;
    if (text && asprintf(&padded, "%-*s", (int)hx_round_up(strlen(text), sizeof(int64_t)), text) < 0)
        padded = NULL;
    json_decref(header);
    free(text);
    return padded;
}

hx_status hx_kv_file_plan(const char *path, int fd, const hx_client_context *context, hx_kv_file *file_out)
{
    const hx_client_namespace *space = context->space;
    const hx_client_chain *chain = context->chain;
    hx_kv_file *file = file_out;
    *file = (hx_kv_file){.path = path,
                         .fd = fd,
                         .name = context->name,
                         .namespace_name = context->namespace_name,
                         .tokens = (uint32_t *)chain->tokens,
                         .token_count = chain->token_count,
                         .salt_bytes = HX_MIN(chain->salt_bytes, sizeof file->salt),
                         .tensor_tokens = chain->token_count - chain->token_count % space->block_tokens};
    if (file->salt_bytes)
        memcpy(file->salt, chain->salt, file->salt_bytes);
    HX_TRY(hx_namespace_to_spec(space, &file->spec));
    size_t tensors = count_tensors(file);
    if (!(file->offsets = calloc(tensors, sizeof *file->offsets)))
        return HX_OUT_OF_MEMORY();
    place_tensors(file);
    char blank[HX_CHECKSUM_DIGITS + 1];
    snprintf(blank, sizeof blank, "%0*d", HX_CHECKSUM_DIGITS, 0);
    char *header = format_header(file, blank);
    if (!header)
        return HX_OUT_OF_MEMORY();
    file->data_offset = sizeof(uint64_t) + strlen(header);
    free(header);
    for (size_t nth = 0; nth < tensors; nth++)
        file->offsets[nth] += file->data_offset;
    return HX_OK;
}

static hx_status write_tokens(const hx_kv_file *file, uint64_t offset)
{
    for (size_t done = 0; done < file->token_count; done += TOKENS_AT_ONCE) {
        uint64_t ids[TOKENS_AT_ONCE];
        size_t count = HX_MIN(file->token_count - done, TOKENS_AT_ONCE);
        for (size_t i = 0; i < count; i++)
            ids[i] = htole64(file->tokens[done + i]);
        HX_TRY(hx_file_write_at(file->fd, file->path, ids, count * sizeof *ids, offset + done * sizeof *ids));
    }
    return HX_OK;
}

hx_status hx_kv_file_write_header(hx_kv_file *file, const char *checksum)
{
    char *header = format_header(file, checksum);
    if (!header)
        return HX_OUT_OF_MEMORY();
    uint64_t size = strlen(header), length = htole64(size);
    hx_status status = hx_file_write_at(file->fd, file->path, header, size, sizeof length);
    free(header);
    HX_TRY(status);
    HX_TRY(hx_file_write_at(file->fd, file->path, &length, sizeof length, 0));
    return write_tokens(file, sizeof length + size);
}

/* ---- Reading */

static hx_status find_tensor(const hx_kv_file *file, const char *name, hx_raw_tensor *tensor_out)
{
    const hx_raw_tensor *found = hx_safetensors_find(file->parsed, name);
    if (!found)
        return HX_FAIL(HX_INVALID,
                       "%s has no tensor %s; a context's file has just " TOKENS
                       ", and layers.N.keys and layers.N.values for each layer, or layers.N.latents with latent_dim in "
                       "its metadata, or with groups there groups.G.layers.N.*, and in fp8 their scales",
                       file->path, name);
    *tensor_out = *found;
    return HX_OK;
}

static hx_status read_ids(hx_kv_file *file, uint64_t offset, size_t width, bool is_signed)
{
    for (size_t done = 0; done < file->token_count; done += TOKENS_AT_ONCE) {
        uint8_t bytes[TOKENS_AT_ONCE * sizeof(uint64_t)];
        size_t count = HX_MIN(file->token_count - done, TOKENS_AT_ONCE);
        HX_TRY(hx_file_read_at(file->fd, file->path, bytes, count * width, offset + done * width));
        for (size_t i = 0; i < count; i++) {
            uint64_t id = 0;
            memcpy(&id, bytes + i * width, width);
            id = le64toh(id);
            if (id > (is_signed && width == sizeof(int32_t) ? INT32_MAX : UINT32_MAX))
                return HX_FAIL(HX_INVALID,
                               "%s: the token id at index %zu is negative or too large; ids run from 0 to %u",
                               file->path, done + i, UINT32_MAX);
            file->tokens[done + i] = (uint32_t)id;
        }
    }
    return HX_OK;
}

static hx_status read_tokens(hx_kv_file *file)
{
    hx_raw_tensor ids;
    HX_TRY(find_tensor(file, TOKENS, &ids));
    bool is_signed = *ids.dtype_name == 'I', is_integer = is_signed || *ids.dtype_name == 'U';
    size_t width = !is_integer ? 0 : !strcmp(ids.dtype_name + 1, "64") ? 8 : !strcmp(ids.dtype_name + 1, "32") ? 4 : 0;
    if (!width || ids.dimensions != 1 || ids.shape[0] > HX_MAX_CONTEXT_TOKENS || ids.bytes != ids.shape[0] * width)
        return HX_FAIL(HX_INVALID, "%s: " TOKENS " must be one row of at most %zu integers of 32 or 64 bits",
                       file->path, HX_MAX_CONTEXT_TOKENS);
    file->fd = ids.fd;
    file->token_count = ids.shape[0];
    file->tokens = malloc((file->token_count + 1) * sizeof *file->tokens);
    return file->tokens ? read_ids(file, ids.offset, width, is_signed) : HX_OUT_OF_MEMORY();
}

static const char *text_of(const hx_kv_file *file, const char *key, const char *fallback)
{
    const char *text = hx_safetensors_metadata(file->parsed, key);
    return text ? text : fallback;
}

static hx_status bad_metadata(const hx_kv_file *file, const char *key, const char *fault)
{
    return HX_FAIL(HX_INVALID, "%s: the metadata's %s, '%.80s', %s", file->path, key, text_of(file, key, ""), fault);
}

/* Leaves `number` as it is if the file has no such key. */
static hx_status read_number(const hx_kv_file *file, const char *key, uint32_t *number)
{
    const char *text = text_of(file, key, NULL);
    if (!text)
        return HX_OK;
    uint64_t value = strtoull(text, NULL, 10);
    if (text[strspn(text, "0123456789")] || !value || value > UINT32_MAX)
        return bad_metadata(file, key, "is not a positive whole number");
    if (*number && *number != value)
        return bad_metadata(file, key, "does not match the tensors");
    *number = (uint32_t)value;
    return HX_OK;
}

static hx_status locate_tensor(hx_kv_file *file, size_t nth)
{
    tensor_form form = form_of(file, nth);
    hx_raw_tensor found;
    HX_TRY(find_tensor(file, form.name, &found));
    uint64_t bytes = form.strip.entry_bytes;
    if (strcmp(found.dtype_name, form.dtype_name) != 0 || found.dimensions != 3 || found.shape[0] != form.heads ||
        found.shape[1] != form.entries || found.shape[2] != form.strip.width ||
        __builtin_mul_overflow(bytes, found.shape[0], &bytes) ||
        __builtin_mul_overflow(bytes, found.shape[1], &bytes) || bytes != found.bytes)
        return HX_FAIL(HX_INVALID,
                       "%s: %s must have the dtype and shape of %s, or of its scales: %s, [%u, %" PRIu64 ", %u]",
                       file->path, form.name,
                       hx_spec_has_groups(&file->spec) ? "its group after these tokens" : form_of(file, 0).name,
                       form.dtype_name, form.heads, form.entries, form.strip.width);
    file->offsets[nth] = found.offset;
    return HX_OK;
}

static hx_status locate_tensors(hx_kv_file *file)
{
    size_t tensors = count_tensors(file);
    file->offsets = calloc(tensors, sizeof *file->offsets);
    if (!file->offsets)
        return HX_OUT_OF_MEMORY();
    for (size_t nth = 0; nth < tensors; nth++)
        HX_TRY(locate_tensor(file, nth));
    return HX_OK;
}

/* With groups the metadata has the geometry, which the tensors must match. */
static hx_status read_groups(hx_kv_file *file, const char *text)
{
    if (hx_groups_text_read("the metadata's " GROUPS_KEY, text, &file->spec) != HX_OK)
        return HX_FAIL(HX_INVALID, "%s: %s", file->path, hx_last_error());
    if (!hx_spec_has_groups(&file->spec))
        return bad_metadata(file, GROUPS_KEY, "is one plain geometry; leave it out, and name the tensors layers.N.*");
    uint32_t step_tokens = hx_spec_step_tokens(&file->spec);
    HX_TRY(read_number(file, "block_tokens", &step_tokens));
    HX_TRY(locate_tensors(file));
    if (hx_safetensors_count(file->parsed) != count_tensors(file) + 1)
        return bad_metadata(file, GROUPS_KEY, "does not account for all of the tensors");
    return HX_OK;
}

/* The geometry is the tensors' own, except for where a latent ends. */
static hx_status read_shapes(hx_kv_file *file)
{
    hx_namespace_spec *spec = &file->spec;
    HX_TRY(read_number(file, "latent_dim", &spec->latent_dim));
    spec->dtype = HX_FP16;
    spec->head_dim = 1; /* until the first tensor, whose name needs these, says otherwise */
    hx_raw_tensor first;
    HX_TRY(find_tensor(file, form_of(file, 0).name, &first));
    hx_dtype dtype = first.dtype;
    if (!dtype || first.dimensions != 3 || first.shape[0] > UINT32_MAX || first.shape[2] > UINT32_MAX)
        return HX_FAIL(HX_INVALID,
                       "%s: %s must be F16, BF16, F32 or F8_E4M3, in the shape [kv heads, tokens, head dim]",
                       file->path, form_of(file, 0).name);
    spec->dtype = dtype;
    spec->kv_heads = (uint32_t)first.shape[0];
    file->tensor_tokens = first.shape[1];
    spec->head_dim = (uint32_t)first.shape[2];
    spec->layers = (uint32_t)hx_div_up(hx_safetensors_count(file->parsed) - 1, hx_kv_file_group(file, 0).strip_count);
    return locate_tensors(file);
}

static hx_status read_geometry(hx_kv_file *file)
{
    hx_namespace_spec *spec = &file->spec;
    HX_TRY(read_shapes(file));
    HX_TRY(read_number(file, "layers", &spec->layers));
    HX_TRY(read_number(file, "kv_heads", &spec->kv_heads));
    HX_TRY(read_number(file, "head_dim", &spec->head_dim));
    HX_TRY(read_number(file, "block_tokens", &spec->block_tokens));
    hx_dtype dtype;
    if (hx_dtype_parse(text_of(file, "dtype", hx_dtype_name(spec->dtype)), &dtype) != HX_OK || dtype != spec->dtype)
        return bad_metadata(file, "dtype", "does not match the tensors");
    return HX_OK;
}

static hx_status read_identity(hx_kv_file *file)
{
    hx_namespace_spec *spec = &file->spec;
    const char *fingerprint = text_of(file, "fingerprint", NULL), *salt = text_of(file, "salt_hex", "");
    if (fingerprint && !hx_hex_parse(fingerprint, HX_KEY_BYTES, spec->fingerprint.bytes))
        return bad_metadata(file, "fingerprint", "is not 32 bytes in hexadecimal");
    file->salt_bytes = strlen(salt) / 2;
    if (file->salt_bytes > sizeof file->salt || !hx_hex_parse(salt, file->salt_bytes, file->salt))
        return bad_metadata(file, "salt_hex", "is not up to 1,024 bytes in hexadecimal");
    file->name = text_of(file, "name", "");
    file->namespace_name = text_of(file, "namespace", "");
    file->checksum = text_of(file, CHECKSUM_KEY, NULL);
    return HX_OK;
}

hx_status hx_kv_file_open(const char *path, hx_kv_file *file_out)
{
    *file_out = (hx_kv_file){.path = path};
    HX_TRY(hx_safetensors_open(path, "copy or export it again", &file_out->parsed));
    const char *version = text_of(file_out, VERSION_KEY, VERSION), *groups = text_of(file_out, GROUPS_KEY, NULL);
    if (strcmp(version, VERSION) != 0 && strcmp(version, GROUPS_VERSION) != 0)
        return bad_metadata(file_out, VERSION_KEY, "is a version that this release cannot read; upgrade helixkv");
    HX_TRY(read_tokens(file_out));
    HX_TRY(groups ? read_groups(file_out, groups) : read_geometry(file_out));
    return read_identity(file_out);
}
