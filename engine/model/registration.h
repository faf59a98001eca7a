/* A model's namespace in a store. Any thread. */
#ifndef HX_ENGINE_MODEL_REGISTRATION_H
#define HX_ENGINE_MODEL_REGISTRATION_H

#include "kvstore/store.h"

typedef struct hx_model_name {
    char text[HX_MAX_NAME_BYTES + 1];
} hx_model_name;

/* The hub id, or the directory's name, in the characters that a namespace's name may have. */
hx_model_name hx_model_name_of(const char *model);
/* Finds or creates the namespace, for the spec's tenant. Where other weights or another dtype have the name already, it
 * gains "@" and the start of the spec's digest. */
hx_status hx_model_register(hx_store *store, hx_model_name name, const hx_namespace_spec *spec,
                            hx_namespace_info *info_out);

#endif
