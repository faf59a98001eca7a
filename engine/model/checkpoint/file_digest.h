/* SHA-256 of whole files, with progress. Any thread. */
#ifndef HX_ENGINE_MODEL_CHECKPOINT_FILE_DIGEST_H
#define HX_ENGINE_MODEL_CHECKPOINT_FILE_DIGEST_H

#include "kvstore/schema/spec.h"

/* Reads the first `size` bytes of `fd`. `name` is for errors and progress. */
hx_status hx_file_digest(int fd, const char *name, uint64_t size, hx_key *digest_out);

/* Remembers the digests of large files between runs, and reads a file again only if it may have changed. */
hx_status hx_file_digest_cached(const char *path, hx_key *digest_out);

#endif
