/* A synchronous client for a helixkv server. Link with -lhelixkv; docs/rpc.md has an example.
 *
 * Any number of threads may share a client. No call keeps a pointer that it was given. After a failure,
 * hx_last_error() says why. A client does not survive fork().
 *
 * Structs may gain fields at their end, so each begins with its own size. Set that, and zero what you do not use:
 *
 *     hx_client_match match = {.struct_size = sizeof match};
 */
#ifndef HELIXKV_CLIENT_H
#define HELIXKV_CLIENT_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct hx_client hx_client;

typedef struct hx_client_options {
    size_t struct_size;
    uint32_t timeout_ms;  /* a call fails when the server makes no progress for this long; 0 is a minute */
    uint32_t deadline_ms; /* a call fails when it has taken this long in all; 0 is no limit */
    bool grpc_only;       /* never share memory with a server on this host */
} hx_client_options;

/* `address` is HOST:PORT or unix:PATH, and `options` may be NULL. The connection is made by the first call and again
 * whenever it was lost, so the server may start later; while it is away, calls fail with HX_UNAVAILABLE. */
HX_PUBLIC hx_status hx_client_connect(const char *address, const hx_client_options *options, hx_client **client_out);
/* After all calls have returned. Takes NULL. */
HX_PUBLIC void hx_client_close(hx_client *client);

/* ---- Namespaces. One is a kind of KV: a model and a geometry. */

typedef struct hx_client_namespace {
    size_t struct_size;
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t block_tokens;   /* 0 asks for 16 */
    const char *dtype;       /* "fp16", "bf16" or "fp32"; in a result, a constant */
    uint8_t fingerprint[32]; /* of the model; all zeros asks for one derived from the name */
    uint64_t block_bytes;    /* in results only */
    uint64_t blocks;         /* in results only: how many are cached */
} hx_client_namespace;

/* Repeating it is HX_OK; HX_EXISTS means that the name has another spec. */
HX_PUBLIC hx_status hx_client_create_namespace(hx_client *client, const char *name, const hx_client_namespace *spec);
HX_PUBLIC hx_status hx_client_get_namespace(hx_client *client, const char *name, hx_client_namespace *namespace_out);
HX_PUBLIC hx_status hx_client_delete_namespace(hx_client *client, const char *name);

/* A callback runs on the caller's thread, and its pointers are valid until it returns. Any result but HX_OK ends the
 * call, which returns that result. */
typedef hx_status hx_client_namespace_visitor(void *user, const char *name, const hx_client_namespace *info);
/* In order of name. */
HX_PUBLIC hx_status hx_client_list_namespaces(hx_client *client, hx_client_namespace_visitor *visit, void *user);

/* ---- Blocks. A block's bytes run [layer][kv head][K, then V][token][dim], little-endian. */

/* The whole blocks of a token list. Leftover tokens are ignored. */
typedef struct hx_client_chain {
    size_t struct_size;
    const char *namespace_name;
    const uint32_t *tokens;
    size_t token_count;
    const void *salt; /* chains with different salts share no block */
    size_t salt_bytes;
} hx_client_chain;

typedef struct hx_client_match {
    size_t struct_size;
    uint64_t matched_tokens;
    uint64_t device_tokens, dram_tokens, disk_tokens; /* the same tokens, by the fastest tier that holds them */
} hx_client_match;

/* The longest cached prefix. It promises nothing about a later get. */
HX_PUBLIC hx_status hx_client_lookup(hx_client *client, const hx_client_chain *chain, hx_client_match *match_out);

typedef struct hx_client_source {
    size_t struct_size;
    uint64_t total_bytes; /* of the chain's whole blocks, or the put is refused */
    /* Fills all of `bytes` with the blocks' bytes from `offset` on. Offsets come in order. */
    hx_status (*read)(void *user, uint64_t offset, void *bytes, size_t size);
    void *user;
    bool durable; /* succeed only once every block would survive a power cut */
} hx_client_source;

typedef struct hx_client_stored {
    size_t struct_size;
    uint64_t stored_tokens; /* the chain's cached prefix now; short of the chain where the server's budgets are */
    uint64_t new_tokens;    /* added by this put; the first write of a block wins */
} hx_client_stored;

HX_PUBLIC hx_status hx_client_put(hx_client *client, const hx_client_chain *chain, const hx_client_source *source,
                                  hx_client_stored *stored_out);

typedef struct hx_client_sink {
    size_t struct_size;
    /* Takes the blocks' bytes from `offset` on, cut anywhere. Offsets come in order. */
    hx_status (*write)(void *user, uint64_t offset, const void *bytes, size_t size);
    void *user;
} hx_client_sink;

/* Fetches the longest cached prefix. A miss is HX_OK with 0 tokens. After a failure, what was written is still exact,
 * but may end within a block. */
HX_PUBLIC hx_status hx_client_get(hx_client *client, const hx_client_chain *chain, const hx_client_sink *sink,
                                  uint64_t *matched_tokens_out);

/* Removes the chain's blocks from `first_block` on, durably. */
HX_PUBLIC hx_status hx_client_delete(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                                     uint64_t *deleted_blocks_out);

/* ---- Buffers. A server on this host copies straight into and out of one; with any other, the same calls use gRPC. */

typedef struct hx_client_buffer hx_client_buffer;

/* Allocates zeroed, page-aligned memory. That is slow, so keep the buffer; calls may share it at different offsets. */
HX_PUBLIC hx_status hx_client_buffer_create(hx_client *client, uint64_t size, hx_client_buffer **buffer_out);
HX_PUBLIC void *hx_client_buffer_bytes(const hx_client_buffer *buffer);
/* After its calls have ended, and before its client is closed. Takes NULL. */
HX_PUBLIC void hx_client_buffer_free(hx_client_buffer *buffer);

typedef struct hx_client_transfer {
    size_t struct_size;
    hx_client_buffer *buffer;
    uint64_t offset, size; /* in the buffer: exactly a put's bytes, or room for all that a get could match */
    bool durable;          /* a put succeeds only once every block would survive a power cut */
} hx_client_transfer;

typedef enum hx_client_path { HX_PATH_GRPC = 1, HX_PATH_LOCAL = 2 } hx_client_path;

typedef struct hx_client_result {
    size_t struct_size;
    uint64_t tokens;     /* that a get matched; after a put, the chain's cached prefix */
    uint64_t new_tokens; /* that a put added */
    uint64_t bytes;      /* of the matched tokens, or that a put sent */
    hx_client_path path; /* that the bytes took */
} hx_client_result;

HX_PUBLIC hx_status hx_client_put_from(hx_client *client, const hx_client_chain *chain,
                                       const hx_client_transfer *transfer, hx_client_result *result_out);
HX_PUBLIC hx_status hx_client_get_into(hx_client *client, const hx_client_chain *chain,
                                       const hx_client_transfer *transfer, hx_client_result *result_out);

/* ---- The server's counters and gauges */

typedef hx_status hx_client_metric_visitor(void *user, const char *name, uint64_t value);
HX_PUBLIC hx_status hx_client_stats(hx_client *client, hx_client_metric_visitor *visit, void *user);

#ifdef __cplusplus
}
#endif
#endif
