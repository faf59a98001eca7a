/* UCX's contexts, one for each group of NICs, and the thread that advances links while their calls do other things. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "rpc/transport/ucx/private.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { ADVANCE_MS = 1, MAX_RAILS = 4 };

/* These replace whatever the UCX_* variables say. */
static hx_status configure(ucp_config_t *config, hx_ucx_medium medium, const hx_nic_group *group)
{
    /* UCX's TCP transport writes to any address that a peer names, so it is only ever opened on loopback. */
    static const char *const transports[] = {
        [HX_UCX_RDMA] = "rc", [HX_UCX_SHARED_MEMORY] = "sysv,cma", [HX_UCX_LOOPBACK] = "tcp"};
    char rails[12];
    snprintf(rails, sizeof rails, "%u", HX_MIN(group->port_count, MAX_RAILS));
    const char *const needed[][2] = {
        {"TLS", transports[medium]},
        {"NET_DEVICES", group->names},
        {"MAX_RNDV_RAILS", rails},
        {"RNDV_THRESH", "16k"},
        {"RNDV_SCHEME", medium == HX_UCX_LOOPBACK ? "auto" : "get_zcopy"} /* TCP cannot read */,
        {"RCACHE_ENABLE", "n"},
        {"WARN_INVALID_CONFIG", "n"}};
    /* Each is known to only some versions, or by another name. Without MEMORY_INVALIDATE, shared memory would copy
     * through a queue, and not read from the sender as a NIC does. */
    const char *const wanted[][2] = {{"REG_METHODS", "direct"},      {"MM_ERROR_HANDLING", "y"},
                                     {"SYSV_ERROR_HANDLING", "y"},   {"PUT_ENABLE", "n"},
                                     {"TCP_PUT_ENABLE", "n"},        {"MEMORY_INVALIDATE", "y"},
                                     {"CMA_MEMORY_INVALIDATE", "y"}, {"MEMTYPE_CACHE", "n"},
                                     {"SOCKADDR_TLS_PRIORITY", ""}};
    for (size_t i = 0; i < HX_COUNT(wanted); i++)
        hx_libucp.ucp_config_modify(config, wanted[i][0], wanted[i][1]);
    for (size_t i = 0; i < HX_COUNT(needed); i++)
        if (hx_libucp.ucp_config_modify(config, needed[i][0], needed[i][1]) != UCS_OK)
            return HX_FAIL(HX_UNSUPPORTED, "this UCX refuses %s=%s; install another version", needed[i][0],
                           needed[i][1]);
    return HX_OK;
}

static hx_status open_context(hx_ucx_medium medium, const hx_nic_group *group, ucp_context_h *context_out)
{
    ucp_config_t *config;
    ucs_status_t result = hx_libucp.ucp_config_read(NULL, NULL, &config);
    if (result != UCS_OK)
        return HX_FAIL(HX_INVALID, "UCX refuses its settings (%s); check the UCX_* variables",
                       hx_libucp.ucs_status_string(result));
    /* With UCP_FEATURE_RMA, UCX would carry out a peer's reads and writes of any address in software. */
    ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                               .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
                               .mt_workers_shared = 1};
    hx_status status = configure(config, medium, group);
    if (status == HX_OK &&
        (result = hx_libucp.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, context_out)) != UCS_OK)
        status = HX_FAIL(HX_UNSUPPORTED, "UCX cannot use %s (%s); check `ucx_info -d`",
                         medium == HX_UCX_SHARED_MEMORY ? "shared memory" : group->names,
                         hx_libucp.ucs_status_string(result));
    hx_libucp.ucp_config_release(config);
    return status;
}

/* UCX starts threads, which must not take the program's signals. */
static hx_status open_contexts(hx_ucx *ucx)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    hx_status status = hx_ucx_library_load();
    for (uint32_t i = 0; i < ucx->devices.group_count && status == HX_OK; i++)
        status = open_context(ucx->devices.medium, &ucx->devices.groups[i], &ucx->contexts[i]);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

static void free_ucx(hx_ucx *ucx)
{
    for (size_t i = 0; i < HX_MAX_NIC_GROUPS && ucx->contexts[i]; i++)
        hx_libucp.ucp_cleanup(ucx->contexts[i]);
    free(ucx);
}

static void *advance_links(void *argument)
{
    hx_ucx *ucx = argument;
    pthread_mutex_lock(&ucx->mutex);
    while (!ucx->stopping) {
        hx_ucx_advance_busy_links(ucx);
        hx_wait_until(&ucx->changed, &ucx->mutex,
                      hx_list_empty(&ucx->busy_links) ? INT64_MAX : hx_deadline_in_ms(ADVANCE_MS));
    }
    pthread_mutex_unlock(&ucx->mutex);
    return NULL;
}

hx_status hx_ucx_open(const hx_ucx_devices *devices, hx_ucx **ucx_out)
{
    hx_ucx *ucx = malloc(sizeof *ucx);
    if (!ucx)
        return HX_OUT_OF_MEMORY();
    *ucx = (hx_ucx){.devices = *devices, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    hx_list_init(&ucx->busy_links);
    hx_status status = open_contexts(ucx);
    if (status == HX_OK)
        status = hx_thread_start("hx ucx", advance_links, ucx, &ucx->thread);
    if (status == HX_OK)
        *ucx_out = ucx;
    else
        free_ucx(ucx);
    return status;
}

void hx_ucx_close(hx_ucx *ucx)
{
    if (!ucx)
        return;
    pthread_mutex_lock(&ucx->mutex);
    ucx->stopping = true;
    pthread_cond_signal(&ucx->changed);
    pthread_mutex_unlock(&ucx->mutex);
    pthread_join(ucx->thread, NULL);
    free_ucx(ucx);
}
