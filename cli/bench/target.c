#include "cli/bench/target.h"

#include "base/log.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/statvfs.h>

/* A store in `parent` is never opened or changed. */
static hx_status add_scratch(hx_bench_target *target, const char *parent)
{
    if (target->drives == HX_BENCH_MAX_DRIVES)
        return HX_FAIL(HX_INVALID, "give --data-dir at most %d times", HX_BENCH_MAX_DRIVES);
    hx_path *dir = &target->scratch[target->drives];
    struct statvfs volume;
    HX_TRY(hx_dir_create(parent, 0700));
    HX_TRY(hx_path_format(dir, "%s/bench-XXXXXX", parent));
    if (statvfs(parent, &volume) != 0 || !mkdtemp(dir->text))
        return hx_file_fail("create a directory in", parent);
    uint64_t each = (uint64_t)volume.f_bavail * volume.f_frsize;
    if (target->drives)
        each = HX_MIN(each, target->free_bytes / target->drives);
    target->free_bytes = each * ++target->drives;
    hx_log(HX_LOG_INFO, "scratch files go in %s", dir->text);
    return HX_OK;
}

hx_status hx_bench_target_open(const hx_options *options, bool with_scratch, hx_bench_target *target)
{
    target->options = options;
    target->own = !hx_option_given(options, HX_OPT_SERVER);
    snprintf(target->address.text, sizeof target->address.text, "%s", hx_option_text(options, HX_OPT_SERVER));
    if (!with_scratch)
        return HX_OK;
    if (hx_option_given(options, HX_OPT_DATA_DIR))
        return add_scratch(target, hx_option_text(options, HX_OPT_DATA_DIR));
    if (!target->own) /* nothing says which drive that server uses */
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

hx_status hx_bench_target_serve(hx_bench_target *target, const uint64_t budget_bytes[HX_LEVELS])
{
    static const char *const names[HX_LEVELS] = {"device-mem", "dram", "disk"};
    if (!target->own)
        return HX_OK;
    hx_child_end(&target->server, SIGTERM);
    char budgets[HX_LEVELS][48];
    const char *flags[4 + HX_LEVELS + 2 * HX_BENCH_MAX_DRIVES + 1] = {
        "--io", hx_option_text(target->options, HX_OPT_IO), "--device", hx_option_text(target->options, HX_OPT_DEVICE)};
    size_t count = 4;
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++) {
        snprintf(budgets[level], sizeof budgets[level], "--%s=%" PRIu64, names[level], budget_bytes[level]);
        flags[count++] = budgets[level];
    }
    for (uint32_t i = 0; i < target->drives; i++) {
        flags[count++] = "--data-dir";
        flags[count++] = target->scratch[i].text;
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
    hx_client_options options = {.struct_size = sizeof options,
                                 .timeout_ms = (uint32_t)hx_option_number(target->options, HX_OPT_TIMEOUT) * 1000,
                                 .grpc_only = grpc_only};
    return hx_client_connect(target->address.text, &options, client_out);
}

static hx_status keep_metric(void *user, const char *name, uint64_t value)
{
    hx_bench_stats *stats = user;
#define KEEP(text, field, place)                                                                                       \
    if (!strcmp(text, #field))                                                                                         \
    stats->place = value
    KEEP(name, disk_read_bytes, disk_read_bytes);
    KEEP(name, disk_written_bytes, disk_written_bytes);
    KEEP(name, disk_admitted_bytes, disk_admitted_bytes);
    KEEP(name, dropped_writes, dropped_writes);
    for (hx_level level = HX_DEVICE; level < HX_LEVELS; level++) {
        size_t length = strlen(hx_level_name(level));
        if (strncmp(name, hx_level_name(level), length) != 0 || name[length] != '_')
            continue;
        KEEP(name + length + 1, capacity_bytes, capacity_bytes[level]);
        KEEP(name + length + 1, hit_blocks, hit_blocks[level]);
        KEEP(name + length + 1, evicted_blocks, evicted_blocks[level]);
    }
#undef KEEP
    return HX_OK;
}

hx_status hx_bench_stats_read(hx_client *client, hx_bench_stats *stats_out)
{
    *stats_out = (hx_bench_stats){0};
    return hx_client_stats(client, keep_metric, stats_out);
}
