#include "cli/store/group_report.h"

#include "base/error.h"
#include "base/size.h"
#include "cli/store/group_file.h"
#include "client/namespaces.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static uint64_t token_bytes(const hx_group_list *groups)
{
    return (uint64_t)ceil(hx_groups_token_bytes(groups));
}

json_t *hx_groups_summary_json(const hx_client_namespace *space)
{
    hx_namespace_spec spec = {0};
    bool is_known = hx_namespace_to_spec(space, &spec) == HX_OK; /* a newer server may have other kinds */
    return json_pack("{ss so so* so*}", "dtype", space->dtype, "groups", hx_groups_json(space), "token_bytes",
                     is_known ? json_integer((json_int_t)token_bytes(&spec.groups)) : NULL, "resume_bytes",
                     is_known ? json_integer((json_int_t)hx_groups_resume_bytes(&spec.groups)) : NULL);
}

json_t *hx_layout_json(const hx_client_layout *layout)
{
    json_t *list = json_array();
    for (size_t i = 0; i < layout->group_count; i++) {
        const hx_client_group_layout *own = &layout->groups[i];
        if (own->layers &&
            json_array_append_new(list,
                                  json_pack("{sI sI sI sI sI}", "group", (json_int_t)i, "first_block",
                                            (json_int_t)own->first_block, "blocks", (json_int_t)own->blocks, "offset",
                                            (json_int_t)own->offset, "bytes", (json_int_t)own->bytes)) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static void print_notes(const hx_group *group, const hx_group_origin *origin)
{
    const struct {
        const char *before, *after;
        uint32_t value; /* 0 leaves the note out */
    } notes[] = {{group->chunked ? "chunks of " : "last ", " tokens", group->window_tokens},
                 {"", " tokens to an entry", group->compress_ratio > 1 ? group->compress_ratio : 0},
                 {"latent of ", "", group->latent_dim},
                 {"V of ", "", group->value_dim != group->head_dim ? group->value_dim : 0}};
    const char *gap = "  ";
    if (origin) {
        printf("%s%s", gap, origin->holds);
        gap = ", ";
    }
    for (size_t i = 0; i < HX_COUNT(notes); i++) {
        if (notes[i].value) {
            printf("%s%s%u%s", gap, notes[i].before, notes[i].value, notes[i].after);
            gap = ", ";
        }
    }
    if (!group->value_dim && !group->latent_dim && group->kind != HX_GROUP_STATE)
        printf("%sno V", gap);
}

static hx_size_text size_or_dash(uint64_t bytes)
{
    return bytes ? hx_size_format(bytes) : (hx_size_text){"-"};
}

static void print_sizes(const hx_group_list *groups)
{
    printf("%11s%18s", size_or_dash(token_bytes(groups)).text, size_or_dash(hx_groups_resume_bytes(groups)).text);
}

hx_status hx_groups_print_table(const hx_client_namespace *space, const hx_group_origin *origins)
{
    hx_namespace_spec spec;
    if (!space->group_count)
        return HX_OK;
    HX_TRY(hx_namespace_to_spec(space, &spec));
    int width = printf("\ngroup  kind    layers  heads       dim  dtype  block") - 1;
    printf("%11s%18s\n", "per token", "per resume point");
    for (uint32_t i = 0; i < spec.groups.count; i++) {
        const hx_group *group = &spec.groups.items[i];
        printf("%-7u%-7s%7u%7u%10u  %-5s%7u", i, hx_group_kind_name(group->kind), group->layers, group->kv_heads,
               group->head_dim, hx_group_dtype_name(group->dtype), group->block_tokens);
        print_sizes(&(hx_group_list){1, {*group}});
        print_notes(group, origins ? &origins[i] : NULL);
        putchar('\n');
    }
    printf("%-*s", width, "all");
    print_sizes(&spec.groups);
    putchar('\n');
    return HX_OK;
}

void hx_groups_print_line(const char *name, const hx_client_namespace *space)
{
    hx_namespace_spec spec;
    printf("%s: %zu layer group%s", name, space->group_count, space->group_count == 1 ? "" : "s");
    if (hx_namespace_to_spec(space, &spec) == HX_OK)
        printf(", %s a token and %s a resume point", hx_size_format(token_bytes(&spec.groups)).text,
               hx_size_format(hx_groups_resume_bytes(&spec.groups)).text);
    printf("; %" PRIu64 " blocks, in steps of %u tokens\n", space->blocks, space->block_tokens);
}
