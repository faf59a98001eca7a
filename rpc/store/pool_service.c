#include "rpc/store/pool_service.h"

#include "base/error.h"
#include "rpc/transport/message.h"

#include <string.h>

static const char POOL_METHODS[] = HX_POOL_METHOD(""), PEER_METHODS[] = HX_PEER_METHOD("");

static bool is_pool_method(const char *method)
{
    return !strncmp(method, POOL_METHODS, strlen(POOL_METHODS));
}

static bool is_peer_lookup(const char *method)
{
    return !strcmp(method, HX_PEER_METHOD("FindSteps"));
}

static bool is_peer_method(const char *method)
{
    return !strncmp(method, PEER_METHODS, strlen(PEER_METHODS));
}

static hx_status authorize(void *pool, const char *method, const hx_grant *grant)
{
    if (is_peer_method(method))
        return grant->is_member ? HX_OK : HX_FAIL(HX_DENIED, "only members of this server's pool may call that");
    HX_TRY(hx_grant_check_not_member(grant));
    return pool ? HX_OK : HX_FAIL(HX_UNSUPPORTED, "this server is in no pool; start it with --etcd");
}

static hx_status run_call(void *context, hx_call *call, const hx_grant *grant)
{
    const hx_pool_service *pool = context;
    return pool->run(pool->cluster, call, grant);
}

hx_rpc_service hx_pool_service_methods(const hx_pool_service *pool)
{
    return (hx_rpc_service){is_pool_method, authorize, run_call, HX_CALL_SHORT, (void *)pool, .on_fiber = false};
}

hx_rpc_service hx_pool_service_peer_lookups(const hx_pool_service *pool)
{
    return (hx_rpc_service){is_peer_lookup, authorize, run_call, HX_CALL_LOOKUP, (void *)pool, .on_fiber = false};
}

/* They may wait for members' calls on shards. */
hx_rpc_service hx_pool_service_peer_methods(const hx_pool_service *pool)
{
    return (hx_rpc_service){is_peer_method, authorize, run_call, HX_CALL_LONG, (void *)pool, .on_fiber = false};
}
