/* helixkv drive drop: lists what a store has lost with a dead drive, and with --yes gives that up. */
#include "kvstore/drive_drop.h"
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "server/store_options.h"

#include <inttypes.h>

/* `listed` is NULL to print them as they come. */
static void note_context(void *listed, const char *context)
{
    char copy[HX_ERROR_BYTES];
    snprintf(copy, sizeof copy, "%s", context);
    if (listed)
        json_array_append_new(listed, json_string(hx_error_text_to_ascii(copy)));
    else
        printf("lost: %s\n", context);
}

static hx_status print_loss(const hx_loss *loss, bool in_pool)
{
    printf("drives: %u missing, %u remaining\n", loss->drives, loss->remaining_drives);
    if (loss->everything)
        puts("lost: all namespaces, named contexts and blocks, on the remaining drives too, since the drive with the "
             "catalog is missing");
    else
        printf("named contexts: %" PRIu64 " lost, %" PRIu64 " whole\nblocks: %" PRIu64 " lost (%s)\n", loss->contexts,
               loss->kept_contexts, loss->blocks, hx_size_format(loss->bytes).text);
    if (in_pool)
        puts("this is a member of a pool, which restores its parts of named contexts where another member has them");
    return hx_output_flush();
}

static hx_status drop(const hx_options *options, const char *const *data_dirs, json_t *listed)
{
    bool confirmed = hx_option_number(options, HX_OPT_YES);
    hx_loss loss;
    HX_TRY(hx_store_list_loss(data_dirs, &(hx_inspector){note_context, listed}, &loss));
    if (!listed)
        HX_TRY(print_loss(&loss, hx_data_dirs_have_pool_contexts(data_dirs)));
    if (confirmed)
        HX_TRY(hx_store_drop_lost(data_dirs));
    if (listed)
        return hx_output_json(json_pack("{sb si si sb sO sI sI sI}", "dropped", confirmed, "missing_drives",
                                        (int)loss.drives, "remaining_drives", (int)loss.remaining_drives, "everything",
                                        loss.everything, "lost_contexts", listed, "whole_contexts",
                                        (json_int_t)loss.kept_contexts, "lost_blocks", (json_int_t)loss.blocks,
                                        "lost_bytes", (json_int_t)loss.bytes));
    puts(confirmed ? "dropped; serve with the remaining directories, and any empty ones in addition"
                   : "nothing was changed; add --yes to give this up for good");
    return HX_OK;
}

static hx_status run(const hx_options *options)
{
    const char *data_dirs[HX_MAX_DRIVES] = {NULL};
    HX_TRY(hx_data_dirs_from(options, data_dirs));
    json_t *listed = hx_option_number(options, HX_OPT_JSON) ? json_array() : NULL;
    hx_status status = drop(options, data_dirs, listed);
    json_decref(listed);
    return status;
}

const hx_command hx_drive_drop_command = {
    .name = "drive drop",
    .summary = "List what a stopped server loses with a dead drive, and give it up",
    .details = "Give a --data-dir for each drive that remains. Nothing changes without --yes.",
    .example = "drive drop --data-dir /mnt/nvme0/helixkv --yes",
    .options = HX_OPTION_LIST(HX_OPT_DATA_DIR, HX_OPT_YES, HX_COMMON_OPTIONS),
    .required = HX_OPTION_LIST(HX_OPT_DATA_DIR),
    .run = run,
};
