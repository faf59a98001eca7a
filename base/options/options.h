/* Every option of the helixkv command, from one table. `--data-dir` is also the variable HELIXKV_DATA_DIR and the key
 * `data-dir` (or `data_dir`) of the YAML file that --config names. Parse on one thread; then any thread may read. */
#ifndef HX_BASE_OPTIONS_OPTIONS_H
#define HX_BASE_OPTIONS_OPTIONS_H

#include "helixkv/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum hx_option {
    HX_OPT_NONE, /* ends a list */
    HX_OPT_CONFIG,
    HX_OPT_JSON,
    HX_OPT_LOG_LEVEL,

    HX_OPT_DATA_DIR,
    HX_OPT_DEVICE_MEM,
    HX_OPT_DRAM,
    HX_OPT_DISK,
    HX_OPT_WRITE_BUDGET,
    HX_OPT_MAX_BLOCKS,
    HX_OPT_OBJECT_URL,
    HX_OPT_OBJECT_BUDGET,
    HX_OPT_OBJECT_TIMEOUT,
    HX_OPT_OBJECT_COMPRESSION,
    HX_OPT_REBUILD_INDEX,
    HX_OPT_YES,
    HX_OPT_IO,
    HX_OPT_POLICY,
    HX_OPT_RECORD_TRACE,
    HX_OPT_CAPACITY,
    HX_OPT_EVERY_BLOCK,
    HX_OPT_CAPACITY_BLOCKS,
    HX_OPT_TRACE_BLOCK_TOKENS,
    HX_OPT_TRACE_TIME_UNIT,
    HX_OPT_REPLICAS,
    HX_OPT_REPORT,

    HX_OPT_MODEL,
    HX_OPT_DEVICE,
    HX_OPT_THREADS,
    HX_OPT_KVP,
    HX_OPT_TPA,
    HX_OPT_EP,
    HX_OPT_HOP_B,
    HX_OPT_TRACE,
    HX_OPT_KV_DTYPE,
    HX_OPT_PREFILL_CHUNK,
    HX_OPT_MAX_BATCH,
    HX_OPT_MAX_QUEUE,
    HX_OPT_SERVED_MODEL_NAME,
    HX_OPT_CHAT_TEMPLATE,
    HX_OPT_CPU_KERNELS,
    HX_OPT_ATTEND_IN_DRAM,
    HX_OPT_PROCESS_TIMEOUT,

    HX_OPT_PROMPT,
    HX_OPT_PROMPT_FILE,
    HX_OPT_PROMPT_IDS,
    HX_OPT_MAX_TOKENS,
    HX_OPT_IGNORE_EOS,
    HX_OPT_LOGITS,
    HX_OPT_SALT,
    HX_OPT_DOCUMENT,

    HX_OPT_HARDWARE,
    HX_OPT_GPUS,
    HX_OPT_CONTEXT,
    HX_OPT_MAX_LATENCY,
    HX_OPT_PRECISION,
    HX_OPT_NETWORK,
    HX_OPT_BATCH,
    HX_OPT_NODES,
    HX_OPT_HIT_RATE,
    HX_OPT_REQUEST_RATE,
    HX_OPT_ROUTING,
    HX_OPT_POOL,
    HX_OPT_PREFILL_EFFICIENCY,
    HX_OPT_BENCH,
    HX_OPT_PRICES,

    HX_OPT_LISTEN,
    HX_OPT_SOCKET_ACCESS,
    HX_OPT_LOCAL_SOCKET,
    HX_OPT_HTTP,
    HX_OPT_TENANTS,
    HX_OPT_TLS_CERT,
    HX_OPT_TLS_KEY,
    HX_OPT_TLS_CLIENT_CA,
    HX_OPT_ALLOW_UNAUTHENTICATED,
    HX_OPT_ALLOW_PLAINTEXT,
    HX_OPT_STALL_TIMEOUT,
    HX_OPT_STRIPES,
    HX_OPT_UCX,
    HX_OPT_ETCD,
    HX_OPT_ADVERTISE,
    HX_OPT_POOL_SECRET_FILE,
    HX_OPT_PEER_TIMEOUT,
    HX_OPT_REPAIR_BANDWIDTH,
    HX_OPT_ETCD_CA,
    HX_OPT_ETCD_CERT,
    HX_OPT_ETCD_KEY,
    HX_OPT_ETCD_USER,
    HX_OPT_ETCD_PASSWORD_FILE,
    HX_OPT_EVENTS,
    HX_OPT_EVENTS_LISTEN,
    HX_OPT_EVENTS_CONNECT,
    HX_OPT_EVENTS_TOPIC,

    HX_OPT_PATH,
    HX_OPT_WORKLOAD,
    HX_OPT_BLOCK_SIZE,
    HX_OPT_TOTAL,
    HX_OPT_CLIENTS,

    HX_OPT_SERVER,
    HX_OPT_TOKEN,
    HX_OPT_TOKEN_FILE,
    HX_OPT_TLS,
    HX_OPT_TLS_CA,
    HX_OPT_TLS_CLIENT_CERT,
    HX_OPT_TLS_CLIENT_KEY,
    HX_OPT_TIMEOUT,
    HX_OPT_NAMESPACE,
    HX_OPT_LAYERS,
    HX_OPT_KV_HEADS,
    HX_OPT_HEAD_DIM,
    HX_OPT_LATENT_DIM,
    HX_OPT_DTYPE,
    HX_OPT_BLOCK_TOKENS,
    HX_OPT_GROUPS,
    HX_OPT_TOKENS,
    HX_OPT_DATA,
    HX_OPT_DURABLE,
    HX_OPT_OUT,
    HX_OPT_BLOCK_RANGE,
    HX_OPT_GROUP_RANGE,
    HX_OPT_LAYER_RANGE,
    HX_OPT_HEAD_RANGE,
    HX_OPT_WRITE_ID,
    HX_OPT_BY_LAYER,
    HX_OPT_CONNECTIONS,
    HX_OPT_GRPC_ONLY,
    HX_OPT_RELAY_ONLY,
    HX_OPT_FIRST_BLOCK,
    HX_OPT_PURGE,

    HX_OPT_NAME,
    HX_OPT_CHAT,
    HX_OPT_PIN,
    HX_OPT_TTL,
    HX_OPT_AFTER,
    HX_OPT_LIMIT,
    HX_OPTION_COUNT
} hx_option;

