#include "client/namespaces.h"

#include "base/error.h"
#include "client/sized_struct.h"
#include "rpc/dataplane/schema/spec_message.h"

#include <string.h>

_Static_assert(HX_CLIENT_MAX_GROUPS == HX_MAX_GROUPS && sizeof(hx_client_group) == 64, "a promise to programs");

/* ---- From messages */

static hx_client_group read_group(const Helixkv__V1__Group *group)
{
    const char *kind = hx_group_kind_name((hx_group_kind)group->kind);
    return (hx_client_group){.kind = kind ? kind : "unknown",
                             .dtype = hx_group_dtype_name((hx_dtype)group->dtype),
                             .layers = group->layers,
                             .kv_heads = group->kv_heads,
                             .head_dim = group->head_dim,
                             .block_tokens = group->block_tokens,
                             .value_dim = group->value_dim,
                             .latent_dim = group->latent_dim,
                             .compress_ratio = group->compress_ratio,
                             .window_tokens = group->window_tokens,
                             .keys_only = group->keys_only,
                             .chunked = group->chunked};
}

static void read_spec(const Helixkv__V1__NamespaceSpec *spec, hx_client_namespace *info_out)
{
    const char *dtype = spec->opaque_block_bytes ? HX_CLIENT_OPAQUE : hx_dtype_name((hx_dtype)spec->dtype);
    *info_out = (hx_client_namespace){.struct_size = sizeof *info_out,
                                      .layers = spec->layers,
                                      .kv_heads = spec->kv_heads,
                                      .head_dim = spec->head_dim,
                                      .block_tokens = spec->block_tokens,
                                      .dtype = spec->n_groups ? HX_CLIENT_GROUPS : dtype,
                                      .block_bytes = spec->opaque_block_bytes,
                                      .latent_dim = spec->latent_dim,
                                      .group_count = spec->n_groups};
    memcpy(info_out->fingerprint, spec->fingerprint.data, sizeof info_out->fingerprint);
    for (size_t i = 0; i < spec->n_groups; i++)
        info_out->groups[i] = read_group(spec->groups[i]);
}

hx_status hx_namespace_read(const Helixkv__V1__Namespace *message, hx_client_namespace *info_out)
{
    const Helixkv__V1__NamespaceSpec *spec = message ? message->spec : NULL;
    if (!spec || !spec->block_tokens || spec->fingerprint.len != sizeof info_out->fingerprint ||
        spec->n_groups > HX_MAX_GROUPS)
        return HX_FAIL(HX_IO, "the server described a namespace without a whole spec");
    read_spec(spec, info_out);
    info_out->block_bytes = message->block_bytes;
    info_out->blocks = message->blocks;
    return HX_OK;
}

void hx_namespace_from_spec(const hx_namespace_spec *spec, hx_client_namespace *info_out)
{
    hx_spec_message message;
    read_spec(hx_spec_describe(spec, &message), info_out);
}

/* ---- To messages */

static hx_status describe_group(const hx_client_group *group, uint32_t number, Helixkv__V1__Group *message_out)
{
    hx_group_kind kind;
    hx_dtype dtype;
    HX_TRY(hx_group_kind_parse(group->kind, number, &kind));
    HX_TRY(hx_group_dtype_parse(group->dtype, number, &dtype));
    if (memcmp(group->reserved, (hx_client_group){0}.reserved, sizeof group->reserved) != 0)
        return HX_FAIL(HX_UNSUPPORTED, "groups[%u] sets a field that libhelixkv " HX_VERSION " lacks; upgrade it",
                       number);
    helixkv__v1__group__init(message_out);
    message_out->kind = (Helixkv__V1__GroupKind)kind;
    message_out->dtype = (Helixkv__V1__Dtype)dtype;
    message_out->layers = group->layers;
    message_out->kv_heads = group->kv_heads;
    message_out->head_dim = group->head_dim;
    message_out->block_tokens = group->block_tokens;
    message_out->value_dim = group->value_dim;
    message_out->latent_dim = group->latent_dim;
    message_out->compress_ratio = group->compress_ratio;
    message_out->window_tokens = group->window_tokens;
    message_out->keys_only = group->keys_only;
    message_out->chunked = group->chunked;
    return HX_OK;
}

static hx_status describe_groups(const hx_client_namespace *given, hx_spec_message *message)
{
    /* A server from before groups would take the geometry alone. */
    if (given->layers || given->kv_heads || given->head_dim || given->latent_dim ||
        (given->dtype && strcmp(given->dtype, HX_CLIENT_GROUPS) != 0))
        return HX_FAIL(HX_INVALID, "a namespace with groups has no layers, kv_heads, head_dim, dtype or latent_dim of "
                                   "its own; set them in each group");
    if (given->group_count > HX_MAX_GROUPS)
        return HX_FAIL(HX_INVALID, "a namespace has 1 to %d groups, not %zu", HX_MAX_GROUPS, given->group_count);
    message->whole.groups = message->list;
    message->whole.n_groups = given->group_count;
    for (uint32_t i = 0; i < given->group_count; i++)
        HX_TRY(describe_group(&given->groups[i], i, message->list[i] = &message->groups[i]));
    return HX_OK;
}

