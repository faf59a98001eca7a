/* A named context on disk: one file, named by a digest, that a rename replaces whole. docs/reference/formats.md gives
 * the bytes. Needs no lock. */
#ifndef HX_KVSTORE_CONTEXT_CONTEXT_FILE_H
#define HX_KVSTORE_CONTEXT_CONTEXT_FILE_H

#include "base/file.h"
#include "kvstore/schema/spec.h"

#include <assert.h>

/* The tokens follow, then the salt, and then a checksum of it all. Texts are padded with NULs. */
typedef struct hx_context_record {
    char magic[8];
    uint64_t token_count;
    int64_t created_unix_ms, expires_unix_ms;
    uint32_t pin, salt_bytes;
    hx_key namespace_digest;
    char tenant[HX_MAX_TENANT_BYTES + 1];
    char name[HX_MAX_NAME_BYTES + 4];
    char namespace_name[HX_MAX_NAME_BYTES + 4];
    uint32_t tokens[];
} hx_context_record;
static_assert(sizeof(hx_context_record) == 400, "a stored layout");

/* `dir` is the directory of all contexts. */
hx_status hx_context_file_path(const char *dir, const char *tenant, const char *name, hx_path *path_out);
size_t hx_context_file_bytes(const hx_context_record *record);
/* Durable once its directory has been synced. `record` is only the fixed part. */
hx_status hx_context_file_write(const char *path, const hx_context_record *record, const uint32_t *tokens,
                                const void *salt);
/* The caller frees the record. */
hx_status hx_context_file_read(const char *path, hx_context_record **record_out);
/* Durable on return, and no error if it is missing. With `purge` its bytes are overwritten too. */
hx_status hx_context_file_remove(const char *path, bool purge);

#endif
