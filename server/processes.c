#include "server/processes.h"

#include "base/file.h"
#include "base/hex.h"
#include "base/log.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static hx_world *world;
static uint32_t neighbours = 1;

hx_world *hx_processes_world(void)
{
    return world;
}

uint32_t hx_processes_neighbours(void)
{
    return neighbours;
}

static void stop_serving(void)
{
    kill(getpid(), SIGTERM);
}

void hx_processes_block_stop_signals(sigset_t *signals_out)
{
    sigemptyset(signals_out);
    sigaddset(signals_out, SIGTERM);
    sigaddset(signals_out, SIGINT);
    pthread_sigmask(SIG_BLOCK, signals_out, NULL);
}

static hx_status check_layout(const hx_options *options)
{
    uint32_t kvp = (uint32_t)hx_option_number(options, HX_OPT_KVP), count = hx_world_count(world);
    if (kvp % count)
        return HX_FAIL(
            HX_INVALID,
            "mpirun started %u processes, and each holds whole KVP ranks, so --kvp must be a multiple of %u, "
            "not %u",
            count, count, kvp);
    if (kvp * hx_option_number(options, HX_OPT_TPA) > HX_MAX_DEVICES)
        return HX_FAIL(HX_INVALID, "a layout has at most %d ranks over all processes; lower --kvp or --tpa",
                       HX_MAX_DEVICES);
    if (hx_world_index(world) && hx_option_number(options, HX_OPT_LOG_LEVEL) == HX_LOG_INFO)
        hx_log_set_level(HX_LOG_WARNING);
    hx_range here;
    HX_TRY(hx_world_count_on_host(world, NULL, 0, &here));
    neighbours = here.count;
    return HX_OK;
}

hx_status hx_processes_join(const hx_options *options, bool serving)
{
    if (hx_world_launched() == 1)
        return HX_OK;
    if (serving)
        hx_processes_block_stop_signals(&(sigset_t){0});
    hx_world_options rules = {(int64_t)hx_option_number(options, HX_OPT_PROCESS_TIMEOUT) * 1000,
                              serving ? stop_serving : NULL};
    HX_TRY(hx_world_open(&rules, &world));
    return check_layout(options);
}

bool hx_processes_is_follower(void)
{
    return hx_world_index(world) != 0;
}

hx_status hx_processes_leave(hx_status status)
{
    return world ? hx_world_close(world, status) : status;
}

hx_status hx_processes_divide(hx_store_options *store)
{
    static hx_path folders[HX_MAX_DRIVES];
    store->layout.kvp /= hx_world_count(world);
    for (size_t i = 0; world && i < HX_MAX_DRIVES && store->data_dirs[i]; i++) {
        HX_TRY(hx_path_format(&folders[i], "%s/process-%u", store->data_dirs[i], hx_world_index(world)));
        store->data_dirs[i] = folders[i].text;
    }
    return HX_OK;
}

hx_status hx_processes_share(uint64_t *number)
{
    uint64_t all[HX_MAX_PROCESSES] = {*number};
    if (world)
        HX_TRY(hx_world_gather(world, number, sizeof *number, all));
    *number = all[0];
    return HX_OK;
}

static hx_status agree_on(const char *prefix, const char *what, const char *value)
{
    typedef struct setting {
        char text[2 * HX_KEY_BYTES + 1];
    } setting;
    setting own = {""}, all[HX_MAX_PROCESSES];
    snprintf(own.text, sizeof own.text, "%s", value);
    HX_TRY(hx_world_gather(world, &own, sizeof own, all));
    for (uint32_t i = 1; i < hx_world_count(world); i++)
        if (strcmp(all[i].text, all->text) != 0)
            return HX_FAIL(HX_INVALID, "the processes must agree on %s%s, but process 0 has %s and process %u has %s",
                           prefix, what, all->text, i, all[i].text);
    return HX_OK;
}

hx_status hx_processes_agree(const hx_options *options, const hx_namespace_spec *model, const hx_gpu *gpu)
{
    static const hx_option shared[] = {HX_OPT_KVP,           HX_OPT_TPA,   HX_OPT_EP,       HX_OPT_KV_DTYPE,
                                       HX_OPT_PREFILL_CHUNK, HX_OPT_HOP_B, HX_OPT_MAX_BATCH};
    if (!world)
        return HX_OK;
    char text[2 * HX_KEY_BYTES + 1] = "";
    HX_TRY(agree_on("", "helixkv's version", HX_VERSION));
    for (const hx_option *option = shared; option < shared + HX_COUNT(shared); option++) {
        const char *value = hx_option_text(options, *option);
        HX_TRY(agree_on("--", hx_option_table[*option].name, value ? value : "none"));
    }
    HX_TRY(agree_on("--", "trace", hx_option_given(options, HX_OPT_TRACE) ? "one" : "none"));
    hx_hex_format(model->fingerprint.bytes, HX_KEY_BYTES, text);
    HX_TRY(agree_on("", "the model's fingerprint", text));
    /* Ranks repeat some work, such as routing, and other instructions could round it to another choice. */
    const char *device = hx_gpu_describe(gpu), *kernels = strchr(device, '(') + 1;
    snprintf(text, sizeof text, "%.*s", (int)strcspn(kernels, ","), kernels);
    return agree_on("", "--device and --cpu-kernels", hx_gpu_uses_host_memory(gpu) ? text : "cuda");
}
