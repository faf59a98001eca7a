#include "rpc/store/store_service.h"

#include "base/error.h"
#include "base/log.h"
#include "base/time_slice.h"
#include "helixkv/v1/store.pb-c.h"
#include "kvstore/remote_source.h"
#include "rpc/dataplane/convert.h"
#include "rpc/dataplane/get_stream.h"
#include "rpc/dataplane/put_stream.h"
#include "rpc/store/context_service.h"
#include "rpc/transport/message.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LEASE_POLL_US = 1000 };

struct hx_store_service {
    hx_store_service_options options;
    hx_memory_regions *regions; /* NULL where buffers cannot be shared */
    hx_counter leases;          /* that a Get or the transport still holds */
    hx_counter local_calls;
};

/* ---- Namespaces */

/* Sends `response` with the namespace `name` in its field `slot`. */
static hx_status send_namespace(const hx_store_call *in, const char *name, const ProtobufCMessage *response,
                                Helixkv__V1__Namespace **slot)
{
    hx_namespace_info info;
    hx_namespace_message message;
    HX_TRY(hx_store_get_namespace(in->store, in->tenant, name, &info));
    *slot = hx_namespace_describe(&info, &message);
    hx_status status = hx_message_send_last(in->call, response);
    *slot = NULL;
    return status;
}

static hx_status create_namespace(const hx_store_call *in)
{
    const Helixkv__V1__CreateNamespaceRequest *request = in->request;
    hx_namespace_spec spec;
    HX_TRY(hx_spec_read(request->spec, &spec));
    snprintf(spec.tenant, sizeof spec.tenant, "%s", in->tenant);
    HX_TRY(hx_store_create_namespace(in->store, request->name, &spec, hx_call_step_deadline(in->call)));
    Helixkv__V1__CreateNamespaceResponse response = HELIXKV__V1__CREATE_NAMESPACE_RESPONSE__INIT;
    return send_namespace(in, request->name, &response.base, &response.namespace_);
}

static hx_status get_namespace(const hx_store_call *in)
{
    const Helixkv__V1__GetNamespaceRequest *request = in->request;
    HX_TRY(hx_grant_check_namespace(in->grant, request->name));
    Helixkv__V1__GetNamespaceResponse response = HELIXKV__V1__GET_NAMESPACE_RESPONSE__INIT;
    return send_namespace(in, request->name, &response.base, &response.namespace_);
}

static hx_status list_namespaces(const hx_store_call *in)
{
    hx_namespace_info *infos;
    Helixkv__V1__ListNamespacesResponse response = HELIXKV__V1__LIST_NAMESPACES_RESPONSE__INIT;
    size_t count;
    HX_TRY(hx_store_list_namespaces(in->store, in->tenant, &infos, &count));
    for (size_t i = 0; i < count; i++)
        if (hx_grant_covers(in->grant, infos[i].name))
            infos[response.n_namespaces++] = infos[i];
    hx_namespace_message *messages = calloc(response.n_namespaces + 1, sizeof *messages);
    Helixkv__V1__Namespace *list[HX_MAX_NAMESPACES];
    for (size_t i = 0; messages && i < response.n_namespaces; i++)
        list[i] = hx_namespace_describe(&infos[i], &messages[i]);
    response.namespaces = list;
    hx_status status = messages ? hx_message_send_last(in->call, &response.base) : HX_OUT_OF_MEMORY();
    free(messages);
    free(infos);
    return status;
}

static hx_status delete_namespace(const hx_store_call *in)
{
    const Helixkv__V1__DeleteNamespaceRequest *request = in->request;
    HX_TRY(hx_store_delete_namespace(in->store, in->tenant, request->name, hx_call_step_deadline(in->call)));
    Helixkv__V1__DeleteNamespaceResponse response = HELIXKV__V1__DELETE_NAMESPACE_RESPONSE__INIT;
    return hx_message_send_last(in->call, &response.base);
}

/* ---- Blocks */

