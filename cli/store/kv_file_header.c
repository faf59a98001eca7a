/* The names, shapes and metadata of a context's file, and its token ids. */
#include "cli/store/kv_file.h"

#include "base/file.h"
#include "base/hex.h"

#include <endian.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#define TOKENS "token_ids"
#define VERSION_KEY "helixkv_context"
#define VERSION "1"
#define CHECKSUM_KEY "xxh3_128"
enum { TOKENS_AT_ONCE = 4096 };

typedef struct tensor_form {
    char name[48];
    const char *dtype_name;
    uint32_t width;
} tensor_form;

/* `nth` counts layers and then strips. */
static tensor_form form_of(const hx_namespace_spec *spec, size_t nth)
{
    static const char *const names[2][4] = {{"keys", "values", "key_scales", "value_scales"},
                                            {"latents", "latent_scales"}};
    size_t strips = hx_kv_file_strips(spec);
    bool is_plane = nth % strips < hx_spec_planes(spec);
    tensor_form form = {"", hx_safetensors_dtype_name(is_plane ? spec->dtype : HX_FP32), is_plane ? spec->head_dim : 1};
    snprintf(form.name, sizeof form.name, "layers.%zu.%s", nth / strips, names[spec->latent_dim != 0][nth % strips]);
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

static json_t *metadata_json(const hx_kv_file *file, const char *checksum)
{
    char fingerprint[2 * HX_KEY_BYTES + 1], salt[2 * HX_MAX_SALT_BYTES + 1];
    const hx_namespace_spec *spec = &file->spec;
    hx_hex_format(spec->fingerprint.bytes, HX_KEY_BYTES, fingerprint);
    hx_hex_format(file->salt, file->salt_bytes, salt);
    return json_pack("{ss ss ss so so so so* ss so ss ss ss}", VERSION_KEY, VERSION, "name", file->name, "namespace",
                     file->namespace_name, "layers", json_sprintf("%u", spec->layers), "kv_heads",
                     json_sprintf("%u", spec->kv_heads), "head_dim", json_sprintf("%u", spec->head_dim), "latent_dim",
                     spec->latent_dim ? json_sprintf("%u", spec->latent_dim) : NULL, "dtype",
                     hx_dtype_name(spec->dtype), "block_tokens", json_sprintf("%u", spec->block_tokens), "fingerprint",
                     fingerprint, "salt_hex", salt, CHECKSUM_KEY, checksum);
}

static uint64_t id_bytes(const hx_kv_file *file)
{
    return file->token_count * sizeof(int64_t);
}

/* Within the data, which starts with the token ids. */
static uint64_t tensor_start(const hx_kv_file *file, size_t nth)
{
    size_t strips = hx_kv_file_strips(&file->spec);
    uint64_t start = id_bytes(file) + nth / strips * (hx_kv_file_bytes(file) / file->spec.layers);
    for (size_t strip = 0; strip < nth % strips; strip++)
        start += file->spec.kv_heads * file->tensor_tokens * hx_kv_file_token_bytes(&file->spec, strip);
    return start;
}

/* Padded with spaces, so that the data is aligned. The caller frees it. NULL when out of memory. */
static char *format_header(const hx_kv_file *file, const char *checksum)
{
    json_t *header =
        json_pack("{so s{ss s[I] s[iI]}}", "__metadata__", metadata_json(file, checksum), TOKENS, "dtype", "I64",
                  "shape", (json_int_t)file->token_count, "data_offsets", 0, (json_int_t)id_bytes(file));
    int failures = 0;
    for (size_t nth = 0; nth < file->spec.layers * hx_kv_file_strips(&file->spec); nth++) {
        tensor_form form = form_of(&file->spec, nth);
        failures |= json_object_set_new(
            header, form.name,
            json_pack("{ss s[III] s[II]}", "dtype", form.dtype_name, "shape", (json_int_t)file->spec.kv_heads,
                      (json_int_t)file->tensor_tokens, (json_int_t)form.width, "data_offsets",
                      (json_int_t)tensor_start(file, nth), (json_int_t)tensor_start(file, nth + 1)));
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
                         .spec = {.layers = space->layers,
                                  .kv_heads = space->kv_heads,
                                  .head_dim = space->head_dim,
                                  .latent_dim = (uint32_t)space->latent_dim,
                                  .block_tokens = space->block_tokens},
                         .tokens = (uint32_t *)chain->tokens,
                         .token_count = chain->token_count,
                         .salt_bytes = HX_MIN(chain->salt_bytes, sizeof file->salt),
                         .tensor_tokens = chain->token_count - chain->token_count % space->block_tokens};
    memcpy(file->spec.fingerprint.bytes, space->fingerprint, HX_KEY_BYTES);
    if (file->salt_bytes)
        memcpy(file->salt, chain->salt, file->salt_bytes);
    HX_TRY(hx_dtype_parse(space->dtype, &file->spec.dtype));
    HX_TRY(hx_spec_check(&file->spec));
    char blank[HX_CHECKSUM_DIGITS + 1];
    snprintf(blank, sizeof blank, "%0*d", HX_CHECKSUM_DIGITS, 0);
    char *header = format_header(file, blank);
    size_t tensors = space->layers * hx_kv_file_strips(&file->spec);
    file->offsets = header ? calloc(tensors, sizeof *file->offsets) : NULL;
    for (size_t nth = 0; file->offsets && nth < tensors; nth++)
        file->offsets[nth] = sizeof(uint64_t) + strlen(header) + tensor_start(file, nth);
    free(header);
    return file->offsets ? HX_OK : HX_OUT_OF_MEMORY();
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
                       "its metadata, and in fp8 their scales",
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
    const hx_namespace_spec *spec = &file->spec;
    tensor_form form = form_of(spec, nth);
    hx_raw_tensor found;
    HX_TRY(find_tensor(file, form.name, &found));
    uint64_t bytes = hx_kv_file_token_bytes(spec, nth % hx_kv_file_strips(spec));
    if (strcmp(found.dtype_name, form.dtype_name) != 0 || found.dimensions != 3 || found.shape[0] != spec->kv_heads ||
        found.shape[1] != file->tensor_tokens || found.shape[2] != form.width ||
        __builtin_mul_overflow(bytes, found.shape[0], &bytes) ||
        __builtin_mul_overflow(bytes, found.shape[1], &bytes) || bytes != found.bytes)
        return HX_FAIL(HX_INVALID,
                       "%s: %s must have the dtype and shape of %s, or of its scales: %s, [%u, %" PRIu64 ", %u]",
                       file->path, form.name, form_of(spec, 0).name, form.dtype_name, spec->kv_heads,
                       file->tensor_tokens, form.width);
    file->offsets[nth] = found.offset;
    return HX_OK;
}

/* The geometry is the tensors' own, except for where a latent ends. */
static hx_status read_shapes(hx_kv_file *file)
{
    hx_namespace_spec *spec = &file->spec;
    HX_TRY(read_number(file, "latent_dim", &spec->latent_dim));
    spec->dtype = HX_FP16;
    hx_raw_tensor first;
    HX_TRY(find_tensor(file, form_of(spec, 0).name, &first));
    hx_dtype dtype = first.dtype;
    if (!dtype || first.dimensions != 3 || first.shape[0] > UINT32_MAX || first.shape[2] > UINT32_MAX)
        return HX_FAIL(HX_INVALID,
                       "%s: %s must be F16, BF16, F32 or F8_E4M3, in the shape [kv heads, tokens, head dim]",
                       file->path, form_of(spec, 0).name);
    spec->dtype = dtype;
    spec->kv_heads = (uint32_t)first.shape[0];
    file->tensor_tokens = first.shape[1];
    spec->head_dim = (uint32_t)first.shape[2];
    spec->layers = (uint32_t)hx_div_up(hx_safetensors_count(file->parsed) - 1, hx_kv_file_strips(spec));
    size_t tensors = spec->layers * hx_kv_file_strips(spec);
    file->offsets = calloc(tensors, sizeof *file->offsets);
    if (!file->offsets)
        return HX_OUT_OF_MEMORY();
    for (size_t nth = 0; nth < tensors; nth++)
        HX_TRY(locate_tensor(file, nth));
    return HX_OK;
}

static hx_status read_metadata(hx_kv_file *file)
{
    hx_namespace_spec *spec = &file->spec;
    HX_TRY(read_number(file, "layers", &spec->layers));
    HX_TRY(read_number(file, "kv_heads", &spec->kv_heads));
    HX_TRY(read_number(file, "head_dim", &spec->head_dim));
    HX_TRY(read_number(file, "block_tokens", &spec->block_tokens));
    hx_dtype dtype;
    if (hx_dtype_parse(text_of(file, "dtype", hx_dtype_name(spec->dtype)), &dtype) != HX_OK || dtype != spec->dtype)
        return bad_metadata(file, "dtype", "does not match the tensors");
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
    if (strcmp(text_of(file_out, VERSION_KEY, VERSION), VERSION) != 0)
        return bad_metadata(file_out, VERSION_KEY, "is a version that this release cannot read; upgrade helixkv");
    HX_TRY(read_tokens(file_out));
    HX_TRY(read_shapes(file_out));
    return read_metadata(file_out);
}
