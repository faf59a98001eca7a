/* Shows the Python tests what the model-file readers return, where no helixkv command prints it.
 * Usage: model_probe ACTION MODEL [ARGUMENT...]. Prints JSON, or for `decode` the text itself. */
#include "base/error.h"
#include "base/hex.h"
#include "engine/hub/hub.h"
#include "engine/model/checkpoint/checkpoint.h"
#include "engine/model/config/model_config.h"
#include "engine/model/fingerprint.h"
#include "engine/text/tokenizer/tokenizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint32_t number(const char *text)
{
    return (uint32_t)strtoul(text, NULL, 10);
}

static void show_experts(const hx_model_config *config)
{
    const hx_expert_config *experts = &config->experts;
    const hx_routing *rule = &experts->routing;
    printf("\"experts\": [%u, %u, %u, %u], \"groups\": [%u, %u], \"weighting\": [%d, %d, %g], \"sparse\": [",
           rule->experts, rule->chosen, experts->ffn, experts->shared_ffn, rule->groups, rule->chosen_groups,
           rule->sigmoid, rule->normalise, rule->scale);
    for (uint32_t layer = 0, shown = 0; layer < config->layers; layer++)
        if (experts->in_layer[layer])
            printf("%s%u", shown++ ? ", " : "", layer);
    printf("], ");
}

static hx_status show_config(const char *model_dir)
{
    hx_model_config c;
    HX_TRY(hx_model_config_read(model_dir, &c));
    printf("{\"layers\": %u, \"hidden\": %u, \"ffn\": %u, \"heads\": %u, \"kv_heads\": %u, \"head_dim\": %u, ",
           c.layers, c.hidden, c.ffn, c.heads, c.kv_heads, c.head_dim);
    printf("\"vocab\": %u, \"max_positions\": %u, \"norm_epsilon\": %g, ", c.vocab, c.max_positions, c.norm_epsilon);
    printf("\"latent\": [%u, %u, %u, %d], \"value_dim\": %u, \"fp8_block\": [%u, %u], \"scales\": [%.9g, %.9g], ",
           c.latent.dim, c.latent.query_dim, c.latent.key_dim, c.latent.interleaved, c.value_dim, c.fp8_block.rows,
           c.fp8_block.columns, c.rope_scale, c.score_scale);
    show_experts(&c);
    printf("\"tied\": %d, \"qkv_bias\": %d, \"output_bias\": %d, \"ffn_bias\": %d, \"qk_norm\": %d, \"eos\": [",
           c.tied_embeddings, c.qkv_bias, c.output_bias, c.ffn_bias, c.qk_norm);
    for (size_t i = 0; i < c.eos_count; i++)
        printf("%s%u", i ? ", " : "", c.eos_tokens[i]);
    printf("], \"rope\": [");
    for (uint32_t i = 0; i < c.rope_dim / 2; i++)
        printf("%s%.17g", i ? ", " : "", c.rope_frequencies[i]);
    puts("]}");
    return HX_OK;
}

static hx_status show_tensor(const char *model_dir, const char *name, uint32_t rows, uint32_t columns)
{
    hx_checkpoint *checkpoint = NULL;
    HX_TRY(hx_checkpoint_open(model_dir, &checkpoint));
    hx_tensor tensor;
    hx_status status = hx_checkpoint_find(checkpoint, name, rows, columns, &tensor);
    if (status == HX_OK)
        printf("{\"dtype\": \"%s\", \"path\": \"%s\", \"offset\": %" PRIu64 ", \"has_head\": %d}\n",
               hx_dtype_name(tensor.dtype), tensor.path, tensor.offset,
               hx_checkpoint_has(checkpoint, "lm_head.weight"));
    hx_checkpoint_close(checkpoint);
    return status;
}

static hx_status show_namespace(const char *model_dir)
{
    hx_namespace_spec spec;
    HX_TRY(hx_model_namespace(model_dir, HX_BF16, &spec));
    char digits[2 * HX_KEY_BYTES + 1];
    hx_hex_format(spec.fingerprint.bytes, HX_KEY_BYTES, digits);
    printf("{\"fingerprint\": \"%s\", \"geometry\": [%u, %u, %u, %u, \"%s\"]}\n", digits, spec.layers, spec.kv_heads,
           spec.head_dim, spec.block_tokens, hx_dtype_name(spec.dtype));
    return HX_OK;
}

static hx_status show_text(const char *model_dir, char *const *ids, size_t count)
{
    hx_tokenizer *tokenizer = NULL;
    HX_TRY(hx_tokenizer_open(model_dir, &tokenizer));
    uint32_t *tokens = calloc(count + 1, sizeof *tokens);
    for (size_t i = 0; tokens && i < count; i++)
        tokens[i] = number(ids[i]);
    char *text = NULL;
    size_t size = 0;
    hx_status status = tokens ? hx_tokenizer_decode(tokenizer, tokens, count, &text, &size) : HX_OUT_OF_MEMORY();
    if (status == HX_OK)
        fwrite(text, 1, size, stdout);
    free(text);
    free(tokens);
    hx_tokenizer_close(tokenizer);
    return status;
}

static hx_status run(const char *action, const char *model, char *const *arguments, size_t count)
{
    hx_path model_dir;
    HX_TRY(hx_hub_resolve(model, HX_ALL_MODEL_FILES, &model_dir));
    if (!strcmp(action, "config"))
        return show_config(model_dir.text);
    if (!strcmp(action, "tensor") && count == 3)
        return show_tensor(model_dir.text, arguments[0], number(arguments[1]), number(arguments[2]));
    if (!strcmp(action, "namespace"))
        return show_namespace(model_dir.text);
    if (!strcmp(action, "decode"))
        return show_text(model_dir.text, arguments, count);
    if (strcmp(action, "resolve") != 0)
        return HX_FAIL(HX_INVALID, "unknown action %s", action);
    printf("\"%s\"\n", model_dir.text);
    return HX_OK;
}

int main(int argc, char **argv)
{
    hx_status status = argc < 3 ? HX_FAIL(HX_INVALID, "usage: model_probe ACTION MODEL [ARGUMENT...]")
                                : run(argv[1], argv[2], argv + 3, (size_t)argc - 3);
    if (status != HX_OK)
        fprintf(stderr, "%s\n", hx_last_error());
    return status != HX_OK;
}