/* The message borrows the fingerprint. */
static hx_status describe(hx_client_namespace *given, hx_spec_message *message)
{
    Helixkv__V1__NamespaceSpec *wanted = &message->whole;
    helixkv__v1__namespace_spec__init(wanted);
    wanted->layers = given->layers;
    wanted->kv_heads = given->kv_heads;
    wanted->head_dim = given->head_dim;
    wanted->latent_dim = HX_MIN(given->latent_dim, UINT32_MAX);
    wanted->block_tokens = given->block_tokens;
    wanted->fingerprint = (ProtobufCBinaryData){sizeof given->fingerprint, given->fingerprint};
    if (given->group_count)
        return describe_groups(given, message);
    if (given->dtype && !strcmp(given->dtype, HX_CLIENT_OPAQUE)) {
        wanted->opaque_block_bytes = given->block_bytes;
        return given->block_bytes ? HX_OK : HX_FAIL(HX_INVALID, "an opaque namespace needs a block size above 0");
    }
    hx_dtype dtype;
    HX_TRY(hx_dtype_parse(given->dtype ? given->dtype : "", &dtype));
    wanted->dtype = (Helixkv__V1__Dtype)dtype;
    return HX_OK;
}

hx_status hx_namespace_to_spec(const hx_client_namespace *info, hx_namespace_spec *spec_out)
{
    hx_client_namespace given;
    hx_spec_message message;
    HX_TRY(hx_sized_struct_read(info, &given, sizeof given));
    HX_TRY(describe(&given, &message));
    HX_TRY(hx_spec_read(&message.whole, spec_out));
    return hx_spec_check(spec_out);
}

/* ---- Calls */

hx_status hx_client_create_namespace(hx_client *client, const char *name, const hx_client_namespace *spec)
{
    static const char empty_spec[] = "the spec's dtype is 0"; /* to a server that knows no groups */
    hx_client_namespace given;
    hx_spec_message wanted;
    HX_TRY(hx_sized_struct_read(spec, &given, sizeof given));
    HX_TRY(describe(&given, &wanted));
    Helixkv__V1__CreateNamespaceRequest request = HELIXKV__V1__CREATE_NAMESPACE_REQUEST__INIT;
    request.name = (char *)name;
    request.spec = &wanted.whole;
    hx_status status = hx_client_call(client, HX_STORE_METHOD("CreateNamespace"), &request.base,
                                      &helixkv__v1__create_namespace_response__descriptor, NULL);
    if (status == HX_INVALID && given.group_count && strstr(hx_last_error(), empty_spec))
        return HX_FAIL(HX_UNSUPPORTED, "this server is too old for layer groups; upgrade it");
    return status;
}

hx_status hx_namespace_ask(const hx_client_task *task, const char *name, hx_client_namespace *info_out)
{
    Helixkv__V1__GetNamespaceRequest request = HELIXKV__V1__GET_NAMESPACE_REQUEST__INIT;
    request.name = (char *)name;
    ProtobufCMessage *message;
    HX_TRY(hx_client_task_call(task, HX_STORE_METHOD("GetNamespace"), &request.base,
                               &helixkv__v1__get_namespace_response__descriptor, &message));
    hx_status status = hx_namespace_read(((const Helixkv__V1__GetNamespaceResponse *)message)->namespace_, info_out);
    hx_message_free(message);
    return status;
}

hx_status hx_client_get_namespace(hx_client *client, const char *name, hx_client_namespace *namespace_out)
{
    HX_TRY(hx_sized_struct_check(namespace_out));
    hx_client_task task = hx_client_task_start(client);
    hx_client_namespace info;
    HX_TRY(hx_namespace_ask(&task, name, &info));
    hx_sized_struct_write(&info, sizeof info, namespace_out);
    return HX_OK;
}

hx_status hx_client_delete_namespace(hx_client *client, const char *name)
{
    Helixkv__V1__DeleteNamespaceRequest request = HELIXKV__V1__DELETE_NAMESPACE_REQUEST__INIT;
    request.name = (char *)name;
    return hx_client_call(client, HX_STORE_METHOD("DeleteNamespace"), &request.base,
                          &helixkv__v1__delete_namespace_response__descriptor, NULL);
}

hx_status hx_client_list_namespaces(hx_client *client, hx_client_namespace_visitor *visit, void *user)
{
    Helixkv__V1__ListNamespacesRequest request = HELIXKV__V1__LIST_NAMESPACES_REQUEST__INIT;
    ProtobufCMessage *message;
    HX_TRY(hx_client_call(client, HX_STORE_METHOD("ListNamespaces"), &request.base,
                          &helixkv__v1__list_namespaces_response__descriptor, &message));
    const Helixkv__V1__ListNamespacesResponse *response = (const Helixkv__V1__ListNamespacesResponse *)message;
    hx_status status = HX_OK;
    for (size_t i = 0; status == HX_OK && i < response->n_namespaces; i++) {
        hx_client_namespace info;
        status = hx_namespace_read(response->namespaces[i], &info);
        if (status == HX_OK)
            status = visit(user, response->namespaces[i]->name, &info);
    }
    hx_message_free(message);
    return status;
}
