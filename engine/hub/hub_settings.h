/* The environment variables that Hugging Face's tools share, read in one place. Any thread. */
#ifndef HX_ENGINE_HUB_HUB_SETTINGS_H
#define HX_ENGINE_HUB_HUB_SETTINGS_H

#include "base/file.h"

#include <stdbool.h>

typedef struct hx_hub_settings {
    hx_path cache;
    bool offline;
    hx_path endpoint; /* with no slash at its end */
    char token[1024]; /* may be empty */
    /* These two may be NULL, and belong to the environment. */
    const char *ca_file, *ca_folder;
    int64_t answer_timeout_ms; /* for a file's metadata */
    int64_t stall_timeout_ms;  /* between a file's bytes */
} hx_hub_settings;

hx_status hx_hub_settings_read(hx_hub_settings *settings_out);

#endif
