/* One model's folder in the Hugging Face cache, laid out and locked as huggingface_hub does it:
 *   blobs/ETAG                a file's bytes
 *   snapshots/COMMIT/NAME     a link to its blob
 *   .no_exist/COMMIT/NAME     an empty file, where the commit has no such file
 *   refs/main                 the commit in use
 * Any number of processes may fill one folder at once. */
#ifndef HX_ENGINE_HUB_HUB_CACHE_H
#define HX_ENGINE_HUB_HUB_CACHE_H

#include "engine/hub/hub_client.h"

typedef struct hx_hub_cache {
    hx_path folder, locks;
} hx_hub_cache;

/* Creates nothing. */
hx_status hx_hub_cache_locate(const char *cache_root, const char *model, hx_hub_cache *cache_out);
hx_status hx_hub_cache_snapshot(const hx_hub_cache *cache, const char *commit, hx_path *snapshot_out);

/* False if the cache has no valid refs/main. */
bool hx_hub_cache_get_main(const hx_hub_cache *cache, char commit_out[HX_COMMIT_DIGITS + 1]);
hx_status hx_hub_cache_set_main(const hx_hub_cache *cache, const char *commit);

bool hx_hub_cache_knows_absent(const hx_hub_cache *cache, const char *commit, const char *name);
/* It only saves asking again, so it fails silently. */
void hx_hub_cache_note_absent(const hx_hub_cache *cache, const char *commit, const char *name);

/* Puts the file into its commit's snapshot, downloading what its blob lacks. */
hx_status hx_hub_cache_add(const hx_hub_cache *cache, hx_hub_client *client, const char *name, const hx_hub_file *file);

#endif