/* Groups, for a command's list. */
#define HX_COMMON_OPTIONS HX_OPT_CONFIG, HX_OPT_JSON, HX_OPT_LOG_LEVEL
#define HX_STORE_OPTIONS                                                                                               \
    HX_OPT_DATA_DIR, HX_OPT_DEVICE_MEM, HX_OPT_DRAM, HX_OPT_DISK, HX_OPT_WRITE_BUDGET, HX_OPT_MAX_BLOCKS, HX_OPT_IO,   \
        HX_OPT_POLICY
#define HX_ENGINE_OPTIONS                                                                                              \
    HX_OPT_MODEL, HX_OPT_DEVICE, HX_OPT_THREADS, HX_OPT_KVP, HX_OPT_TPA, HX_OPT_EP, HX_OPT_KV_DTYPE,                   \
        HX_OPT_PREFILL_CHUNK, HX_OPT_HOP_B, HX_OPT_TRACE, HX_OPT_CPU_KERNELS, HX_OPT_ATTEND_IN_DRAM
#define HX_TRANSPORT_OPTIONS HX_OPT_STRIPES, HX_OPT_UCX
#define HX_CLIENT_OPTIONS                                                                                              \
    HX_OPT_SERVER, HX_OPT_TOKEN, HX_OPT_TOKEN_FILE, HX_OPT_TLS, HX_OPT_TLS_CA, HX_OPT_TLS_CLIENT_CERT,                 \
        HX_OPT_TLS_CLIENT_KEY, HX_OPT_TIMEOUT

/* Each comment says what hx_option_number gives. */
typedef enum hx_option_type {
    HX_TYPE_TEXT,     /* 0 */
    HX_TYPE_PATH,     /* 0; the text is never empty, and has a leading ~/ expanded */
    HX_TYPE_PATHS,    /* how many: a repeated flag, a YAML list, or a variable with colons between them */
    HX_TYPE_SWITCH,   /* 0 or 1 */
    HX_TYPE_COUNT,    /* from `least` to `most` */
    HX_TYPE_SIZE,     /* bytes */
    HX_TYPE_DURATION, /* milliseconds */
    HX_TYPE_CHOICE,   /* the word's place in the placeholder "a|b|c", from 0 */
    HX_TYPE_DTYPE     /* an hx_dtype */
} hx_option_type;

typedef struct hx_option_spec {
    const char *name;
    hx_option_type type;
    const char *placeholder;  /* NULL for a switch */
    const char *default_text; /* NULL where there is none, or the command works it out */
    const char *help;
    uint32_t least, most;
} hx_option_spec;

extern const hx_option_spec hx_option_table[HX_OPTION_COUNT];

/* A later source beats an earlier one. */
typedef enum hx_option_source { HX_FROM_DEFAULT, HX_FROM_FILE, HX_FROM_VARIABLE, HX_FROM_FLAG } hx_option_source;

typedef struct hx_option_value {
    hx_option_source source;
    char *text; /* several follow each other, each with its NUL */
    uint64_t number;
} hx_option_value;

typedef struct hx_options {
    hx_option_value values[HX_OPTION_COUNT];
    const char *operand; /* the one argument that is no flag, or NULL; borrowed from `arguments` */
    bool help;           /* --help was among the flags, and nothing else was read */
} hx_options;

/* Reads flags, then variables, then the file. `accepted` ends with HX_OPT_NONE: any other flag is an error, while any
 * other option's variable or key is left for the command that takes it. After success, call hx_options_free. */
hx_status hx_options_parse(const hx_option *accepted, char *const *arguments, size_t argument_count,
                           hx_options *options_out);
void hx_options_free(hx_options *options);

/* Whether the user set it, in any of the three ways. */
static inline bool hx_option_given(const hx_options *options, hx_option option)
{
    return options->values[option].source != HX_FROM_DEFAULT;
}

/* NULL without a value or a default. Lives as long as `options`. */
static inline const char *hx_option_text(const hx_options *options, hx_option option)
{
    return options->values[option].text;
}

/* One of the hx_option_number values of an HX_TYPE_PATHS option. */
const char *hx_option_item(const hx_options *options, hx_option option, size_t index);

/* 0 without a value or a default. */
static inline uint64_t hx_option_number(const hx_options *options, hx_option option)
{
    return options->values[option].number;
}

/* Of alternatives that end with HX_OPT_NONE, the one from the strongest source. None, or a tie, is HX_INVALID. */
hx_status hx_options_one_of(const hx_options *options, const hx_option *alternatives, hx_option *chosen_out);

#endif
