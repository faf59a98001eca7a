/* Reads a YAML file that is one flat map of keys to values, or to lists of them. Any thread. */
#ifndef HX_BASE_CONFIG_FILE_H
#define HX_BASE_CONFIG_FILE_H

#include "helixkv/status.h"

#include <stddef.h>

/* Both strings are valid only during the call. `item` counts a list's values from 1, and is 0 outside a list. */
typedef hx_status hx_config_visitor(void *context, const char *key, const char *value, size_t item);

/* Visits the entries in order. A failure, the visitor's too, is named with the file and line. An empty file is fine. */
hx_status hx_config_file_read(const char *path, hx_config_visitor *visit, void *context);

#endif
