#include "kvstore/schema/group.h"

#include "base/error.h"
#include "base/size.h"

#include <assert.h>
#include <strings.h>

enum { MAX_DIM = 65536, MAX_BLOCK_TOKENS = 16384, MAX_WINDOW_TOKENS = 1 << 24 };

const char *hx_group_kind_name(hx_group_kind kind)
{
    static const char *const names[] = {
        [HX_GROUP_FULL] = "full", [HX_GROUP_WINDOW] = "window", [HX_GROUP_STATE] = "state"};
    return (unsigned)kind < HX_COUNT(names) ? names[kind] : NULL;
}

const char *hx_group_dtype_name(hx_dtype dtype)
{
    return dtype == HX_RAW_BYTES ? "bytes" : hx_dtype_name(dtype);
}

hx_status hx_group_kind_parse(const char *name, uint32_t number, hx_group_kind *kind_out)
{
    for (*kind_out = HX_GROUP_FULL; name && hx_group_kind_name(*kind_out); ++*kind_out)
        if (!strcasecmp(name, hx_group_kind_name(*kind_out)))
            return HX_OK;
    return HX_FAIL(HX_INVALID, "groups[%u].kind is '%.40s'; set it to full, window or state", number, name ? name : "");
}

hx_status hx_group_dtype_parse(const char *name, uint32_t number, hx_dtype *dtype_out)
{
    *dtype_out = HX_RAW_BYTES;
    if (name && (!strcasecmp(name, hx_group_dtype_name(HX_RAW_BYTES)) || hx_dtype_parse(name, dtype_out) == HX_OK))
        return HX_OK;
    return HX_FAIL(HX_INVALID, "groups[%u].dtype is '%.40s'; set it to fp16, bf16, fp32, fp8 or bytes", number,
                   name ? name : "");
}

static hx_status check_ranges(const hx_group *group, uint32_t number)
{
    bool is_state = group->kind == HX_GROUP_STATE, is_window = group->kind == HX_GROUP_WINDOW;
    const struct {
        const char *name;
        uint32_t value, least, most;
    } fields[] = {{"layers", group->layers, 1, HX_MAX_LAYERS},
                  {"kv_heads", group->kv_heads, 1, HX_MAX_KV_HEADS},
                  {"head_dim", group->head_dim, 1, is_state ? HX_MAX_BLOCK_BYTES : MAX_DIM},
                  {"block_tokens", group->block_tokens, 1, MAX_BLOCK_TOKENS},
                  {"value_dim", group->value_dim, 0, is_state ? 0 : MAX_DIM},
                  {"latent_dim", group->latent_dim, 0, is_state ? 0 : group->head_dim - 1},
                  {"compress_ratio", group->compress_ratio, 1, is_state ? 1 : group->block_tokens},
                  {"window_tokens", group->window_tokens, is_window, is_window ? MAX_WINDOW_TOKENS : 0},
                  {"chunked", group->chunked, 0, is_window}};
    for (size_t i = 0; i < HX_COUNT(fields); i++) {
        if (fields[i].value >= fields[i].least && fields[i].value <= fields[i].most)
            continue;
        if (fields[i].least == fields[i].most)
            return HX_FAIL(HX_INVALID, "groups[%u].%s is %u, but in this %s group it must be %u", number,
                           fields[i].name, fields[i].value, hx_group_kind_name(group->kind), fields[i].least);
        return HX_FAIL(HX_INVALID, "groups[%u].%s is %u; set it to between %u and %u", number, fields[i].name,
                       fields[i].value, fields[i].least, fields[i].most);
    }
    return HX_OK;
}

