/* Asks a Hugging Face hub about files and downloads them, with retries. Knows nothing of the cache. One thread at a
 * time. */
#ifndef HX_ENGINE_HUB_HUB_CLIENT_H
#define HX_ENGINE_HUB_HUB_CLIENT_H

#include "engine/hub/hub_settings.h"

enum { HX_COMMIT_DIGITS = 40, HX_ETAG_BYTES = 128 };

typedef struct hx_hub_client hx_hub_client;

typedef struct hx_hub_file {
    bool exists;
    char commit[HX_COMMIT_DIGITS + 1]; /* hexadecimal; may be empty if the file does not exist */
    char etag[HX_ETAG_BYTES];          /* safe as a file name */
    uint64_t size;
} hx_hub_file;

/* Borrows `settings` and `model`, a hub id. */
hx_status hx_hub_client_open(const hx_hub_settings *settings, const char *model, hx_hub_client **client_out);
void hx_hub_client_close(hx_hub_client *client);

/* `revision` is a branch or a commit. */
hx_status hx_hub_client_describe(hx_hub_client *client, const char *revision, const char *name, hx_hub_file *file_out);

/* Makes `fd`, which holds the first `held_bytes` of the file, hold all of it. What came before a failure stays. */
hx_status hx_hub_client_download(hx_hub_client *client, const char *name, const hx_hub_file *file, int fd,
                                 const char *path, uint64_t held_bytes);

#endif
