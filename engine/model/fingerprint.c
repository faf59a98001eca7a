#include "engine/model/fingerprint.h"

#include "base/buffer.h"
#include "base/error.h"
#include "engine/model/checkpoint/checkpoint.h"
#include "engine/model/checkpoint/file_digest.h"
#include "engine/model/checkpoint/weight_files.h"
#include "engine/model/config/model_config.h"

#include <openssl/sha.h>
#include <stdlib.h>

static hx_status append_digest(const char *model_dir, const char *name, hx_buffer *message)
{
    hx_path path;
    hx_key digest;
    HX_TRY(hx_path_format(&path, "%s/%s", model_dir, name));
    HX_TRY(hx_file_digest_cached(path.text, &digest));
    return hx_buffer_append(message, digest.bytes, sizeof digest.bytes);
}

static hx_status build_message(const char *model_dir, hx_buffer *message)
{
    static const char label[] = "helixkv model 1";
    HX_TRY(hx_buffer_append(message, label, sizeof label));
    HX_TRY(append_digest(model_dir, "config.json", message));
    hx_file_name *names = NULL;
    size_t count = 0;
    hx_status status = hx_weight_files(model_dir, &names, &count);
    for (size_t i = 0; i < count && status == HX_OK; i++)
        status = append_digest(model_dir, names[i].text, message);
    free(names);
    return status;
}

hx_status hx_model_fingerprint(const char *model_dir, hx_key *fingerprint_out)
{
    hx_buffer message = {0};
    hx_status status = build_message(model_dir, &message);
    if (status == HX_OK && !SHA256(message.bytes, message.size, fingerprint_out->bytes))
        status = HX_OUT_OF_MEMORY();
    free(message.bytes);
    return status;
}

hx_status hx_model_namespace(const char *model_dir, hx_dtype kv_dtype, hx_namespace_spec *spec_out)
{
    hx_model_config config;
    HX_TRY(hx_model_config_read(model_dir, &config));
    hx_namespace_spec spec = {.layers = config.layers,
                              .kv_heads = config.kv_heads,
                              .head_dim = config.head_dim,
                              .block_tokens = HX_DEFAULT_BLOCK_TOKENS,
                              .dtype = kv_dtype,
                              .latent_dim = config.latent.dim};
    HX_TRY(hx_spec_check(&spec));
    /* Half-copied weights have a digest too, and would name a namespace that no engine ever uses. */
    hx_checkpoint *checkpoint = NULL;
    HX_TRY(hx_checkpoint_open(model_dir, &checkpoint));
    hx_checkpoint_close(checkpoint);
    HX_TRY(hx_model_fingerprint(model_dir, &spec.fingerprint));
    *spec_out = spec;
    return HX_OK;
}
