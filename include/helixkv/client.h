/* A client for a helixkv server, or a store of its own. Link with -lhelixkv; docs/guides/clients.md has examples.
 *
 * Any number of threads may share a client. Only hx_client_start keeps pointers that it was given. After a failure,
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
    const char *token;    /* for a server that has tenants */
    /* PEM files, read by hx_client_connect. Any of them turns TLS on. */
    const char *tls_ca_file;                  /* who signs the server's certificate; NULL is the system's authorities */
    const char *tls_cert_file, *tls_key_file; /* the client's own, for mutual TLS */
    bool tls;
    /* Unless 0, a get never goes to the other members of the server's pool. If it does, the above apply to them too. */
    uint64_t relay_only;
    /* The connections that carry a large transfer, up to 16. 0 is several, unless the server is on loopback. */
    uint64_t stripes;
    /* Moves blocks over UCX with servers that have it on: "auto", or RDMA ports as in "mlx5_0:1,mlx5_1:1". NULL is off.
     * It cannot go with TLS. docs/guides/networks.md has the rest. */
    const char *ucx;
} hx_client_options;

/* `address` is HOST:PORT or unix:PATH, and `options` may be NULL. The connection is made by the first call and again
 * whenever it was lost, so the server may start later; while it is away, calls fail with HX_UNAVAILABLE. */
HX_PUBLIC hx_status hx_client_connect(const char *address, const hx_client_options *options, hx_client **client_out);
/* Opens a store in this process, which no other can reach, and gives a client of it. `settings` are the store's flags
 * of `helixkv serve`, and end with NULL: {"--dram=8GiB", "--data-dir", "/mnt/kv", NULL}. As there, variables and a
 * --config file give those that are left out. Of `options`, which may be NULL, only the timeout and the deadline apply.
 */
HX_PUBLIC hx_status hx_client_embed(const char *const *settings, const hx_client_options *options,
                                    hx_client **client_out);
/* After all calls have returned, and all operations and buffers have been freed. An embedded store first writes what it
 * has queued for the disk. Takes NULL. */
HX_PUBLIC void hx_client_close(hx_client *client);

/* ---- Namespaces. One is a kind of KV: a model and a geometry. */

/* The dtype of a namespace that has only `block_bytes`, for engines that key their blocks themselves. Its chains have
 * `keys`, and every count of tokens counts its blocks. */
#define HX_CLIENT_OPAQUE "opaque"

/* The dtype of a namespace with layer groups, for a model that mixes kinds of layer. docs/reference/groups.md explains
 * them. Wherever a call counts blocks outside a group, it counts that namespace's *steps* of `block_tokens`. */
#define HX_CLIENT_GROUPS "groups"
#define HX_CLIENT_MAX_GROUPS 32

/* Layers that share a kind of cache and a geometry. In a result, the texts are constants and no field is a default. */
typedef struct hx_client_group {
    const char *kind;  /* "full", "window" or "state" */
    const char *dtype; /* as a namespace's, or "bytes" */
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;       /* the values in a key, or in one head's whole state */
    uint32_t block_tokens;   /* 0 asks for the namespace's */
    uint32_t value_dim;      /* 0 asks for `head_dim`, in a group that has V */
    uint32_t latent_dim;     /* for MLA, which has one head and no V */
    uint32_t compress_ratio; /* the tokens that share one entry; 0 asks for 1 */
    uint32_t window_tokens;
    bool keys_only;
    bool chunked;         /* the window starts at the last multiple of its size, and does not slide */
    uint8_t reserved[14]; /* zero */
} hx_client_group;

