/* A context as a safetensors file, with a tensor for each plane of each layer; docs/reference/formats.md has the
 * format. Blocks pass through a window of fixed size, so a context of any length can. One thread at a time. */
#ifndef HX_CLI_STORE_KV_FILE_H
#define HX_CLI_STORE_KV_FILE_H

#include "engine/model/checkpoint/safetensors.h"
#include "helixkv/client.h"
#include "kvstore/store.h"

enum { HX_CHECKSUM_DIGITS = 32 };

typedef struct hx_kv_file {
    const char *path; /* the texts and the descriptor are borrowed */
    int fd;
    const char *name, *namespace_name; /* empty where a file has none */

    hx_namespace_spec spec; /* a fingerprint or block_tokens that a file lacks is zero */
    uint32_t *tokens;
    size_t token_count;
    uint8_t salt[HX_MAX_SALT_BYTES];
    size_t salt_bytes;
    uint64_t tensor_tokens; /* without groups: those that keys and values are there for */
    uint64_t *offsets;      /* of the tensors, by group, layer and then strip */
    uint64_t data_offset;   /* of a file that is written: where its header ends */
    const char *checksum;   /* or NULL */
    hx_safetensors *parsed; /* of a file that is read */
} hx_kv_file;

/* A *strip* is one plane of one head of one layer, or in fp8 that plane's scales: in a block it has that block's
 * entries, and in the file all that the context needs. A layer has a tensor for each of a head's strips. */
typedef struct hx_kv_strip {
    const char *name;
    hx_dtype dtype;
    uint32_t width; /* the values in an entry */
    size_t entry_bytes;
} hx_kv_strip;

/* How one layer group lies in a file. A namespace without groups has one. */
typedef struct hx_kv_group {
    hx_group shape;
    size_t strip_count;
    hx_kv_strip strips[4];
    size_t block_entries;
    uint64_t tensor_entries; /* of each head */
    size_t first_tensor;     /* in `offsets` */
} hx_kv_group;

hx_kv_group hx_kv_file_group(const hx_kv_file *file, uint32_t number);

/* ---- The header and the tokens, in kv_file_header.c */

/* Refuses a file whose parts are missing or disagree. It does not read the keys and values. Close it in any case. */
hx_status hx_kv_file_open(const char *path, hx_kv_file *file_out);
/* The same for a file that is to be written to `fd`, from a context that outlives it. */
hx_status hx_kv_file_plan(const char *path, int fd, const hx_client_context *context, hx_kv_file *file_out);
/* Last, as it holds the checksum. */
hx_status hx_kv_file_write_header(hx_kv_file *file, const char *checksum);
void hx_kv_file_close(hx_kv_file *file);

/* ---- The blocks, in interchange order. These need `spec.block_tokens`. */

typedef struct hx_kv_stream hx_kv_stream;

uint64_t hx_kv_file_bytes(const hx_kv_file *file);
hx_status hx_kv_stream_open(const hx_kv_file *file, hx_kv_stream **stream_out);
/* A source's and a sink's callbacks, whose `user` is the stream. Offsets come in order. */
hx_status hx_kv_stream_read(void *user, uint64_t offset, void *bytes, size_t size);
hx_status hx_kv_stream_write(void *user, uint64_t offset, const void *bytes, size_t size);
/* Of the whole context. Reads the blocks that have not passed yet. */
hx_status hx_kv_stream_checksum(hx_kv_stream *stream, char digits_out[HX_CHECKSUM_DIGITS + 1]);
/* Takes NULL. */
void hx_kv_stream_close(hx_kv_stream *stream);

#endif
