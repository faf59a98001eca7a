#include "client/namespaces.h"

#include "base/arith.h"
#include "base/dtype.h"
#include "base/error.h"
#include "client/connection.h"
#include "client/sized_struct.h"

#include <string.h>

hx_status hx_namespace_read(const Helixkv__V1__Namespace *message, hx_client_namespace *info_out)
{
    const Helixkv__V1__NamespaceSpec *spec = message ? message->spec : NULL;
    if (!spec || !spec->block_tokens || spec->fingerprint.len != sizeof info_out->fingerprint)
        return HX_FAIL(HX_IO, "the server described a namespace without a whole spec");
    *info_out = (hx_client_namespace){.struct_size = sizeof *info_out,
                                      .layers = spec->layers,
                                      .kv_heads = spec->kv_heads,
                                      .head_dim = spec->head_dim,
                                      .block_tokens = spec->block_tokens,
                                      .dtype = spec->opaque_block_bytes ? HX_CLIENT_OPAQUE
                                                                        : hx_dtype_name((hx_dtype)spec->dtype),
                                      .block_bytes = message->block_bytes,
                                      .blocks = message->blocks,
                                      .latent_dim = spec->latent_dim};
    memcpy(info_out->fingerprint, spec->fingerprint.data, sizeof info_out->fingerprint);
    return HX_OK;
}

hx_status hx_client_create_namespace(hx_client *client, const char *name, const hx_client_namespace *spec)
{
    hx_client_namespace given;
    hx_dtype dtype = HX_OPAQUE;
    HX_TRY(hx_sized_struct_read(spec, &given, sizeof given));
    if (!given.dtype || strcmp(given.dtype, HX_CLIENT_OPAQUE) != 0)
        HX_TRY(hx_dtype_parse(given.dtype ? given.dtype : "", &dtype));
    else if (!given.block_bytes)
        return HX_FAIL(HX_INVALID, "an opaque namespace needs a block size above 0");
    Helixkv__V1__NamespaceSpec wanted = HELIXKV__V1__NAMESPACE_SPEC__INIT;
    wanted.layers = given.layers;
    wanted.kv_heads = given.kv_heads;
    wanted.head_dim = given.head_dim;
    wanted.latent_dim = HX_MIN(given.latent_dim, UINT32_MAX);
    wanted.block_tokens = given.block_tokens;
    if (dtype == HX_OPAQUE)
        wanted.opaque_block_bytes = given.block_bytes;
    else
        wanted.dtype = (Helixkv__V1__Dtype)dtype;
    wanted.fingerprint = (ProtobufCBinaryData){sizeof given.fingerprint, given.fingerprint};
    Helixkv__V1__CreateNamespaceRequest request = HELIXKV__V1__CREATE_NAMESPACE_REQUEST__INIT;
    request.name = (char *)name;
    request.spec = &wanted;
    return hx_client_call(client, HX_STORE_METHOD("CreateNamespace"), &request.base,
                          &helixkv__v1__create_namespace_response__descriptor, NULL);
}

hx_status hx_client_get_namespace(hx_client *client, const char *name, hx_client_namespace *namespace_out)
{
    HX_TRY(hx_sized_struct_check(namespace_out));
    Helixkv__V1__GetNamespaceRequest request = HELIXKV__V1__GET_NAMESPACE_REQUEST__INIT;
    request.name = (char *)name;
    ProtobufCMessage *message;
    HX_TRY(hx_client_call(client, HX_STORE_METHOD("GetNamespace"), &request.base,
                          &helixkv__v1__get_namespace_response__descriptor, &message));
    hx_client_namespace info;
    hx_status status = hx_namespace_read(((const Helixkv__V1__GetNamespaceResponse *)message)->namespace_, &info);
    if (status == HX_OK)
        hx_sized_struct_write(&info, sizeof info, namespace_out);
    hx_message_free(message);
    return status;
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
