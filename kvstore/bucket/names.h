/* The named contexts that live in a bucket. These read the catalog as it is, so refresh it first for another server's
 * latest changes. A context that has expired, or whose delete is on its way, is hidden. Any thread. */
#ifndef HX_KVSTORE_BUCKET_NAMES_H
#define HX_KVSTORE_BUCKET_NAMES_H

#include "kvstore/bucket/bucket.h"
#include "kvstore/bucket/records.h"

/* Is told of a context, with the bucket's lock, and returns whether to go on. `bytes` are those of its blocks. */
typedef bool hx_context_visitor(void *context, const hx_naming_record *record, uint64_t bytes);

/* A tenant's, in order of name, from the first that comes after `after`. */
void hx_bucket_list_contexts(hx_bucket *bucket, const char *tenant, const char *after, hx_context_visitor *visit,
                             void *context);
/* The caller frees the record. HX_UNAVAILABLE if the log has yet to be read. */
hx_status hx_bucket_find_context(hx_bucket *bucket, const char *tenant, const char *name,
                                 hx_naming_record **record_out);
/* The same for any one that has expired. */
hx_status hx_bucket_find_expired(hx_bucket *bucket, hx_naming_record **record_out);

/* Refuses a context that would add this many bytes to those that are pinned, before they are sent. */
hx_status hx_bucket_check_room(hx_bucket *bucket, uint64_t added_bytes, size_t token_count);
/* Names blocks that the bucket has. `fixed` has the names, the times and `replaces`. */
hx_status hx_bucket_name(hx_bucket *bucket, hx_naming_record fixed, const hx_namespace_spec *spec,
                         const hx_chain_source *source, int64_t deadline_ns);
/* Removes the version that has this id, or with 0 any that was made before now. It is a delete, as hx_bucket_delete. */
hx_status hx_bucket_unname(hx_bucket *bucket, const char *tenant, const char *name, uint64_t id, bool deletes_blocks);

#endif