static hx_status check_group(const hx_group *group, uint32_t number)
{
    if (!hx_group_kind_name(group->kind))
        return HX_FAIL(HX_INVALID, "groups[%u].kind is %d; set it to full, window or state", number, (int)group->kind);
    if (group->dtype != HX_RAW_BYTES && !hx_dtype_bytes(group->dtype))
        return HX_FAIL(HX_INVALID, "groups[%u].dtype is %d; set it to fp16, bf16, fp32, fp8 or bytes", number,
                       (int)group->dtype);
    HX_TRY(check_ranges(group, number));
    if (group->latent_dim && (group->kv_heads != 1 || group->value_dim))
        return HX_FAIL(HX_INVALID, "groups[%u].latent_dim needs a kv_heads of 1 and no value_dim", number);
    if (group->block_tokens % group->compress_ratio)
        return HX_FAIL(HX_INVALID, "groups[%u].block_tokens is %u; make it a multiple of its compress_ratio, %u",
                       number, group->block_tokens, group->compress_ratio);
    if (hx_group_block_bytes(group) > HX_MAX_BLOCK_BYTES)
        return HX_FAIL(HX_INVALID, "a block of groups[%u] is %s, above the limit of %s; %s", number,
                       hx_size_format(hx_group_block_bytes(group)).text, hx_size_format(HX_MAX_BLOCK_BYTES).text,
                       group->kind == HX_GROUP_STATE ? "split its layers over several groups"
                                                     : "lower its block_tokens");
    return HX_OK;
}

static uint32_t common_multiple(uint32_t a, uint32_t b)
{
    assert(a && b);
    uint32_t divisor = a;
    for (uint32_t rest = b, next; rest; divisor = rest, rest = next)
        next = divisor % rest;
    return a / divisor * b;
}

hx_status hx_groups_check(const hx_group_list *groups)
{
    if (groups->count < 1 || groups->count > HX_MAX_GROUPS)
        return HX_FAIL(HX_INVALID, "a namespace has 1 to %d groups, not %u", HX_MAX_GROUPS, groups->count);
    for (uint32_t number = 0, step = 1; number < groups->count; number++) {
        HX_TRY(check_group(&groups->items[number], number));
        if ((step = common_multiple(step, groups->items[number].block_tokens)) > HX_MAX_STEP_TOKENS)
            return HX_FAIL(HX_INVALID,
                           "groups[%u].block_tokens is %u, so the groups' blocks end together only every %u tokens; "
                           "choose sizes that do within %d",
                           number, groups->items[number].block_tokens, step, HX_MAX_STEP_TOKENS);
    }
    return HX_OK;
}

uint32_t hx_groups_step_tokens(const hx_group_list *groups)
{
    uint32_t step = 1;
    for (uint32_t i = 0; i < groups->count; i++)
        step = common_multiple(step, groups->items[i].block_tokens);
    return step;
}

uint64_t hx_group_head_bytes(const hx_group *group)
{
    uint64_t value_bytes = group->dtype == HX_RAW_BYTES ? 1 : hx_dtype_bytes(group->dtype);
    uint64_t scale_bytes = group->dtype == HX_FP8 ? sizeof(float) * (group->value_dim ? 2 : 1) : 0;
    uint64_t entries = group->kind == HX_GROUP_STATE ? 1 : group->block_tokens / group->compress_ratio;
    return entries * (value_bytes * (group->head_dim + group->value_dim) + scale_bytes);
}

uint64_t hx_group_block_bytes(const hx_group *group)
{
    return hx_group_head_bytes(group) * group->kv_heads * group->layers;
}

hx_range hx_group_needs(const hx_group *group, size_t tokens)
{
    size_t reach = tokens;
    if (group->kind == HX_GROUP_STATE)
        reach = group->block_tokens;
    else if (group->kind == HX_GROUP_WINDOW)
        reach = group->chunked ? tokens % group->window_tokens : group->window_tokens;
    uint32_t end = (uint32_t)(tokens / group->block_tokens);
    uint32_t count = (uint32_t)HX_MIN(hx_div_up(reach, group->block_tokens), end);
    return (hx_range){end - count, count};
}

double hx_groups_token_bytes(const hx_group_list *groups)
{
    double bytes = 0;
    for (const hx_group *group = groups->items; group < groups->items + groups->count; group++)
        if (group->kind == HX_GROUP_FULL)
            bytes += (double)hx_group_block_bytes(group) / group->block_tokens;
    return bytes;
}

uint64_t hx_groups_resume_bytes(const hx_group_list *groups)
{
    uint64_t bytes = 0;
    for (const hx_group *group = groups->items; group < groups->items + groups->count; group++) {
        uint64_t blocks = group->kind == HX_GROUP_STATE ? 1 : hx_div_up(group->window_tokens, group->block_tokens);
        bytes += blocks * hx_group_block_bytes(group);
    }
    return bytes;
}