static hx_status lookup(const hx_store_call *in)
{
    const Helixkv__V1__LookupRequest *request = in->request;
    const hx_namespace_spec *spec = hx_chain_spec(in->chain);
    if (request->part && !hx_chain_spans_groups(in->chain))
        return HX_FAIL(HX_INVALID, "a Lookup takes a part only in a namespace with groups; leave it out");
    hx_kv_parts parts;
    HX_TRY(hx_parts_read(in->chain, request->part, &parts));
    hx_match match =
        request->part ? hx_chain_resume(in->chain, &parts.selection, parts.end_tokens) : hx_chain_lookup(in->chain);
    if (!request->before_put && parts.end_tokens == hx_chain_whole_tokens(in->chain))
        hx_chain_count_lookup(in->chain, parts.selection.first_token / spec->block_tokens + match.blocks);
    Helixkv__V1__LookupResponse response = hx_match_describe(in->chain, match);
    return hx_message_send_last(in->call, &response.base);
}

static hx_status prefetch(const hx_store_call *in)
{
    const Helixkv__V1__PrefetchRequest *request = in->request;
    Helixkv__V1__Part part = HELIXKV__V1__PART__INIT;
    part.first_block = request->first_block;
    part.blocks = request->blocks;
    hx_kv_parts parts;
    HX_TRY(hx_parts_read(in->chain, &part, &parts));
    hx_match match;
    HX_TRY(hx_chain_spans_groups(in->chain)
               ? hx_chain_prefetch_groups(in->chain, &parts.selection, parts.end_tokens, &match)
               : hx_chain_prefetch(in->chain, parts.groups[hx_chain_spec(in->chain)->group].blocks, &match));
    Helixkv__V1__LookupResponse described = hx_match_describe(in->chain, match);
    Helixkv__V1__PrefetchResponse response = HELIXKV__V1__PREFETCH_RESPONSE__INIT;
    response.match = &described;
    return hx_message_send_last(in->call, &response.base);
}

/* Gives the call its region exactly if its method is a local one. */
static hx_status acquire_region(const hx_store_call *in, const Helixkv__V1__Region *named, const char *local_method,
                                hx_region **region_out)
{
    bool local = !strcmp(hx_call_method(in->call), local_method);
    if (local != (named != NULL))
        return HX_FAIL(HX_INVALID, "GetLocal and PutLocal need a region, and Get and Put take none");
    in->service->local_calls += local;
    if (local && hx_call_is_in_process(in->call))
        return hx_region_of_caller(named, region_out);
    return local ? hx_region_acquire(in->service->regions, in->grant->tenant_index, named, region_out) : HX_OK;
}

static hx_status put(const hx_store_call *in)
{
    const Helixkv__V1__PutRequest *request = in->request;
    hx_region *region = NULL;
    if (request->chain->run && (!in->grant->is_member || request->context))
        return HX_FAIL(HX_DENIED, "only members of the pool put runs; put the whole chain");
    if (request->context) /* it would replace a context of that name in any namespace */
        HX_TRY(hx_grant_check_unscoped(in->grant));
    HX_TRY(acquire_region(in, request->region, HX_STORE_METHOD("PutLocal"), &region));
    hx_status status =
        hx_put_stream_receive(in->call, in->chain, request, in->data, region, in->service->options.join_ms);
    hx_region_release(region);
    return status;
}

static hx_status get(const hx_store_call *in)
{
    const Helixkv__V1__GetRequest *request = in->request;
    hx_region *region = NULL;
    HX_TRY(acquire_region(in, request->region, HX_STORE_METHOD("GetLocal"), &region));
    hx_status status = hx_get_stream_send(in->call, in->chain, request, region, &in->service->leases);
    hx_region_release(region);
    return status == HX_CORRUPT && !request->chain->run ? hx_context_service_explain_loss(in, request->chain->context)
                                                        : status;
}

