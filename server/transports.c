#include "server/transports.h"

#include "base/error.h"
#include "base/log.h"
#include "rpc/transport/ucx/ucx.h"

hx_status hx_server_transports_check(const hx_options *options, const hx_address *listen)
{
    const char *words = hx_option_text(options, HX_OPT_UCX);
    if (!words)
        return HX_OK;
    hx_ucx_medium medium = hx_ucx_medium_of(words);
    if (hx_option_given(options, HX_OPT_TLS_CERT))
        return HX_FAIL(HX_INVALID, "UCX does not encrypt, so --ucx cannot go with --tls-cert; leave one of them out");
    if (medium != HX_UCX_RDMA && !hx_address_is_local(listen))
        return HX_FAIL(HX_INVALID, "--ucx %s reaches only this host; listen on 127.0.0.1, or use --ucx auto", words);
    if (medium == HX_UCX_LOOPBACK && hx_option_given(options, HX_OPT_TENANTS))
        return HX_FAIL(HX_INVALID, "--ucx loopback lets any user of this host write to the server's memory, so it "
                                   "cannot go with --tenants; use --ucx shm");
    return HX_OK;
}

static void announce(const hx_ucx_devices *devices)
{
    if (devices->medium == HX_UCX_SHARED_MEMORY)
        hx_log(HX_LOG_INFO, "UCX is on, over shared memory");
    if (devices->medium == HX_UCX_LOOPBACK)
        hx_log(HX_LOG_WARNING, "UCX is on, over TCP on loopback, where any user of this host can write to the server's "
                               "memory; use it only for a trial");
    for (uint32_t i = 0; devices->medium == HX_UCX_RDMA && i < devices->group_count; i++)
        hx_log(HX_LOG_INFO, "UCX is on, over %s for NUMA node %d", devices->groups[i].names,
               devices->groups[i].numa_node);
}

hx_status hx_server_transports_open(const hx_options *options, hx_transport_settings *settings_out)
{
    const char *words = hx_option_text(options, HX_OPT_UCX);
    *settings_out = (hx_transport_settings){.stripes = (uint32_t)hx_option_number(options, HX_OPT_STRIPES)};
    if (!words)
        return HX_OK;
    hx_ucx_devices devices;
    hx_status status = hx_ucx_devices_find(words, HX_RDMA_SYSFS, &devices);
    if (status == HX_OK)
        status = hx_ucx_open(&devices, &settings_out->ucx);
    if (status != HX_OK)
        return HX_FAIL(status, "--ucx: %s", hx_last_error());
    announce(&devices);
    return HX_OK;
}

void hx_server_transports_close(hx_transport_settings *settings)
{
    hx_ucx_close(settings->ucx);
    settings->ucx = NULL;
}
