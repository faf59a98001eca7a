/* The boundary between libhelixkv and libhelixkv_store.so, which holds the store and all that it links to. A program
 * loads that only when it embeds a store, and never unloads it. Any thread. */
#ifndef HX_CLIENT_STORE_MODULE_H
#define HX_CLIENT_STORE_MODULE_H

#include "rpc/transport/call.h"

#define HX_STORE_MODULE_FILE "libhelixkv_store.so"
#define HX_STORE_MODULE_SYMBOL "hx_store_module_entry"

typedef struct hx_embedded_store hx_embedded_store;

typedef struct hx_store_module {
    const char *version; /* these two stay first */
    size_t interface_bytes;
    /* As hx_client_embed and hx_client_close. */
    hx_status (*open)(const char *const *settings, hx_embedded_store **store_out);
    void (*close)(hx_embedded_store *store);
    /* As hx_in_process_call_start. */
    hx_status (*start_call)(hx_embedded_store *store, const char *method, int64_t deadline_ns, int64_t stall_ms,
                            hx_call **call_out);
    /* Where the above leave their error text. */
    const char *(*last_error)(void);
} hx_store_module;

/* Tells most builds of one version apart. */
#define HX_STORE_INTERFACE_BYTES (sizeof(hx_store_module) + sizeof(hx_call) + sizeof(hx_call_ops))

hx_status hx_store_module_load(const hx_store_module **module_out);

#endif
