/* Reads a YAML file that is a map of keys to values, to lists of them, or to lists of maps. Any thread. */
#ifndef HX_BASE_OPTIONS_CONFIG_FILE_H
#define HX_BASE_OPTIONS_CONFIG_FILE_H

#include "helixkv/status.h"

#include <stddef.h>

/* Both strings are valid only during the call. `item` counts a list's values from 1, and is 0 outside a list. */
typedef hx_status hx_config_visitor(void *context, const char *key, const char *value, size_t item);

/* Visits the entries in order. A failure, the visitor's too, is named with the file and line. An empty file is fine. */
hx_status hx_config_file_read(const char *path, hx_config_visitor *visit, void *context);

/* The same, for text in memory. `name` stands for the file in errors. */
hx_status hx_config_text_read(const char *name, const char *text, hx_config_visitor *visit, void *context);

/* One kind of map. */
typedef struct hx_config_map {
    /* Like "a, b, c", or NULL for any. Each may appear once, and another is refused without being quoted. */
    const char *keys;
    hx_config_visitor *visit;
    hx_status (*end)(void *context); /* of a listed map; a failure is named with its first line */
    const char *list_key;            /* if set, the key whose value is a list of `listed` maps */
    const struct hx_config_map *listed;
} hx_config_map;

/* The same, for a file that is not flat. */
hx_status hx_config_file_read_map(const char *path, const hx_config_map *map, void *context);
/* The same, for bytes in memory that a NUL follows. */
hx_status hx_config_bytes_read(const char *name, const char *bytes, size_t size, const hx_config_map *map,
                               void *context);

#endif
