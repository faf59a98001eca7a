/* helixkv context list, show, update and delete. `context create` is a put, in put.c. */
#include "base/error.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/store/context_report.h"

#include <inttypes.h>

/* ---- show */

static hx_status show(const hx_remote *remote)
{
    return hx_context_show(remote, remote->options->operand);
}

static hx_status run_show(const hx_options *options)
{
    return hx_remote_run(options, show);
}

const hx_command hx_context_show_command = {
    .name = "context show",
    .operand = "CONTEXT",
    .summary = "Print a named context's size, geometry, pin and expiry; with --json, its tokens too",
    .example = "context show manual --json",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_show,
};

/* ---- list */

static hx_status print_row(void *user, const hx_client_context *context)
{
    (void)user;
    hx_context_print_line(context);
    return HX_OK;
}

static hx_status add_row(void *rows, const hx_client_context *context)
{
    return json_array_append_new(rows, hx_context_json(context)) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status list(const hx_remote *remote)
{
    const char *after = hx_option_text(remote->options, HX_OPT_AFTER);
    uint64_t limit = hx_option_number(remote->options, HX_OPT_LIMIT);
    if (!hx_option_number(remote->options, HX_OPT_JSON))
        return hx_client_list_contexts(remote->client, after, limit, print_row, NULL);
    json_t *rows = json_array(), *next_after = NULL;
    /* One more tells whether a page follows. */
    hx_status status = hx_client_list_contexts(remote->client, after, limit ? limit + 1 : 0, add_row, rows);
    if (limit && json_array_remove(rows, limit) == 0)
        next_after = json_object_get(json_array_get(rows, limit - 1), "name");
    if (status == HX_OK)
        status = hx_output_json(json_pack("{sO sO?}", "contexts", rows, "next_after", next_after));
    json_decref(rows);
    return status;
}

static hx_status run_list(const hx_options *options)
{
    return hx_remote_run(options, list);
}

const hx_command hx_context_list_command = {
    .name = "context list",
    .summary = "List named contexts, in order of name",
    .example = "context list --after manual --limit 100",
    .options = HX_OPTION_LIST(HX_OPT_AFTER, HX_OPT_LIMIT, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_list,
};

/* ---- update */

static hx_status check_update(const hx_options *options)
{
    if (!hx_option_given(options, HX_OPT_PIN) && !hx_option_given(options, HX_OPT_TTL))
        return HX_FAIL(HX_INVALID, "give --pin, --ttl or both");
    return hx_remote_check(options);
}

static hx_status update(const hx_remote *remote)
{
    const hx_options *options = remote->options;
    hx_client_transfer wanted = {0};
    hx_remote_name_put(remote, options->operand, &wanted);
    const hx_client_tier *pin = hx_option_given(options, HX_OPT_PIN) ? &wanted.pin : NULL;
    const uint64_t *ttl_ms = hx_option_given(options, HX_OPT_TTL) ? &wanted.ttl_ms : NULL;
    HX_TRY(hx_client_update_context(remote->client, options->operand, pin, ttl_ms));
    if (hx_option_number(options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss}", "updated", options->operand));
    printf("updated the context %s\n", options->operand);
    return HX_OK;
}

static hx_status run_update(const hx_options *options)
{
    return hx_remote_run(options, update);
}

const hx_command hx_context_update_command = {
    .name = "context update",
    .operand = "CONTEXT",
    .summary = "Change a named context's pin or TTL",
    .example = "context update manual --pin dram --ttl 2h",
    .options = HX_OPTION_LIST(HX_KEEP_OPTIONS, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = check_update,
    .run = run_update,
};

/* ---- delete */

static hx_status delete_context(const hx_remote *remote)
{
    const char *name = remote->options->operand;
    uint64_t blocks;
    HX_TRY(hx_client_delete_context(remote->client, name, hx_option_number(remote->options, HX_OPT_PURGE), &blocks));
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss sI}", "deleted", name, "deleted_blocks", (json_int_t)blocks));
    printf("deleted the context %s and %" PRIu64 " block%s\n", name, blocks, blocks == 1 ? "" : "s");
    return HX_OK;
}

static hx_status run_delete(const hx_options *options)
{
    return hx_remote_run(options, delete_context);
}

const hx_command hx_context_delete_command = {
    .name = "context delete",
    .operand = "CONTEXT",
    .summary = "Delete a named context, and the blocks that no other uses",
    .example = "context delete manual --purge",
    .options = HX_OPTION_LIST(HX_OPT_PURGE, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_delete,
};
