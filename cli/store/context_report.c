#include "cli/store/context_report.h"

#include "base/error.h"
#include "base/hex.h"
#include "base/log.h"
#include "base/size.h"
#include "cli/common/output.h"
#include "cli/store/group_report.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

typedef struct time_text {
    char text[32];
} time_text;

static time_text format_time(int64_t unix_ms)
{
    time_text result = {"never"};
    time_t seconds = unix_ms / 1000;
    struct tm parts;
    if (unix_ms && gmtime_r(&seconds, &parts))
        strftime(result.text, sizeof result.text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return result;
}

static const char *tier_name(hx_client_tier tier)
{
    return tier == HX_TIER_OBJECT   ? "object"
           : tier == HX_TIER_DEVICE ? "device"
           : tier == HX_TIER_DRAM   ? "dram"
                                    : "disk";
}

static json_t *hex_json(const void *bytes, size_t size)
{
    char *digits = malloc(2 * size + 1);
    if (digits)
        hx_hex_format(bytes, size, digits);
    json_t *text = json_string(digits);
    free(digits);
    return text;
}

static json_t *one_geometry_json(const hx_client_namespace *space)
{
    return json_pack("{sI sI sI so* ss}", "layers", (json_int_t)space->layers, "kv_heads", (json_int_t)space->kv_heads,
                     "head_dim", (json_int_t)space->head_dim, "latent_dim",
                     space->latent_dim ? json_integer((json_int_t)space->latent_dim) : NULL, "dtype", space->dtype);
}

json_t *hx_geometry_json(const hx_client_namespace *space)
{
    return hx_json_join(space->group_count ? hx_groups_summary_json(space) : one_geometry_json(space),
                        json_pack("{sI sI so}", "block_tokens", (json_int_t)space->block_tokens, "block_bytes",
                                  (json_int_t)space->block_bytes, "fingerprint",
                                  hex_json(space->fingerprint, sizeof space->fingerprint)));
}

static json_t *tokens_json(const hx_client_chain *chain)
{
    json_t *ids = json_array();
    for (size_t i = 0; i < chain->token_count; i++) {
        if (json_array_append_new(ids, json_integer(chain->tokens[i])) != 0) {
            json_decref(ids);
            return NULL;
        }
    }
    return json_pack("{so}", "token_ids", ids);
}

static json_t *summary_json(const hx_client_context *context)
{
    json_t *report = json_pack("{ss ss sI sI ss sI sI}", "name", context->name, "namespace", context->namespace_name,
                               "tokens", (json_int_t)context->tokens, "bytes", (json_int_t)context->bytes, "pin",
                               tier_name(context->pin), "created_unix_ms", (json_int_t)context->created_unix_ms,
                               "expires_unix_ms", (json_int_t)context->expires_unix_ms);
    if (!context->chain)
        return report;
    const hx_client_match *match = context->match;
    return hx_json_join(hx_json_join(report, hx_geometry_json(context->space)),
                        json_pack("{so sI s{sI sI sI sI sI}}", "salt_hex",
                                  hex_json(context->chain->salt, context->chain->salt_bytes), "cached_tokens",
                                  (json_int_t)match->matched_tokens, "cached_by_tier", "device",
                                  (json_int_t)match->device_tokens, "dram", (json_int_t)match->dram_tokens, "disk",
                                  (json_int_t)match->disk_tokens, "pool", (json_int_t)match->pool_tokens, "object",
                                  (json_int_t)match->object_tokens));
}

json_t *hx_context_json(const hx_client_context *context)
{
    return context->chain ? hx_json_join(summary_json(context), tokens_json(context->chain)) : summary_json(context);
}

void hx_context_print_line(const hx_client_context *context)
{
    printf("%s: %" PRIu64 " tokens and %s in %s, pinned to %s, expires %s\n", context->name, context->tokens,
           hx_size_format(context->bytes).text, context->namespace_name, tier_name(context->pin),
           format_time(context->expires_unix_ms).text);
}

static hx_status print_fields(const hx_client_context *context)
{
    json_t *report = summary_json(context);
    json_object_del(report, "created_unix_ms");
    json_object_del(report, "expires_unix_ms");
    HX_TRY(hx_output_fields(
        hx_json_join(report, json_pack("{ss ss}", "created", format_time(context->created_unix_ms).text, "expires",
                                       format_time(context->expires_unix_ms).text))));
    return hx_groups_print_table(context->space, NULL);
}

hx_status hx_context_show(const hx_remote *remote, const char *name)
{
    hx_client_context *context;
    HX_TRY(hx_client_get_context(remote->client, name, &context));
    uint64_t whole_tokens = context->tokens - context->tokens % context->space->block_tokens;
    if (context->match->matched_tokens < whole_tokens)
        hx_log(HX_LOG_WARNING,
               "the context '%s' has lost its blocks from token %" PRIu64 " on; put it again, or delete it", name,
               context->match->matched_tokens);
    hx_status status = HX_OK;
    if (hx_option_number(remote->options, HX_OPT_JSON))
        status = hx_output_json(hx_context_json(context));
    else
        status = print_fields(context);
    hx_client_context_free(context);
    return status;
}
