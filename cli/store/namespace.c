/* helixkv namespace create, list, show and delete. */
#include "base/error.h"
#include "base/size.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/remote.h"
#include "cli/store/context_report.h"
#include "cli/store/group_file.h"
#include "cli/store/group_report.h"
#include "cli/store/model_spec.h"
#include "client/namespaces.h"

#include <inttypes.h>
#include <string.h>

#define GEOMETRY_OPTIONS HX_OPT_LAYERS, HX_OPT_KV_HEADS, HX_OPT_HEAD_DIM, HX_OPT_DTYPE

/* ---- show */

static bool is_opaque(const hx_client_namespace *info)
{
    return !strcmp(info->dtype, HX_CLIENT_OPAQUE);
}

static json_t *to_json(const char *name, const hx_client_namespace *info)
{
    json_t *report = hx_json_join(json_pack("{ss}", "name", name), hx_geometry_json(info));
    static const char *const geometry[] = {"layers", "kv_heads", "head_dim", "block_tokens"};
    for (size_t i = 0; is_opaque(info) && i < HX_COUNT(geometry); i++)
        json_object_del(report, geometry[i]);
    return hx_json_join(report, json_pack("{sI}", "blocks", (json_int_t)info->blocks));
}

/* `origins` may be NULL. */
static hx_status describe(const hx_remote *remote, const hx_group_origin *origins)
{
    const char *name = remote->options->operand;
    hx_client_namespace info = {.struct_size = sizeof info};
    HX_TRY(hx_client_get_namespace(remote->client, name, &info));
    json_t *report = to_json(name, &info);
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(report);
    HX_TRY(hx_output_fields(report));
    return hx_groups_print_table(&info, origins);
}

static hx_status show(const hx_remote *remote)
{
    return describe(remote, NULL);
}

static hx_status run_show(const hx_options *options)
{
    return hx_remote_run(options, show);
}

const hx_command hx_namespace_show_command = {
    .name = "namespace show",
    .operand = "NS",
    .summary = "Print a namespace's geometry and how many blocks it holds",
    .example = "namespace show demo --json",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_show,
};

/* ---- create */

/* Geometry flags beat a model that only a variable or the file names, and the other way round. */
static hx_status choose_model(const hx_options *options, bool *from_model_out)
{
    static const hx_option geometry[] = {GEOMETRY_OPTIONS};
    bool from_model = true;
    for (size_t i = 0; i < HX_COUNT(geometry); i++) {
        hx_option chosen;
        HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_MODEL, geometry[i]), &chosen));
        from_model &= chosen == HX_OPT_MODEL;
    }
    for (size_t i = 0; !from_model && i < HX_COUNT(geometry); i++)
        if (!hx_option_given(options, geometry[i]))
            return HX_FAIL(HX_INVALID, "the geometry lacks --%s", hx_option_table[geometry[i]].name);
    hx_option chosen;
    if (from_model)
        HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(HX_OPT_MODEL, HX_OPT_LATENT_DIM), &chosen));
    *from_model_out = from_model;
    return HX_OK;
}

/* Whether an option that says it all wins against the others, in the same way. */
static hx_status choose_alone(const hx_options *options, hx_option alone, const hx_option *others, bool *wins_out)
{
    *wins_out = hx_option_given(options, alone);
    for (; *wins_out && *others != HX_OPT_NONE; others++) {
        hx_option chosen;
        HX_TRY(hx_options_one_of(options, HX_OPTION_LIST(alone, *others), &chosen));
        *wins_out = chosen == alone;
    }
    return HX_OK;
}

/* --block-size, --groups, --model, or --layers for a geometry. */
static hx_status choose_source(const hx_options *options, hx_option *source_out)
{
    bool opaque, from_file, from_model = false;
    HX_TRY(choose_alone(
        options, HX_OPT_BLOCK_SIZE,
        HX_OPTION_LIST(HX_OPT_GROUPS, HX_OPT_MODEL, GEOMETRY_OPTIONS, HX_OPT_LATENT_DIM, HX_OPT_BLOCK_TOKENS),
        &opaque));
    *source_out = HX_OPT_BLOCK_SIZE;
    if (opaque)
        return HX_OK;
    HX_TRY(choose_alone(options, HX_OPT_GROUPS, HX_OPTION_LIST(HX_OPT_MODEL, GEOMETRY_OPTIONS, HX_OPT_LATENT_DIM),
                        &from_file));
    if (!from_file)
        HX_TRY(choose_model(options, &from_model));
    *source_out = from_file ? HX_OPT_GROUPS : from_model ? HX_OPT_MODEL : HX_OPT_LAYERS;
    return HX_OK;
}

static hx_status check_create(const hx_options *options)
{
    hx_option source;
    HX_TRY(choose_source(options, &source));
    if (source == HX_OPT_BLOCK_SIZE)
        HX_TRY(hx_spec_opaque(hx_option_number(options, HX_OPT_BLOCK_SIZE), &(hx_namespace_spec){0}));
    return hx_remote_check(options);
}