static hx_status get_local_socket(const hx_store_call *in)
{
    if (!in->service->regions)
        return HX_FAIL(HX_UNSUPPORTED, "this server cannot share buffers; use Get and Put");
    Helixkv__V1__GetLocalSocketResponse response =
        hx_memory_regions_describe(in->service->regions, in->grant->tenant_index);
    return hx_message_send_last(in->call, &response.base);
}

static hx_status delete_blocks(const hx_store_call *in)
{
    const Helixkv__V1__DeleteRequest *request = in->request;
    size_t blocks = hx_chain_blocks(in->chain), deleted_blocks;
    HX_TRY(hx_chain_delete(in->chain, HX_MIN(request->first_block, blocks), request->purge,
                           hx_delete_deadline(in->call, request->purge), &deleted_blocks));
    Helixkv__V1__DeleteResponse response = HELIXKV__V1__DELETE_RESPONSE__INIT;
    response.deleted_blocks = deleted_blocks;
    return hx_message_send_last(in->call, &response.base);
}

static void add_call_metrics(hx_metrics *metrics, const hx_call_counters *calls)
{
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "calls_refused", HX_COUNTER, &calls->refused,
                   "The tenant's calls that found no room.");
    hx_metrics_add(metrics, rpc, "calls_running", HX_GAUGE, &calls->running, "The tenant's calls that have started.");
    hx_metrics_add(metrics, rpc, "calls_waiting", HX_GAUGE, &calls->waiting, "The tenant's calls that are queued.");
}

/* The server's figures move with every tenant's traffic, so only an operator sees them. */
static hx_status stats(const hx_store_call *in)
{
    const hx_rpc_metrics *server = in->service->options.metrics;
    const hx_metrics *registries[] = {hx_store_metrics(in->store), &server->own, server->engine};
    hx_metrics own_calls = {0};
    if (in->grant->rights < HX_MAY_OPERATE) {
        add_call_metrics(&own_calls, &server->tenant_calls[in->grant->tenant_index]);
        registries[0] = hx_store_tenant_metrics(in->store, in->tenant);
        registries[1] = &own_calls;
        registries[2] = NULL;
    }
    Helixkv__V1__StatsResponse__MetricsEntry entries[HX_COUNT(registries) * HX_METRICS_MAX], *list[HX_COUNT(entries)];
    Helixkv__V1__StatsResponse response = HELIXKV__V1__STATS_RESPONSE__INIT;
    for (size_t r = 0; r < HX_COUNT(registries) && registries[r]; r++) {
        for (size_t i = 0; i < registries[r]->count; i++) {
            if (registries[r]->items[i].type == HX_HISTOGRAM)
                continue;
            Helixkv__V1__StatsResponse__MetricsEntry *entry = &entries[response.n_metrics];
            helixkv__v1__stats_response__metrics_entry__init(entry);
            entry->key = (char *)registries[r]->items[i].name;
            entry->value = *registries[r]->items[i].value;
            list[response.n_metrics++] = entry;
        }
    }
    response.metrics = list;
    return hx_message_send_last(in->call, &response.base);
}

/* ---- Dispatch */

/* Rows that ask for every right say nothing. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

/* What a method asks of a token, where that is less than the right to write in all of a tenant's namespaces. */
enum {
    READS = 1,
    /* It keeps to a token's namespaces, which is checked here for a request's `chain`. Creating and deleting names
     * never does: equal specs share their blocks, so a listed name could be pointed at any namespace's. */
    SCOPED = 2,
    ON_SHARDS = 4 /* its chain may be a shard of a pool, and then other members may call it */
};

