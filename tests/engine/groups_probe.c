/* Prints the layer groups of a config, one to a line, for test_model_groups.py. Usage: CONFIG DTYPE BLOCK_TOKENS */
#include "base/error.h"
#include "engine/model/cache/model_groups.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    static hx_model_groups groups;
    hx_dtype dtype;
    if (argc != 4 || hx_dtype_parse(argv[2], &dtype) != HX_OK ||
        hx_model_groups_read(argv[1], dtype, (uint32_t)strtoul(argv[3], NULL, 10), &groups) != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        return 1;
    }
    for (uint32_t i = 0; i < groups.list.count; i++) {
        const hx_group *group = &groups.list.items[i];
        printf("{\"kind\": \"%s\", \"kv_heads\": %u, \"head_dim\": %u, \"dtype\": \"%s\", \"block_tokens\": %u, "
               "\"value_dim\": %u, \"latent_dim\": %u, \"compress_ratio\": %u, \"window_tokens\": %u, \"chunked\": %u, "
               "\"layers\": [",
               hx_group_kind_name(group->kind), group->kv_heads, group->head_dim, hx_group_dtype_name(group->dtype),
               group->block_tokens, group->value_dim, group->latent_dim, group->compress_ratio, group->window_tokens,
               group->chunked);
        for (uint32_t layer = 0; layer < group->layers; layer++)
            printf("%s%u", layer ? ", " : "", groups.origins[i].layers[layer]);
        puts("]}");
    }
    return 0;
}