typedef struct hx_client_namespace {
    size_t struct_size;
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t block_tokens;   /* 0 asks for 16 */
    const char *dtype;       /* "fp16", "bf16", "fp32" or "fp8"; in a result, a constant */
    uint8_t fingerprint[32]; /* of the model; all zeros asks for one derived from the name */
    uint64_t block_bytes;    /* in results, and to create an opaque namespace */
    uint64_t blocks;         /* in results only: how many are cached */
    uint64_t
        latent_dim; /* 0 for K and V. For MLA, how many of `head_dim` are the latent; see docs/reference/formats.md */
    /* In place of the geometry above. `block_tokens` is then their default, and in a result the step. `block_bytes` is
     * what the full ones take for a step. One full group that a geometry can describe reads back as that. */
    size_t group_count;
    hx_client_group groups[HX_CLIENT_MAX_GROUPS];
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

typedef struct hx_client_key {
    size_t size; /* 1 to 256 */
    const void *bytes;
} hx_client_key;

/* The whole blocks of a token list. Leftover tokens are ignored. */
typedef struct hx_client_chain {
    size_t struct_size;
    const char *namespace_name;
    const uint32_t *tokens;
    size_t token_count;
    const void *salt; /* chains with different salts share no block */
    size_t salt_bytes;
    /* Set by hx_client_get_context. A get then never comes short: it is HX_NOT_FOUND if the context has been deleted or
     * replaced, and HX_CORRUPT if it has lost blocks. */
    const char *context;
    /* In an opaque namespace, in place of the tokens: one for each block, and at most 65,536. */
    const hx_client_key *keys;
    size_t key_count;
} hx_client_chain;

typedef struct hx_client_match {
    size_t struct_size;
    uint64_t matched_tokens;
    uint64_t device_tokens, dram_tokens, disk_tokens; /* the same tokens, by the fastest tier that holds them */
    uint64_t pool_tokens;                             /* those that are elsewhere in the server's pool */
    uint64_t full_tokens;   /* how far the full groups alone reach, which is never short of the match */
    uint64_t object_tokens; /* of the matched tokens, those that only the server's bucket has */
} hx_client_match;

/* The longest cached prefix, or with groups the last resume point. It promises nothing about a later get. */
HX_PUBLIC hx_status hx_client_lookup(hx_client *client, const hx_client_chain *chain, hx_client_match *match_out);
/* Starts bringing cached blocks from disk into the server's DRAM, and does not wait for them. `blocks` of 0 is all from
 * the first on. The match is what is in memory or now on its way, by where it was. */
HX_PUBLIC hx_status hx_client_prefetch(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                                       uint64_t blocks, hx_client_match *match_out);

typedef struct hx_client_source {
    size_t struct_size;
    uint64_t total_bytes; /* of the chain's whole blocks, or the put is refused */
    /* Fills all of `bytes` with the blocks' bytes from `offset` on. Offsets come in order. */
    hx_status (*read)(void *user, uint64_t offset, void *bytes, size_t size);
    void *user;
    bool durable; /* succeed only once every block would survive a power cut */
    /* Unless 0, offsets may start again from 0, so that a put which the network has damaged can be sent again. */
    uint64_t rereadable;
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

/* Fetches the longest cached prefix, and resumes if the connection breaks. A miss is HX_OK with 0 tokens. After a
 * failure, what was written is still exact, but may end within a block. With groups, see `on_match` below. */
HX_PUBLIC hx_status hx_client_get(hx_client *client, const hx_client_chain *chain, const hx_client_sink *sink,
                                  uint64_t *matched_tokens_out);

/* Removes the chain's blocks from `first_block` on, durably. */
HX_PUBLIC hx_status hx_client_delete(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                                     uint64_t *deleted_blocks_out);
/* The same, and erases their bytes and tokens from the server's data files. */
HX_PUBLIC hx_status hx_client_purge(hx_client *client, const hx_client_chain *chain, uint64_t first_block,
                                    uint64_t *deleted_blocks_out);

/* ---- Named contexts: chains that are durable and never evicted. hx_client_put_from makes one. */

typedef enum hx_client_tier {
    HX_TIER_DISK = 1,
    HX_TIER_DRAM = 2,
    HX_TIER_DEVICE = 3,
    HX_TIER_OBJECT = 4
} hx_client_tier;

typedef struct hx_client_context {
    size_t struct_size;
    const char *name;
    const char *namespace_name;
    uint64_t tokens; /* leftover ones too */
    uint64_t bytes;  /* of its whole blocks, shared or not */
    hx_client_tier pin;
    int64_t created_unix_ms;
    int64_t expires_unix_ms; /* 0 is never */

    /* NULL in a list. */
    const hx_client_chain *chain;     /* its tokens and salt; pass it to any get */
    const hx_client_namespace *space; /* its geometry and fingerprint */
    const hx_client_match *match;     /* where its blocks are now */
} hx_client_context;

/* The result does not change if the name is given to other tokens later. */
HX_PUBLIC hx_status hx_client_get_context(hx_client *client, const char *name, hx_client_context **context_out);
/* Takes NULL. */
HX_PUBLIC void hx_client_context_free(hx_client_context *context);

typedef hx_status hx_client_context_visitor(void *user, const hx_client_context *context);
/* In order of name, from the first after `after`, which may be NULL. A `limit` of 0 is none. */
HX_PUBLIC hx_status hx_client_list_contexts(hx_client *client, const char *after, uint64_t limit,
                                            hx_client_context_visitor *visit, void *user);
/* Durably. NULL leaves a setting as it is. A TTL counts from now, and 0 is for ever. */
HX_PUBLIC hx_status hx_client_update_context(hx_client *client, const char *name, const hx_client_tier *pin,
                                             const uint64_t *ttl_ms);
/* Removes it and the blocks that no other named context uses, durably. With `purge`, as hx_client_purge. */
HX_PUBLIC hx_status hx_client_delete_context(hx_client *client, const char *name, bool purge,
                                             uint64_t *deleted_blocks_out);

/* ---- Buffers. A server on this host copies straight into and out of one; with any other, the same calls use gRPC. */

typedef struct hx_client_buffer hx_client_buffer;

/* Allocates zeroed, page-aligned memory. That is slow, so keep the buffer; calls may share it at different offsets. */
HX_PUBLIC hx_status hx_client_buffer_create(hx_client *client, uint64_t size, hx_client_buffer **buffer_out);
HX_PUBLIC void *hx_client_buffer_bytes(const hx_client_buffer *buffer);
/* After its calls have ended, and before its client is closed. Takes NULL. */
HX_PUBLIC void hx_client_buffer_free(hx_client_buffer *buffer);

/* A call that fails may leave the server still copying; until it has confirmed the cancel, or is dead, do not use those
 * bytes. HX_OK says that every failed call's bytes are yours again, and HX_BUSY that some are not yet. Only a stalled
 * server keeps them past the call's return, and meanwhile new calls on the buffer are HX_BUSY. Freeing it is safe. */
HX_PUBLIC hx_status hx_client_buffer_reclaim(hx_client_buffer *buffer, uint32_t timeout_ms);

/* ---- Transfers: gets and puts of any part of a chain */

/* Some of one group's bytes. Its layers and heads count within the group. */
typedef struct hx_client_group_part {
    uint32_t group;
    uint32_t first_layer, layers;
    uint32_t first_head, heads;
    uint64_t first_token; /* leaves out this group's blocks before here too */
} hx_client_group_part;

/* One group's share of a transfer. It runs [block][layer] in rows, or by layer [layer][block]. */
typedef struct hx_client_group_layout {
    uint64_t offset, bytes;
    uint64_t first_block, blocks; /* in the group's own blocks, from the chain's start */
    uint64_t row_bytes;           /* the chosen heads of one layer of one block */
    uint32_t first_layer, layers; /* numbered as for `on_layer` */
} hx_client_group_layout;

/* The bytes that it takes to resume at a position. A namespace without groups has one full group here. */
typedef struct hx_client_layout {
    size_t struct_size;
    uint64_t tokens;    /* the position, from the chain's start */
    uint64_t bytes;     /* exactly what a put takes */
    uint64_t max_bytes; /* room for a get, whose match may be any position up to this one */
    size_t group_count;
    hx_client_group_layout groups[HX_CLIENT_MAX_GROUPS]; /* by number; zero for those that were not chosen */
} hx_client_layout;

typedef struct hx_client_transfer {
    size_t struct_size;
    /* Set one of buffer, source and sink. */
    hx_client_buffer *buffer;
    uint64_t offset, size; /* in the buffer: exactly a put's bytes, or room for all that a get could match */
    const hx_client_source *source;
    const hx_client_sink *sink;

    /* A count of 0 is all from the first on. A block's bytes keep their order, less the other layers and heads. */
    uint64_t first_block, blocks; /* a put's must reach the chain's end */
    uint32_t first_layer, layers;
    uint32_t first_head, heads;

    /* For a put. */
    uint64_t write_id; /* not 0 for a put of some layers or heads; those with one id join into whole blocks */
    bool durable;      /* succeed only once every block would survive a power cut */

    /* For a get. By layer, the bytes run [layer][block], and each layer has room for every block that was asked for. */
    bool by_layer;
    /* Spreads it over this many connections, up to 16, unless it takes the local path. Callbacks then run on several
     * threads: a sink's at once and at any offsets, also past the match, and on_layer one at a time. */
    uint32_t connections;
    /* May be NULL. By layer, it is called in order as each is complete for `tokens`. If a block is lost meanwhile,
     * later layers have fewer. With groups, the layers are numbered through all of the namespace's groups in turn. */
    hx_status (*on_layer)(void *user, uint32_t layer, uint64_t tokens);
    void *user;

    /* For a put: makes the chain a named context, durably, and replaces any other of that name. With no buffer and no
     * source, it names blocks that are cached already. */
    const char *context;
    hx_client_tier pin; /* keeps the blocks there as well as on disk; 0 is the disk alone */
    uint64_t ttl_ms;    /* 0 is for ever */

    /* In place of the layers and heads above: the groups to move, in rising order. None is all of them, whole. */
    const hx_client_group_part *groups;
    size_t group_count;
    /* May be NULL. A get with groups calls it with its match, before a sink or `on_layer` gets anything.
     *
     * If a block is then lost, the get starts again and finds an earlier resume point. It calls this again, and all
     * that it gave before is void. After 8 tries it is a miss. Without this callback, a get that has already called
     * `on_layer`, or a sink that takes its bytes in order, ends with HX_UNAVAILABLE instead. */
    hx_status (*on_match)(void *user, const hx_client_layout *layout);
} hx_client_transfer;

/* Of the part of a chain of `tokens` that `part` chooses; NULL chooses all. It makes no call. `space` may be a result,
 * or what hx_client_create_namespace takes. */
HX_PUBLIC hx_status hx_client_layout_of(const hx_client_namespace *space, uint64_t tokens,
                                        const hx_client_transfer *part, hx_client_layout *layout_out);

/* With HX_PATH_DIRECT, some or all of the bytes came straight from their owners in a pool, over gRPC or UCX. Every call
 * on an embedded store is HX_PATH_EMBEDDED. */
typedef enum hx_client_path {
    HX_PATH_GRPC = 1,
    HX_PATH_LOCAL = 2,
    HX_PATH_DIRECT = 3,
    HX_PATH_EMBEDDED = 4,
    HX_PATH_UCX = 5
} hx_client_path;

typedef struct hx_client_result {
    size_t struct_size;
    uint64_t tokens;     /* matched, from first_block on; after a put, the chain's cached prefix */
    uint64_t new_tokens; /* that a put added */
    uint64_t bytes;      /* of the tokens that a get matched, or that a put sent */
    hx_client_path path; /* that they took */
    uint64_t device_tokens, dram_tokens, disk_tokens,
        pool_tokens;        /* of a lookup or a prefetch, as in hx_client_match */
    uint64_t full_tokens;   /* the same */
    uint64_t object_tokens; /* the same */
} hx_client_result;

HX_PUBLIC hx_status hx_client_put_from(hx_client *client, const hx_client_chain *chain,
                                       const hx_client_transfer *transfer, hx_client_result *result_out);
/* In a buffer, the room of the blocks that did not match may have been written to. */
HX_PUBLIC hx_status hx_client_get_into(hx_client *client, const hx_client_chain *chain,
                                       const hx_client_transfer *transfer, hx_client_result *result_out);

/* ---- Operations: the same calls in the background. A client runs 8 at a time, in order, and queues up to 1,024. */

typedef struct hx_client_op hx_client_op;
typedef enum hx_client_verb { HX_OP_GET = 1, HX_OP_PUT = 2, HX_OP_PREFETCH = 3, HX_OP_LOOKUP = 4 } hx_client_verb;

/* Never waits; a full queue is HX_BUSY. It copies the structs, the groups, the names, the tokens, the keys and the
 * salt, but the buffer and `user` pointers must last until the operation has ended. Callbacks run on the client's
 * threads. A prefetch takes only its blocks from `transfer` and a lookup nothing, so for those it may be NULL. */
HX_PUBLIC hx_status hx_client_start(hx_client *client, hx_client_verb verb, const hx_client_chain *chain,
                                    const hx_client_transfer *transfer, hx_client_op **op_out);
/* Whether it has ended, well or not. A timeout of 0 polls. */
HX_PUBLIC bool hx_client_op_wait(hx_client_op *op, uint32_t timeout_ms);
/* Whether a get has finished `layer`, or ended. If so, `*tokens_out` is how many have all their layers up to that one
 * in place, which is 0 after a failure. */
HX_PUBLIC bool hx_client_op_wait_layer(hx_client_op *op, uint32_t layer, uint32_t timeout_ms, uint64_t *tokens_out);
/* A descriptor for poll or epoll that is readable once it has ended. It belongs to the operation. */
HX_PUBLIC hx_status hx_client_op_fd(hx_client_op *op, int *fd_out);
/* Makes it end soon, with HX_CANCELLED unless it was done. Never waits. */
HX_PUBLIC void hx_client_op_cancel(hx_client_op *op);
/* Waits for its end, frees it and returns its status. Call it once for every operation. `result_out` may be NULL. */
HX_PUBLIC hx_status hx_client_op_finish(hx_client_op *op, hx_client_result *result_out);

/* ---- The server's counters and gauges */

typedef hx_status hx_client_metric_visitor(void *user, const char *name, uint64_t value);
HX_PUBLIC hx_status hx_client_stats(hx_client *client, hx_client_metric_visitor *visit, void *user);

#ifdef __cplusplus
}
#endif
#endif
