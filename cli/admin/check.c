/* helixkv check: verifies the data directories of a store that is not running. */
#include "kvstore/check.h"

#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "server/store_options.h"

#include <inttypes.h>

enum { MAX_LISTED = 1000 };

typedef struct damage_list {
    json_t *listed; /* NULL to print them as they come */
    uint64_t count;
} damage_list;

static void note_damage(void *context, const char *damage)
{
    damage_list *found = context;
    if (found->count++ >= MAX_LISTED)
        return;
    if (!found->listed) {
        printf("damaged: %s\n", damage);
        return;
    }
    char copy[HX_ERROR_BYTES];
    snprintf(copy, sizeof copy, "%s", damage);
    json_t *text = json_string(damage);
    json_array_append_new(found->listed, text ? text : json_string(hx_error_text_to_ascii(copy)));
}

static hx_status report(const hx_check_totals *totals, const damage_list *found, bool rebuilt)
{
    if (found->listed)
        return hx_output_json(json_pack(
            "{sb sI sI sI sI sI sI sI sb sI sO}", "ok", !found->count, "namespaces", (json_int_t)totals->namespaces,
            "contexts", (json_int_t)totals->contexts, "runs", (json_int_t)totals->segments, "blocks",
            (json_int_t)totals->blocks, "bytes", (json_int_t)totals->bytes, "damaged_blocks",
            (json_int_t)totals->damaged_blocks, "unindexed_runs", (json_int_t)totals->unindexed_segments,
            "rebuilt_index", rebuilt, "problems", (json_int_t)found->count, "damage", found->listed));
    printf("checked %s: namespaces %" PRIu64 ", named contexts %" PRIu64 ", runs %" PRIu64 ", blocks %" PRIu64 "\n",
           hx_size_format(totals->bytes).text, totals->namespaces, totals->contexts, totals->segments, totals->blocks);
    if (totals->unindexed_segments)
        printf("the index lacks %" PRIu64 " of the runs, which the next start adds\n", totals->unindexed_segments);
    if (rebuilt)
        puts("rebuilt the index");
    if (!found->count)
        puts("no damage");
    return hx_output_flush();
}

static hx_status run(const hx_options *options)
{
    const char *data_dirs[HX_MAX_DRIVES] = {NULL};
    HX_TRY(hx_data_dirs_from(options, data_dirs));
    bool rebuild = hx_option_number(options, HX_OPT_REBUILD_INDEX);
    damage_list found = {.listed = hx_option_number(options, HX_OPT_JSON) ? json_array() : NULL};
    hx_check_totals totals;
    hx_status status = hx_store_check(data_dirs, rebuild, &(hx_inspector){note_damage, &found}, &totals);
    if (status == HX_OK)
        status = report(&totals, &found, rebuild);
    json_decref(found.listed);
    if (status != HX_OK || !found.count)
        return status;
    return HX_FAIL(HX_CORRUPT,
                   "found %" PRIu64 " problem%s; a server treats what is damaged as a miss, but does not start without "
                   "a file that named contexts need",
                   found.count, found.count == 1 ? "" : "s");
}

const hx_command hx_check_command = {
    .name = "check",
    .summary = "Verify the data directory of a server that is stopped",
    .example = "check --data-dir /mnt/nvme/helixkv",
    .options = HX_OPTION_LIST(HX_OPT_DATA_DIR, HX_OPT_REBUILD_INDEX, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_DATA_DIR),
    .run = run,
};