static const struct method {
    const char *path;
    const ProtobufCMessageDescriptor *request;
    hx_status (*run)(const hx_store_call *in);
    unsigned access;
} methods[] = {
    {HX_STORE_METHOD("CreateNamespace"), &helixkv__v1__create_namespace_request__descriptor, create_namespace},
    {HX_STORE_METHOD("GetNamespace"), &helixkv__v1__get_namespace_request__descriptor, get_namespace, READS | SCOPED},
    {HX_STORE_METHOD("ListNamespaces"), &helixkv__v1__list_namespaces_request__descriptor, list_namespaces,
     READS | SCOPED},
    {HX_STORE_METHOD("DeleteNamespace"), &helixkv__v1__delete_namespace_request__descriptor, delete_namespace},
    {HX_STORE_METHOD("Lookup"), &helixkv__v1__lookup_request__descriptor, lookup, READS | SCOPED | ON_SHARDS},
    {HX_STORE_METHOD("Put"), &helixkv__v1__put_request__descriptor, put, SCOPED | ON_SHARDS},
    {HX_STORE_METHOD("Get"), &helixkv__v1__get_request__descriptor, get, READS | SCOPED | ON_SHARDS},
    {HX_STORE_METHOD("Prefetch"), &helixkv__v1__prefetch_request__descriptor, prefetch, READS | SCOPED | ON_SHARDS},
    {HX_STORE_METHOD("GetLocalSocket"), &helixkv__v1__get_local_socket_request__descriptor, get_local_socket,
     READS | SCOPED},
    {HX_STORE_METHOD("PutLocal"), &helixkv__v1__put_request__descriptor, put, SCOPED},
    {HX_STORE_METHOD("GetLocal"), &helixkv__v1__get_request__descriptor, get, READS | SCOPED | ON_SHARDS},
    {HX_STORE_METHOD("Delete"), &helixkv__v1__delete_request__descriptor, delete_blocks, SCOPED},
    {HX_STORE_METHOD("GetContext"), &helixkv__v1__get_context_request__descriptor, hx_context_service_get,
     READS | SCOPED},
    {HX_STORE_METHOD("ListContexts"), &helixkv__v1__list_contexts_request__descriptor, hx_context_service_list, READS},
    {HX_STORE_METHOD("UpdateContext"), &helixkv__v1__update_context_request__descriptor, hx_context_service_update},
    {HX_STORE_METHOD("DeleteContext"), &helixkv__v1__delete_context_request__descriptor, hx_context_service_delete},
    {HX_STORE_METHOD("Stats"), &helixkv__v1__stats_request__descriptor, stats, READS | SCOPED},
};

/* The holds of a named context keep it from deletes, so its shards need not wait for them. */
static hx_status open_shard(const hx_store_call *in, const Helixkv__V1__Chain *chain, hx_chain **chain_out)
{
    const char *tenant = in->grant->is_member ? chain->run->tenant : in->tenant;
    if (!*chain->context || !hx_store_has_source(in->store))
        HX_TRY(hx_store_await_deletes(in->store, tenant, chain->run->deletions));
    return hx_chain_read(in->store, tenant, chain, chain_out);
}

/* Hashes the request's `chain`, for the kinds of request that have such a field. */
static hx_status open_chain(const hx_store_call *in, const ProtobufCMessage *request, bool on_shards,
                            hx_chain **chain_out)
{
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(request->descriptor, "chain");
    if (!field)
        return HX_OK;
    const Helixkv__V1__Chain *chain = *(Helixkv__V1__Chain *const *)((const char *)request + field->offset);
    if (!chain)
        return HX_FAIL(HX_INVALID, "the %s has no chain", request->descriptor->short_name);
    if (*chain->context && !*chain->namespace_)
        return HX_FAIL(HX_INVALID, "a context's name alone is not a chain; pass the chain that GetContext gives");
    HX_TRY(hx_grant_check_namespace(in->grant, chain->namespace_));
    if (chain->run ? !on_shards : in->grant->is_member)
        return HX_FAIL(HX_INVALID, "this call cannot be made %s a run", chain->run ? "on" : "without");
    if (chain->run)
        return open_shard(in, chain, chain_out);
    HX_TRY(hx_chain_read(in->store, in->tenant, chain, chain_out));
    /* Only a Get reads a chain's `context`. */
    bool named = *chain->context && request->descriptor == &helixkv__v1__get_request__descriptor;
    hx_chain_use_remote(*chain_out, named);
    hx_chain_set_deadline(*chain_out, hx_call_deadline(in->call));
    return named ? hx_store_check_context(in->store, in->tenant, chain->context) : HX_OK;
}

