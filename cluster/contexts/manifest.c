#include "cluster/contexts/manifest.h"

#include "cluster/data/shard_placement.h"
#include "rpc/dataplane/convert.h"

#include <stdlib.h>

/* It must fit a message, beside a list of shards. */
enum { MAX_MANIFEST_BYTES = HX_MAX_MESSAGE_BYTES - (1 << 20) };

hx_status hx_manifest_pack_brief(const char *tenant, hx_context_info info, hx_span *bytes_out)
{
    Helixkv__V1__Context context = hx_context_message(&info);
    Helixkv__Internal__Manifest message = HELIXKV__INTERNAL__MANIFEST__INIT;
    message.tenant = (char *)tenant;
    message.context = &context;
    return hx_record_pack(&message.base, bytes_out);
}

hx_status hx_manifest_make(const hx_chain *chain, hx_context_info info, hx_manifest *manifest_out)
{
    Helixkv__V1__Chain tokens = HELIXKV__V1__CHAIN__INIT;
    tokens.token_ids = (uint32_t *)hx_chain_tokens(chain, &tokens.n_token_ids);
    tokens.salt.data = (uint8_t *)hx_chain_salt(chain, &tokens.salt.len);
    Helixkv__V1__Context context = hx_context_message(&info);
    hx_key digest = hx_spec_digest(hx_chain_spec(chain));
    Helixkv__Internal__Manifest message = HELIXKV__INTERNAL__MANIFEST__INIT;
    message.tenant = (char *)hx_chain_spec(chain)->tenant;
    message.context = &context;
    message.chain = &tokens;
    message.namespace_digest = (ProtobufCBinaryData){HX_KEY_BYTES, digest.bytes};
    hx_span forks = hx_chain_fork_steps(chain);
    message.fork_steps = (ProtobufCBinaryData){forks.size, (uint8_t *)forks.bytes};
    message.nonce = hx_record_draw_id(); /* so a key that has gone never comes back, and tells nothing of the tokens */
    hx_span bytes;
    HX_TRY(hx_record_pack(&message.base, &bytes));
    hx_key key = hx_record_digest(bytes);
    hx_status status = bytes.size > MAX_MANIFEST_BYTES
                           ? HX_FAIL(HX_INVALID, "a named context in a pool has at most 3.9 million tokens")
                           : hx_manifest_read(bytes, &key, manifest_out);
    free((void *)bytes.bytes);
    return status;
}

static void describe(hx_manifest *manifest)
{
    const Helixkv__V1__Context *context = manifest->message->context;
    hx_context_info *info = &manifest->info;
    *info = (hx_context_info){.tokens = context->tokens,
                              .bytes = context->size_bytes,
                              .pin = context->pin == HELIXKV__V1__TIER__TIER_DRAM ? HX_DRAM : HX_DISK,
                              .created_unix_ms = context->created_unix_ms,
                              .expires_unix_ms = context->expires_unix_ms};
    snprintf(info->name, sizeof info->name, "%s", context->name);
    snprintf(info->namespace_name, sizeof info->namespace_name, "%s", context->namespace_);
    snprintf(manifest->tenant, sizeof manifest->tenant, "%s", manifest->message->tenant);
}

hx_status hx_manifest_read(hx_span bytes, const hx_key *key, hx_manifest *manifest_out)
{
    hx_manifest manifest = {.key = hx_record_digest(bytes)};
    if (!key || hx_key_equal(key, &manifest.key))
        manifest.message = hx_record_unpack(&helixkv__internal__manifest__descriptor, bytes);
    const Helixkv__Internal__Manifest *message = manifest.message;
    if (!message || !message->context || (key && (!message->chain || message->namespace_digest.len != HX_KEY_BYTES))) {
        hx_manifest_free(&manifest);
        return HX_FAIL(HX_CORRUPT, "a named context's manifest is damaged");
    }
    uint8_t *copy = malloc(bytes.size + 1);
    if (!copy) {
        hx_manifest_free(&manifest);
        return HX_OUT_OF_MEMORY();
    }
    manifest.bytes = (hx_span){memcpy(copy, bytes.bytes, bytes.size), bytes.size};
    describe(&manifest);
    *manifest_out = manifest;
    return HX_OK;
}

void hx_manifest_free(hx_manifest *manifest)
{
    hx_message_free((ProtobufCMessage *)manifest->message);
    free((void *)manifest->bytes.bytes);
    *manifest = (hx_manifest){0};
}

hx_status hx_manifest_open(hx_store *store, const hx_manifest *manifest, hx_chain **chain_out)
{
    const Helixkv__V1__Chain *tokens = manifest->message->chain;
    hx_chain *chain;
    HX_TRY(hx_chain_create(store, manifest->tenant, manifest->info.namespace_name, tokens->token_ids,
                           tokens->n_token_ids, tokens->salt.data, tokens->salt.len, &chain));
    if (memcmp(hx_spec_digest(hx_chain_spec(chain)).bytes, manifest->message->namespace_digest.data, HX_KEY_BYTES) !=
        0) {
        hx_chain_free(chain);
        return HX_FAIL(HX_NOT_FOUND, "the namespace of the context '%s' has changed", manifest->info.name);
    }
    ProtobufCBinaryData forks = manifest->message->fork_steps;
    if (hx_chain_set_fork_steps(chain, (hx_span){forks.data, forks.len}) != HX_OK) {
        hx_chain_free(chain);
        return HX_OUT_OF_MEMORY();
    }
    hx_chain_use_remote(chain, true);
    *chain_out = chain;
    return HX_OK;
}
