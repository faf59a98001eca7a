#include "cli/bench/target.h"

#include "base/log.h"
#include "cli/common/remote.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/statfs.h>

/* A store in `parent` is never opened or changed. */
static hx_status add_scratch(hx_bench_target *target, const char *parent)
{
    if (target->drives == HX_MAX_DRIVES)
        return HX_FAIL(HX_INVALID, "give --data-dir at most %d times", HX_MAX_DRIVES);
    hx_path *dir = &target->scratch[target->drives];
    struct statfs volume;
    HX_TRY(hx_dir_create(parent, 0700));
    HX_TRY(hx_path_format(dir, "%s/bench-XXXXXX", parent));
    if (statfs(parent, &volume) != 0 || !mkdtemp(dir->text))
        return hx_file_fail("create a directory in", parent);
    uint64_t each = (uint64_t)volume.f_bavail * (uint64_t)volume.f_frsize;
    if (target->drives)
        each = HX_MIN(each, target->free_bytes / target->drives);
    target->free_bytes = each * ++target->drives;
    hx_log(HX_LOG_INFO, "scratch files go in %s", dir->text);
    if (volume.f_type == TMPFS_MAGIC)
        hx_log(HX_LOG_WARNING, "%s is in memory, so the disk figures are not a drive's; give another --data-dir",
               parent);
    return HX_OK;
}

hx_status hx_bench_target_open(const hx_options *options, bool with_scratch, hx_bench_target *target)
{
    target->options = options;
    target->ucx = hx_option_text(options, HX_OPT_UCX);
    target->own = !hx_option_given(options, HX_OPT_SERVER);
    snprintf(target->address.text, sizeof target->address.text, "%s", hx_option_text(options, HX_OPT_SERVER));
    if (!with_scratch)
        return HX_OK;
    for (size_t i = 0; i < hx_option_number(options, HX_OPT_DATA_DIR); i++)
        HX_TRY(add_scratch(target, hx_option_item(options, HX_OPT_DATA_DIR, i)));
    if (target->drives || !target->own) /* nothing else says which drive the user's server has */
        return HX_OK;
    hx_path cache;
    HX_TRY(hx_path_in_cache("helixkv", &cache));
    return add_scratch(target, cache.text);
}

void hx_bench_target_close(hx_bench_target *target)
{
    hx_child_end(&target->server, SIGKILL);
    for (uint32_t i = 0; i < target->drives; i++)
        if (hx_dir_remove(target->scratch[i].text) != HX_OK)
            hx_log(HX_LOG_WARNING, "%s", hx_last_error());
}

hx_status hx_bench_target_serve(hx_bench_target *target, const uint64_t budget_bytes[HX_TIERS])
{
    static const char *const names[HX_TIERS] = {"device-mem", "dram", "disk"};
    if (!target->own)
        return HX_OK;
    hx_child_end(&target->server, SIGTERM);
    char budgets[HX_TIERS][48];
    const char *flags[6 + HX_TIERS + 2 * HX_MAX_DRIVES + 1] = {
        "--io", hx_option_text(target->options, HX_OPT_IO), "--device", hx_option_text(target->options, HX_OPT_DEVICE)};
    size_t count = 4;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        snprintf(budgets[tier], sizeof budgets[tier], "--%s=%" PRIu64, names[tier], budget_bytes[tier]);
        flags[count++] = budgets[tier];
    }
    for (uint32_t i = 0; i < target->drives; i++) {
        flags[count++] = "--data-dir";
        flags[count++] = target->scratch[i].text;
    }
    if (target->ucx) {
        flags[count++] = "--ucx";
        flags[count++] = target->ucx;
    }
    return hx_child_serve(flags, &target->server, &target->address);
}

hx_status hx_bench_target_reset(hx_bench_target *target)
{
    hx_child_end(&target->server, SIGTERM);
    for (uint32_t i = 0; i < target->drives; i++) {
        HX_TRY(hx_dir_remove(target->scratch[i].text));
        HX_TRY(hx_dir_create(target->scratch[i].text, 0700));
    }
    return HX_OK;
}

hx_status hx_bench_connect(const hx_bench_target *target, bool grpc_only, hx_client **client_out)
{
    if (!target->own)
        return hx_remote_connect(target->options, grpc_only, client_out);
    hx_client_options options = {.struct_size = sizeof options,
                                 .timeout_ms = (uint32_t)hx_option_number(target->options, HX_OPT_TIMEOUT) * 1000,
                                 .grpc_only = grpc_only,
                                 .stripes = hx_option_number(target->options, HX_OPT_STRIPES),
                                 .ucx = target->ucx};
    return hx_client_connect(target->address.text, &options, client_out);
}

static hx_status keep_metric(void *user, const char *name, uint64_t value)
{
    hx_bench_stats *stats = user;
    if (!strcmp(name, "disk_read_bytes"))
        stats->disk_read_bytes = value;
    if (!strcmp(name, "disk_written_bytes"))
        stats->disk_written_bytes = value;
    if (!strcmp(name, "disk_admitted_bytes"))
        stats->disk_admitted_bytes = value;
    if (!strcmp(name, "lock_held_ns"))
        stats->lock_held_ns = value;
    for (hx_tier tier = HX_DEVICE; tier < HX_TIERS; tier++) {
        size_t length = strlen(hx_tier_name(tier));
        if (strncmp(name, hx_tier_name(tier), length) != 0)
            continue;
        if (!strcmp(name + length, "_capacity_bytes"))
            stats->capacity_bytes[tier] = value;
        if (!strcmp(name + length, "_hit_blocks"))
            stats->hit_blocks[tier] = value;
        if (!strcmp(name + length, "_evicted_blocks"))
            stats->evicted_blocks[tier] = value;
    }
    return HX_OK;
}

hx_status hx_bench_stats_read(hx_client *client, hx_bench_stats *stats_out)
{
    *stats_out = (hx_bench_stats){0};
    return hx_client_stats(client, keep_metric, stats_out);
}