static hx_status run_method(hx_store_service *service, hx_call *call, const hx_grant *grant,
                            const struct method *method)
{
    hx_store_call in = {
        .service = service, .tenant = grant->tenant, .grant = grant, .store = service->options.store, .call = call};
    if (!hx_call_is_in_process(call)) /* or the thread is the caller's */
        hx_time_slice_set(method->run == put ? HX_SLICE_LONG_US : HX_SLICE_SHORT_US);
    ProtobufCMessage *request;
    HX_TRY(hx_message_receive_request(call, method->request, &request, &in.data));
    in.request = request;
    hx_status status = open_chain(&in, request, method->access & ON_SHARDS, &in.chain);
    if (status == HX_OK)
        status = method->run(&in);
    if (in.chain)
        hx_chain_free(in.chain);
    hx_message_free(request);
    return status;
}

static const struct method *find_method(const char *path)
{
    for (size_t i = 0; i < HX_COUNT(methods); i++)
        if (!strcmp(methods[i].path, path))
            return &methods[i];
    return NULL;
}

static hx_status authorize(void *service, const char *path, const hx_grant *grant)
{
    (void)service;
    const struct method *method = find_method(path);
    unsigned access = method ? method->access : 0;
    if (!(access & ON_SHARDS))
        HX_TRY(hx_grant_check_not_member(grant));
    HX_TRY(hx_grant_check_rights(grant, access & READS ? HX_MAY_READ : HX_MAY_WRITE));
    return access & SCOPED ? HX_OK : hx_grant_check_unscoped(grant);
}

static hx_status run_call(void *service, hx_call *call, const hx_grant *grant)
{
    const struct method *method = find_method(hx_call_method(call));
    if (!method)
        return HX_FAIL(HX_UNSUPPORTED, "helixkv " HX_VERSION " has no method %s", hx_call_method(call));
    return run_method(service, call, grant, method);
}

hx_rpc_service hx_store_service_methods(hx_store_service *service)
{
    return (hx_rpc_service){
        .authorize = authorize, .run = run_call, .call_class = HX_CALL_SHORT, .context = service, .on_fiber = true};
}

static bool is_lookup(const char *path)
{
    return !strcmp(path, HX_STORE_METHOD("Lookup"));
}

hx_rpc_service hx_store_service_lookups(hx_store_service *service)
{
    return (hx_rpc_service){is_lookup, authorize, run_call, HX_CALL_LOOKUP, service, .on_fiber = true};
}

/* ---- Open and close */

hx_status hx_store_service_open(const hx_store_service_options *options, hx_store_service **service_out)
{
    hx_store_service *service = malloc(sizeof *service);
    if (!service)
        return HX_OUT_OF_MEMORY();
    *service = (hx_store_service){.options = *options};
    hx_metrics *metrics = &options->metrics->own;
    hx_metric_group rpc = {.name = "rpc"};
    hx_metrics_add(metrics, rpc, "leases", HX_GAUGE, &service->leases, "Leases that gets hold.");
    hx_metrics_add(metrics, rpc, "local_calls", HX_COUNTER, &service->local_calls, "Calls through shared memory.");
    hx_status status = options->in_process
                           ? HX_OK
                           : hx_memory_regions_open(options->store, options->tenant_count, options->local_file,
                                                    options->local_calls, metrics, &service->regions);
    if (status != HX_OK && options->local_file.is_advertised) {
        free(service);
        return HX_FAIL(status, "--local-socket: %s", hx_last_error());
    }
    if (status != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; clients on this host will use gRPC", hx_last_error());
    *service_out = service;
    return HX_OK;
}

void hx_store_service_close(hx_store_service *service)
{
    hx_memory_regions_close(service->regions);
    /* With every connection gone, gRPC's own threads are at most a step from dropping their last references. */
    while (service->leases)
        usleep(LEASE_POLL_US);
    free(service);
}
