#include "rpc/health/reflection.h"

#include "base/arith.h"
#include "base/error.h"
#include "proto/descriptors.h"
#include "rpc/transport/message.h"

#include <assert.h>
#include <grpc/reflection/v1/reflection.pb-c.h>
#include <helixkv/internal/descriptor.pb-c.h>
#include <stdio.h>
#include <string.h>

#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define GIVES(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name
typedef Grpc__Reflection__V1__ServerReflectionRequest reflection_request;
typedef Grpc__Reflection__V1__ServerReflectionResponse reflection_response;

enum { MAX_FILES = 8, MAX_SERVICES = 16, NAME_BYTES = 128 };
enum { CODE_INVALID_ARGUMENT = 3, CODE_NOT_FOUND = 5 };

typedef struct schemas {
    bool runs_model;
    Helixkv__Internal__FileSet *set;
    Helixkv__Internal__File *files[MAX_FILES + 1]; /* up to the first NULL */
} schemas;

/* ---- Symbols. "" is found in any scope: it is the scope itself. */

/* What follows `name` and its dot, or NULL if the symbol is not that or inside it. Takes NULL. */
static const char *inside(const char *symbol, const char *name)
{
    size_t length = strlen(name);
    if (!symbol || strncmp(symbol, name, length) != 0)
        return NULL;
    return !symbol[length] ? "" : symbol[length] == '.' && symbol[length + 1] ? symbol + length + 1 : NULL;
}

static bool in_members(const char *symbol, Helixkv__Internal__Member *const *members, size_t count)
{
    for (size_t i = 0; symbol && i < count; i++)
        if (!strcmp(symbol, members[i]->name))
            return true;
    return symbol && !*symbol;
}

static bool in_scopes(const char *symbol, Helixkv__Internal__Scope *const *scopes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (in_members(inside(symbol, scopes[i]->name), scopes[i]->member, scopes[i]->n_member))
            return true;
    return false;
}

static bool in_types(const char *symbol, Helixkv__Internal__Type *const *types, size_t count)
{
    for (size_t i = 0; i < count;) {
        const Helixkv__Internal__Type *type = types[i++];
        const char *rest = inside(symbol, type->name);
        if (in_members(rest, type->field, type->n_field) || in_scopes(rest, type->enum_type, type->n_enum_type))
            return true;
        if (rest) {
            symbol = rest;
            types = type->nested_type;
            count = type->n_nested_type;
            i = 0;
        }
    }
    return false;
}

static bool defines(const Helixkv__Internal__File *file, const char *symbol)
{
    const char *rest = inside(symbol, file->package);
    return in_types(rest, file->message_type, file->n_message_type) ||
           in_scopes(rest, file->enum_type, file->n_enum_type) || in_scopes(rest, file->service, file->n_service);
}

/* By one of `name` and `symbol`. NULL if there is none. */
static ProtobufCBinaryData *find_file(const schemas *known, const char *name, const char *symbol)
{
    for (size_t i = 0; known->files[i]; i++)
        if (name ? !strcmp(name, known->files[i]->name) : defines(known->files[i], symbol))
            return &known->set->file[i];
    return NULL;
}

/* ---- Answers */

static hx_status send_error(hx_call *call, reflection_response out, int code, const char *text)
{
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    error.error_code = code;
    error.error_message = (char *)text;
    out.message_response_case = GIVES(ERROR_RESPONSE);
    out.error_response = &error;
    return hx_message_send(call, &out.base);
}

static hx_status send_file(hx_call *call, reflection_response out, ProtobufCBinaryData *file)
{
    if (!file)
        return send_error(call, out, CODE_NOT_FOUND, "this server has no such file, symbol or extension");
    Grpc__Reflection__V1__FileDescriptorResponse files = GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    files.n_file_descriptor_proto = 1;
    files.file_descriptor_proto = file;
    out.message_response_case = GIVES(FILE_DESCRIPTOR_RESPONSE);
    out.file_descriptor_response = &files;
    return hx_message_send(call, &out.base);
}

