#include "cli/model_namespace.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/hex.h"
#include "engine/fingerprint.h"
#include "engine/hub.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUFFIX_DIGEST_BYTES = 4, SUFFIX_LENGTH = 1 + 2 * SUFFIX_DIGEST_BYTES, CREATE_MS = 60 * 1000 };

hx_status hx_model_namespace_spec(const hx_options *options, hx_namespace_spec *spec_out)
{
    hx_path model_dir;
    HX_TRY(hx_hub_resolve(hx_option_text(options, HX_OPT_MODEL), HX_ALL_MODEL_FILES, &model_dir));
    return hx_model_namespace(model_dir.text, (hx_dtype)hx_option_number(options, HX_OPT_KV_DTYPE), spec_out);
}

static void name_after(const char *model, char name_out[HX_MAX_NAME_BYTES + 1])
{
    hx_path directory;
    const char *name = realpath(model, directory.text) ? strrchr(directory.text, '/') + 1 : model;
    snprintf(name_out, HX_MAX_NAME_BYTES + 1, "%.*s", HX_MAX_NAME_BYTES - SUFFIX_LENGTH, *name ? name : "model");
    for (char *c = name_out; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("._-/", *c))
            *c = '_';
}

hx_status hx_model_namespace_register(hx_store *store, const char *model, const hx_namespace_spec *spec,
                                      hx_namespace_info *info_out)
{
    char name[HX_MAX_NAME_BYTES + 1];
    name_after(model, name);
    hx_status status = hx_store_create_namespace(store, name, spec, hx_deadline_in_ms(CREATE_MS));
    if (status == HX_EXISTS) {
        char *suffix = name + strlen(name);
        hx_key digest = hx_spec_digest(spec);
        *suffix = '@';
        hx_hex_format(digest.bytes, SUFFIX_DIGEST_BYTES, suffix + 1);
        status = hx_store_create_namespace(store, name, spec, hx_deadline_in_ms(CREATE_MS));
    }
    return status == HX_OK ? hx_store_get_namespace(store, name, info_out) : status;
}
