#include "cli/store/group_file.h"

#include "base/error.h"
#include "base/file.h"
#include "base/hex.h"
#include "base/log.h"
#include "base/options/config_file.h"
#include "client/namespaces.h"

#include <stdlib.h>
#include <string.h>

#define MAX_FILE_BYTES (16 * HX_MIB)

/* The counts of a group, and of a namespace that has one geometry. */
static const struct {
    const char *name;
    size_t offset;
} counts[] = {{"layers", offsetof(hx_client_group, layers)},
              {"kv_heads", offsetof(hx_client_group, kv_heads)},
              {"head_dim", offsetof(hx_client_group, head_dim)},
              {"value_dim", offsetof(hx_client_group, value_dim)},
              {"latent_dim", offsetof(hx_client_group, latent_dim)},
              {"block_tokens", offsetof(hx_client_group, block_tokens)},
              {"compress_ratio", offsetof(hx_client_group, compress_ratio)},
              {"window_tokens", offsetof(hx_client_group, window_tokens)}};
enum { KIND = HX_COUNT(counts), DTYPE, KEYS_ONLY, CHUNKED, FIELDS };
static const char *const others[] = {"kind", "dtype", "keys_only", "chunked"};

static const char *field_name(size_t field)
{
    return field < KIND ? counts[field].name : others[field - KIND];
}

static uint32_t *count_in(hx_client_group *group, size_t field)
{
    return (uint32_t *)((char *)group + counts[field].offset);
}

/* ---- Writing */

/* It leaves out what is as if it were not set. */
static json_t *group_json(hx_client_group group)
{
    json_t *fields = json_pack("{ss ss}", "kind", group.kind, "dtype", group.dtype);
    group.value_dim = group.value_dim == group.head_dim ? 0 : group.value_dim;
    group.compress_ratio = group.compress_ratio == 1 ? 0 : group.compress_ratio;
    int failures = 0;
    for (size_t field = 0; field < KIND; field++)
        if (*count_in(&group, field))
            failures |= json_object_set_new(fields, field_name(field), json_integer(*count_in(&group, field)));
    if (group.keys_only)
        failures |= json_object_set_new(fields, field_name(KEYS_ONLY), json_true());
    if (group.chunked)
        failures |= json_object_set_new(fields, field_name(CHUNKED), json_true());
    if (failures)
        json_decref(fields);
    return failures ? NULL : fields;
}