/* proto3 has no extensions. */
static hx_status send_extensions(hx_call *call, reflection_response out, const schemas *known, char *type)
{
    if (!find_file(known, NULL, type))
        return send_file(call, out, NULL);
    Grpc__Reflection__V1__ExtensionNumberResponse numbers = GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    numbers.base_type_name = type;
    out.message_response_case = GIVES(ALL_EXTENSION_NUMBERS_RESPONSE);
    out.all_extension_numbers_response = &numbers;
    return hx_message_send(call, &out.base);
}

static hx_status send_services(hx_call *call, reflection_response out, const schemas *known)
{
    char names[MAX_SERVICES][NAME_BYTES];
    Grpc__Reflection__V1__ServiceResponse services[MAX_SERVICES], *pointers[MAX_SERVICES];
    Grpc__Reflection__V1__ListServiceResponse list = GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    for (size_t f = 0; known->files[f]; f++) {
        for (size_t s = 0; s < known->files[f]->n_service; s++) {
            size_t i = list.n_service;
            assert(i < MAX_SERVICES);
            snprintf(names[i], NAME_BYTES, "%s.%s", known->files[f]->package, known->files[f]->service[s]->name);
            grpc__reflection__v1__service_response__init(pointers[i] = &services[i]);
            services[i].name = names[i];
            list.n_service += known->runs_model || strcmp(names[i], HX_ENGINE_SERVICE) != 0;
        }
    }
    list.service = pointers;
    out.message_response_case = GIVES(LIST_SERVICES_RESPONSE);
    out.list_services_response = &list;
    return hx_message_send(call, &out.base);
}

static hx_status answer(hx_call *call, const schemas *known, reflection_request *in)
{
    reflection_response out = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    out.valid_host = in->host;
    out.original_request = in;
    switch (in->message_request_case) {
    case ASKS(FILE_BY_FILENAME):
        return send_file(call, out, find_file(known, in->file_by_filename, NULL));
    case ASKS(FILE_CONTAINING_SYMBOL):
        return send_file(call, out, find_file(known, NULL, in->file_containing_symbol));
    case ASKS(FILE_CONTAINING_EXTENSION):
        return send_file(call, out, NULL);
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        return send_extensions(call, out, known, in->all_extension_numbers_of_type);
    case ASKS(LIST_SERVICES):
        return send_services(call, out, known);
    default:
        return send_error(call, out, CODE_INVALID_ARGUMENT, "the request asks for nothing");
    }
}

static hx_status answer_all(hx_call *call, schemas *known)
{
    assert(known->set->n_file <= MAX_FILES);
    for (size_t i = 0; i < known->set->n_file; i++)
        if (!(known->files[i] =
                  helixkv__internal__file__unpack(NULL, known->set->file[i].len, known->set->file[i].data)))
            return HX_OUT_OF_MEMORY();
    for (;;) {
        ProtobufCMessage *in;
        hx_cursor no_data;
        HX_TRY(hx_message_receive(call, &grpc__reflection__v1__server_reflection_request__descriptor, &in, &no_data));
        if (!in)
            return HX_OK;
        hx_status status = answer(call, known, (reflection_request *)in);
        hx_message_free(in);
        HX_TRY(status);
    }
}

hx_status hx_reflection_serve(hx_call *call, bool runs_model)
{
    schemas known = {.runs_model = runs_model,
                     .set = helixkv__internal__file_set__unpack(NULL, hx_descriptor_set_bytes, hx_descriptor_set)};
    if (!known.set)
        return HX_OUT_OF_MEMORY();
    hx_status status = answer_all(call, &known);
    for (size_t i = 0; i < MAX_FILES; i++)
        helixkv__internal__file__free_unpacked(known.files[i], NULL);
    helixkv__internal__file_set__free_unpacked(known.set, NULL);
    return status;
}
