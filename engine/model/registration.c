#include "engine/model/registration.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/hex.h"

#include <ctype.h>
#include <stdlib.h>

enum { SUFFIX_DIGEST_BYTES = 4, SUFFIX_LENGTH = 1 + 2 * SUFFIX_DIGEST_BYTES, CREATE_MS = 60 * 1000 };

hx_model_name hx_model_name_of(const char *model)
{
    hx_path directory;
    hx_model_name name;
    const char *own = realpath(model, directory.text) ? strrchr(directory.text, '/') + 1 : model;
    snprintf(name.text, sizeof name.text, "%.*s", HX_MAX_NAME_BYTES - SUFFIX_LENGTH, *own ? own : "model");
    for (char *c = name.text; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("._-/", *c))
            *c = '_';
    return name;
}

/* Looks first, as creating waits for the disk even where nothing changes. */
static hx_status claim(hx_store *store, const char *name, const hx_namespace_spec *spec, hx_namespace_info *info_out)
{
    hx_key digest = hx_spec_digest(spec);
    if (hx_store_get_namespace(store, spec->tenant, name, info_out) != HX_OK) {
        HX_TRY(hx_store_create_namespace(store, name, spec, hx_deadline_in_ms(CREATE_MS)));
        HX_TRY(hx_store_get_namespace(store, spec->tenant, name, info_out));
    }
    if (!hx_key_equal(&info_out->digest, &digest))
        return HX_FAIL(HX_EXISTS, "the namespace '%s' is not this model's; delete it", name);
    return HX_OK;
}

hx_status hx_model_register(hx_store *store, hx_model_name name, const hx_namespace_spec *spec,
                            hx_namespace_info *info_out)
{
    hx_status status = claim(store, name.text, spec, info_out);
    if (status != HX_EXISTS)
        return status;
    char *suffix = name.text + strlen(name.text);
    hx_key digest = hx_spec_digest(spec);
    *suffix = '@';
    hx_hex_format(digest.bytes, SUFFIX_DIGEST_BYTES, suffix + 1);
    return claim(store, name.text, spec, info_out);
}
