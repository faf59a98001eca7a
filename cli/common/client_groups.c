#include "cli/common/client_groups.h"

void hx_set_client_groups(hx_client_namespace *space, const hx_group_list *groups)
{
    space->dtype = HX_CLIENT_GROUPS;
    space->group_count = groups->count;
    for (uint32_t i = 0; i < groups->count; i++) {
        const hx_group *group = &groups->items[i];
        space->groups[i] =
            (hx_client_group){.kind = hx_group_kind_name(group->kind),
                              .dtype = hx_group_dtype_name(group->dtype),
                              .layers = group->layers,
                              .kv_heads = group->kv_heads,
                              .head_dim = group->head_dim,
                              .block_tokens = group->block_tokens,
                              .value_dim = group->value_dim,
                              .latent_dim = group->latent_dim,
                              .compress_ratio = group->compress_ratio,
                              .window_tokens = group->window_tokens,
                              .keys_only = group->kind != HX_GROUP_STATE && !group->value_dim && !group->latent_dim,
                              .chunked = group->chunked};
    }
}