/* It sets the groups only for a model. */
static hx_status read_spec(const hx_options *options, hx_model_groups *groups_out, hx_namespace_spec *spec_out)
{
    uint32_t block_tokens = (uint32_t)hx_option_number(options, HX_OPT_BLOCK_TOKENS);
    hx_option source;
    HX_TRY(choose_source(options, &source));
    if (source == HX_OPT_BLOCK_SIZE)
        return hx_spec_opaque(hx_option_number(options, source), spec_out);
    if (source == HX_OPT_GROUPS)
        return hx_group_file_read(hx_option_text(options, source), options->operand, block_tokens, spec_out);
    if (source == HX_OPT_MODEL)
        return hx_model_spec_find(hx_option_text(options, source), (hx_dtype)hx_option_number(options, HX_OPT_KV_DTYPE),
                                  block_tokens, groups_out, spec_out);
    *spec_out = (hx_namespace_spec){.layers = (uint32_t)hx_option_number(options, HX_OPT_LAYERS),
                                    .kv_heads = (uint32_t)hx_option_number(options, HX_OPT_KV_HEADS),
                                    .head_dim = (uint32_t)hx_option_number(options, HX_OPT_HEAD_DIM),
                                    .latent_dim = (uint32_t)hx_option_number(options, HX_OPT_LATENT_DIM),
                                    .block_tokens = block_tokens,
                                    .dtype = (hx_dtype)hx_option_number(options, HX_OPT_DTYPE)};
    return HX_OK;
}

static hx_status create(const hx_remote *remote)
{
    hx_model_groups groups = {0};
    hx_namespace_spec spec;
    hx_client_namespace wanted;
    HX_TRY(read_spec(remote->options, &groups, &spec));
    hx_namespace_from_spec(&spec, &wanted);
    HX_TRY(hx_client_create_namespace(remote->client, remote->options->operand, &wanted));
    return describe(remote, groups.list.count ? groups.origins : NULL);
}

static hx_status run_create(const hx_options *options)
{
    return hx_remote_run(options, create);
}

const hx_command hx_namespace_create_command = {
    .name = "namespace create",
    .operand = "NS",
    .summary = "Create a namespace from a geometry, a model, layer groups or an opaque block size",
    .example = "namespace create demo --layers 30 --kv-heads 3 --head-dim 64 --dtype fp16",
    .options = HX_OPTION_LIST(GEOMETRY_OPTIONS, HX_OPT_LATENT_DIM, HX_OPT_MODEL, HX_OPT_KV_DTYPE, HX_OPT_GROUPS,
                              HX_OPT_BLOCK_TOKENS, HX_OPT_BLOCK_SIZE, HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = check_create,
    .run = run_create,
};

/* ---- list */

static hx_status print_row(void *user, const char *name, const hx_client_namespace *info)
{
    (void)user;
    if (info->group_count) {
        hx_groups_print_line(name, info);
        return HX_OK;
    }
    if (is_opaque(info)) {
        printf("%s: opaque; %" PRIu64 " blocks of %s\n", name, info->blocks, hx_size_format(info->block_bytes).text);
        return HX_OK;
    }
    printf("%s: %u layers, %u %s of %u, %s; %" PRIu64 " blocks of %u tokens and %s\n", name, info->layers,
           info->kv_heads, info->latent_dim ? "latent head" : "KV heads", info->head_dim, info->dtype, info->blocks,
           info->block_tokens, hx_size_format(info->block_bytes).text);
    return HX_OK;
}

static hx_status add_row(void *rows, const char *name, const hx_client_namespace *info)
{
    return json_array_append_new(rows, to_json(name, info)) == 0 ? HX_OK : HX_OUT_OF_MEMORY();
}

static hx_status list(const hx_remote *remote)
{
    if (!hx_option_number(remote->options, HX_OPT_JSON))
        return hx_client_list_namespaces(remote->client, print_row, NULL);
    json_t *rows = json_array();
    hx_status status = hx_client_list_namespaces(remote->client, add_row, rows);
    if (status == HX_OK)
        status = hx_output_json(json_pack("{sO}", "namespaces", rows));
    json_decref(rows);
    return status;
}

static hx_status run_list(const hx_options *options)
{
    return hx_remote_run(options, list);
}

const hx_command hx_namespace_list_command = {
    .name = "namespace list",
    .summary = "List a server's namespaces",
    .example = "namespace list --server 127.0.0.1:7470",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_list,
};

/* ---- delete */

static hx_status delete_namespace(const hx_remote *remote)
{
    const char *name = remote->options->operand;
    HX_TRY(hx_client_delete_namespace(remote->client, name));
    if (hx_option_number(remote->options, HX_OPT_JSON))
        return hx_output_json(json_pack("{ss}", "deleted", name));
    printf("deleted the namespace %s\n", name);
    return HX_OK;
}

static hx_status run_delete(const hx_options *options)
{
    return hx_remote_run(options, delete_namespace);
}

const hx_command hx_namespace_delete_command = {
    .name = "namespace delete",
    .operand = "NS",
    .summary = "Delete a namespace and its blocks",
    .example = "namespace delete demo",
    .options = HX_OPTION_LIST(HX_CLIENT_OPTIONS, HX_COMMON_OPTIONS),
    .check = hx_remote_check,
    .run = run_delete,
};