json_t *hx_groups_json(const hx_client_namespace *space)
{
    json_t *list = json_array();
    for (size_t i = 0; i < space->group_count; i++) {
        if (json_array_append_new(list, group_json(space->groups[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

/* ---- Reading */

typedef struct group_reader {
    const char *wanted_name; /* in a list of namespaces */

    /* The present namespace. */
    char name[HX_MAX_NAME_BYTES + 1];
    hx_client_namespace space;
    hx_client_group own;   /* the fields that it has itself */
    hx_client_group group; /* the present one */
    uint32_t seen_fields;  /* of that group, a bit for each */

    size_t listed;
    bool found;
    char chosen_name[HX_MAX_NAME_BYTES + 1];
    hx_client_namespace chosen;
} group_reader;

static size_t find_field(const char *key)
{
    size_t field = 0;
    while (field < FIELDS && strcmp(key, field_name(field)) != 0)
        field++;
    return field;
}

/* The error is what follows the field's name. */
static hx_status read_count(const char *value, uint32_t *count_out)
{
    char *rest;
    uint64_t count = strtoull(value, &rest, 10);
    if (*value < '0' || *value > '9' || (*rest && strcmp(rest, ".0") != 0) || count > UINT32_MAX)
        return HX_FAIL(HX_INVALID, "is '%.40s'; give a whole number, in plain digits", value);
    *count_out = (uint32_t)count;
    return HX_OK;
}

static hx_status read_switch(const char *value, bool *on_out)
{
    *on_out = !strcasecmp(value, "true") || !strcasecmp(value, "yes");
    if (*on_out || !strcasecmp(value, "false") || !strcasecmp(value, "no"))
        return HX_OK;
    return HX_FAIL(HX_INVALID, "is '%.40s'; give true or false", value);
}

static hx_status visit_group(void *context, const char *key, const char *value, size_t item)
{
    group_reader *in = context;
    uint32_t number = (uint32_t)in->space.group_count;
    size_t field = find_field(key);
    if (field == FIELDS)
        return HX_FAIL(HX_INVALID,
                       "groups[%u].%.40s is no field; a group has kind, dtype, layers, kv_heads, head_dim, value_dim, "
                       "latent_dim, keys_only, block_tokens, compress_ratio, window_tokens and chunked",
                       number, key);
    if (item)
        return HX_FAIL(HX_INVALID, "groups[%u].%s is a list; give one value, such as a count", number, key);
    if (in->seen_fields & 1U << field)
        return HX_FAIL(HX_INVALID, "groups[%u].%s is set twice; keep one, or start a new group with a dash", number,
                       key);
    in->seen_fields |= 1U << field;
    hx_group_kind kind;
    hx_dtype dtype;
    if (field == KIND) {
        HX_TRY(hx_group_kind_parse(value, number, &kind));
        in->group.kind = hx_group_kind_name(kind);
    } else if (field == DTYPE) {
        HX_TRY(hx_group_dtype_parse(value, number, &dtype));
        in->group.dtype = hx_group_dtype_name(dtype);
    } else if ((field < KIND
                    ? read_count(value, count_in(&in->group, field))
                    : read_switch(value, field == CHUNKED ? &in->group.chunked : &in->group.keys_only)) != HX_OK) {
        return HX_FAIL(HX_INVALID, "groups[%u].%s %s", number, key, hx_last_error());
    }
    return HX_OK;
}

static hx_status end_group(void *context)
{
    static const char *const required[] = {"kind", "layers", "kv_heads", "head_dim", "dtype"};
    group_reader *in = context;
    if (in->space.group_count == HX_MAX_GROUPS)
        return HX_FAIL(HX_INVALID, "a namespace has at most %d groups; put layers that are alike in one",
                       HX_MAX_GROUPS);
    for (size_t i = 0; i < HX_COUNT(required); i++)
        if (!(in->seen_fields & 1U << find_field(required[i])))
            return HX_FAIL(HX_INVALID, "groups[%zu].%s is missing", in->space.group_count, required[i]);
    in->space.groups[in->space.group_count++] = in->group;
    in->group = (hx_client_group){0};
    in->seen_fields = 0;
    return HX_OK;
}

static hx_status read_dtype(const char *value, const char **dtype_out)
{
    hx_dtype dtype;
    *dtype_out = !strcmp(value, HX_CLIENT_OPAQUE) ? HX_CLIENT_OPAQUE : HX_CLIENT_GROUPS;
    if (!strcmp(value, *dtype_out))
        return HX_OK;
    HX_TRY(hx_dtype_parse(value, &dtype));
    *dtype_out = hx_dtype_name(dtype);
    return HX_OK;
}

/* It passes over the sizes and counts that a server reports. */
static hx_status visit_namespace(void *context, const char *key, const char *value, size_t item)
{
    group_reader *in = context;
    size_t field = find_field(key);
    if (item)
        return HX_FAIL(HX_INVALID, "%s is a list; give one value", key);
    if (field == DTYPE)
        return read_dtype(value, &in->space.dtype);
    if (field < KIND && read_count(value, count_in(&in->own, field)) != HX_OK)
        return HX_FAIL(HX_INVALID, "%s %s", key, hx_last_error());
    if (!strcmp(key, "fingerprint") && !hx_hex_parse(value, HX_KEY_BYTES, in->space.fingerprint))
        return HX_FAIL(HX_INVALID, "fingerprint is not %d bytes in hexadecimal", HX_KEY_BYTES);
    if (!strcmp(key, "block_bytes"))
        in->space.block_bytes = strtoull(value, NULL, 10);
    if (!strcmp(key, "name"))
        snprintf(in->name, sizeof in->name, "%s", value);
    return HX_OK;
}

static hx_status end_namespace(void *context)
{
    group_reader *in = context;
    if (!in->found) {
        in->found = !strcmp(in->name, in->wanted_name);
        memcpy(in->chosen_name, in->name, sizeof in->name);
        in->chosen = in->space;
        in->chosen.struct_size = sizeof in->chosen;
        in->chosen.layers = in->own.layers;
        in->chosen.kv_heads = in->own.kv_heads;
        in->chosen.head_dim = in->own.head_dim;
        in->chosen.latent_dim = in->own.latent_dim;
        in->chosen.block_tokens = in->own.block_tokens;
    }
    in->listed++;
    in->space = (hx_client_namespace){0};
    in->own = (hx_client_group){0};
    *in->name = 0;
    return HX_OK;
}

static const hx_config_map group_map = {.visit = visit_group, .end = end_group};
static const hx_config_map namespace_map = {
    .keys = "groups, block_tokens, fingerprint, name, layers, kv_heads, head_dim, latent_dim, dtype, block_bytes, "
            "token_bytes, resume_bytes, blocks",
    .visit = visit_namespace,
    .end = end_namespace,
    .list_key = "groups",
    .listed = &group_map};
static const hx_config_map list_map = {.keys = "namespaces", .list_key = "namespaces", .listed = &namespace_map};

static bool lists_namespaces(const char *bytes, size_t size)
{
    json_t *whole = json_loadb(bytes, size, 0, NULL);
    bool lists = json_object_get(whole, list_map.list_key) != NULL;
    json_decref(whole);
    return lists;
}

static hx_status read_description(const char *label, const char *bytes, size_t size, uint32_t block_tokens,
                                  group_reader *in, hx_namespace_spec *spec_out)
{
    bool is_list = lists_namespaces(bytes, size);
    HX_TRY(hx_config_bytes_read(label, bytes, size, is_list ? &list_map : &namespace_map, in));
    if (!is_list)
        HX_TRY(end_namespace(in));
    if (!in->found && in->listed != 1)
        return HX_FAIL(HX_INVALID,
                       "%s lists %zu namespaces, and none is called '%s'; give what `namespace show NS "
                       "--json` prints for one",
                       label, in->listed, in->wanted_name);
    hx_client_namespace *space = &in->chosen;
    if (!space->group_count && (!space->dtype || !strcmp(space->dtype, HX_CLIENT_GROUPS)))
        return HX_FAIL(HX_INVALID, "%s has no groups; list them under 'groups:'", label);
    if (!space->block_tokens && space->group_count)
        space->block_tokens = block_tokens;
    return hx_namespace_to_spec(space, spec_out) == HX_OK ? HX_OK
                                                          : HX_FAIL(HX_INVALID, "%s: %s", label, hx_last_error());
}

hx_status hx_group_file_read(const char *path, const char *name, uint32_t block_tokens, hx_namespace_spec *spec_out)
{
    char *bytes;
    size_t size;
    group_reader in = {.wanted_name = name};
    HX_TRY(hx_file_read(path, MAX_FILE_BYTES, &bytes, &size));
    hx_status status = read_description(path, bytes, size, block_tokens, &in, spec_out);
    free(bytes);
    HX_TRY(status);
    if (*in.chosen_name && !in.found && !hx_key_equal(&spec_out->fingerprint, &(hx_key){0}))
        hx_log(
            HX_LOG_WARNING,
            "%s has the fingerprint of '%s', so an equal namespace shares its blocks; for other weights, take it out",
            path, in.chosen_name);
    return HX_OK;
}

hx_status hx_groups_text_read(const char *label, const char *text, hx_namespace_spec *spec_out)
{
    char *whole;
    int size = asprintf(&whole, "{\"groups\": %s}", text);
    if (size < 0)
        return HX_OUT_OF_MEMORY();
    hx_status status = read_description(label, whole, (size_t)size, 0, &(group_reader){.wanted_name = ""}, spec_out);
    free(whole);
    return status;
}
