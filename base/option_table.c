/* The name, type, default and help of every option. */
#include "base/options.h"

#define ANY UINT32_MAX
#define DEFAULT_ADDRESS "127.0.0.1:7470"
enum { MAX_RANKS = 64, MAX_SECONDS = 86400 };

/* Rows without a range leave it out. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

const hx_option_spec hx_option_table[HX_OPTION_COUNT] = {
    [HX_OPT_CONFIG] = {"config", HX_TYPE_PATH, "FILE", NULL, "YAML file of options"},
    [HX_OPT_JSON] = {"json", HX_TYPE_SWITCH, NULL, NULL, "print one JSON object on standard output"},
    [HX_OPT_LOG_LEVEL] = {"log-level", HX_TYPE_CHOICE, "error|warning|info|debug", "info", "least urgent line to log"},

    [HX_OPT_DATA_DIR] = {"data-dir", HX_TYPE_PATHS, "DIR", NULL,
                         "where the disk tier lives; repeat it to stripe (default: ~/.cache/helixkv/data)"},
    [HX_OPT_DEVICE_MEM] = {"device-mem", HX_TYPE_SIZE, "SIZE", NULL,
                           "KV budget on each device (default: what generate needs; 0 for serve)"},
    [HX_OPT_DRAM] = {"dram", HX_TYPE_SIZE, "SIZE", NULL,
                     "DRAM budget; 0 is off (default: a quarter of the host; 0 for generate)"},
    [HX_OPT_DISK] = {"disk", HX_TYPE_SIZE, "SIZE", NULL,
                     "disk budget; 0 is off (default: as last time, or a share of free space)"},
    [HX_OPT_WRITE_BUDGET] = {"write-budget", HX_TYPE_SIZE, "SIZE", NULL,
                             "most to write to disk in any 24 hours; 0 is no limit (the default)"},
    [HX_OPT_IO] = {"io", HX_TYPE_CHOICE, "auto|threads", "auto", "io_uring where it works, or always a thread pool"},
    [HX_OPT_POLICY] = {"policy", HX_TYPE_CHOICE, "learned|lru", "learned", "evict by the chance of reuse, or by age"},
    [HX_OPT_RECORD_TRACE] = {"record-trace", HX_TYPE_PATH, "FILE", NULL,
                             "append the requests to a trace for replay; it holds no tokens"},
    [HX_OPT_CAPACITY_BLOCKS] = {"capacity-blocks", HX_TYPE_COUNT, "N", NULL,
                                "the cache's size, in blocks of 512 tokens", 0, ANY},

    [HX_OPT_MODEL] = {"model", HX_TYPE_PATH, "HUB_ID|DIR", NULL, "Hugging Face model id, or a directory"},
    [HX_OPT_DEVICE] = {"device", HX_TYPE_CHOICE, "auto|cpu|cuda", "auto", "where the model runs"},
    [HX_OPT_THREADS] = {"threads", HX_TYPE_COUNT, "N", NULL, "CPU threads over all ranks (default: one a core)", 1,
                        1024},
    [HX_OPT_KVP] = {"kvp", HX_TYPE_COUNT, "N", "1", "ranks that split a sequence's KV blocks", 1, MAX_RANKS},
    [HX_OPT_TPA] = {"tpa", HX_TYPE_COUNT, "N", "1", "ranks that split the KV heads", 1, MAX_RANKS},
    [HX_OPT_EP] = {"ep", HX_TYPE_COUNT, "N", "1", "groups of ranks that split the experts", 1, MAX_RANKS},
    [HX_OPT_KV_DTYPE] = {"kv-dtype", HX_TYPE_DTYPE, "fp16|bf16", "fp16", "format of the model's keys and values"},
    [HX_OPT_PREFILL_CHUNK] = {"prefill-chunk", HX_TYPE_COUNT, "N", "256", "prompt tokens computed in one step", 1,
                              65536},
    [HX_OPT_CPU_KERNELS] = {"cpu-kernels", HX_TYPE_CHOICE, "auto|avx512|avx2|neon|scalar", "auto",
                            "instruction set of the CPU back end"},
    [HX_OPT_ATTEND_IN_DRAM] = {"attend-in-dram", HX_TYPE_SWITCH, NULL, NULL,
                               "read cached blocks from DRAM in place, over a coherent host link"},

    [HX_OPT_PROMPT] = {"prompt", HX_TYPE_TEXT, "TEXT", NULL, "the prompt"},
    [HX_OPT_PROMPT_FILE] = {"prompt-file", HX_TYPE_PATH, "FILE", NULL, "the prompt, as a UTF-8 file"},
    [HX_OPT_PROMPT_IDS] = {"prompt-ids", HX_TYPE_PATH, "FILE", NULL, "the prompt, as a JSON array of token ids"},
    [HX_OPT_MAX_TOKENS] = {"max-tokens", HX_TYPE_COUNT, "N", "64", "most tokens to generate", 1, 1 << 24},
    [HX_OPT_IGNORE_EOS] = {"ignore-eos", HX_TYPE_SWITCH, NULL, NULL, "go on past the model's end-of-text token"},
    [HX_OPT_LOGITS] = {"logits", HX_TYPE_PATH, "FILE", NULL, "write a float32 row for each generated token"},
    [HX_OPT_SALT] = {"salt", HX_TYPE_TEXT, "TEXT", NULL, "share blocks only with requests that have the same salt"},
    [HX_OPT_DOCUMENT] = {"document", HX_TYPE_PATH, "FILE", NULL, "your own UTF-8 document to continue"},

    [HX_OPT_LISTEN] = {"listen", HX_TYPE_TEXT, "ADDR", DEFAULT_ADDRESS,
                       "HOST:PORT or unix:PATH; port 0 picks a free one"},
    [HX_OPT_ALLOW_UNAUTHENTICATED] = {"allow-unauthenticated", HX_TYPE_SWITCH, NULL, NULL,
                                      "listen beyond loopback, open to all who can reach the port"},
    [HX_OPT_STALL_TIMEOUT] = {"stall-timeout", HX_TYPE_COUNT, "SECONDS", "30",
                              "end a call that makes no progress for this long", 1, MAX_SECONDS},

    [HX_OPT_PATH] = {"path", HX_TYPE_CHOICE, "local|grpc|disk|device", NULL,
                     "what to measure (default: the first three)"},
    [HX_OPT_WORKLOAD] = {"workload", HX_TYPE_CHOICE, "contexts|conversations", NULL,
                         "whole contexts, or conversations that grow each turn"},
    [HX_OPT_BLOCK_SIZE] = {"block-size", HX_TYPE_SIZE, "SIZE", NULL, "from 4KiB to 64MiB (default: several)"},
    [HX_OPT_TOTAL] = {"total", HX_TYPE_SIZE, "SIZE", NULL, "the working set (default: several, to suit the host)"},
    [HX_OPT_CLIENTS] = {"clients", HX_TYPE_COUNT, "N", NULL, "clients at once (default: 1, and 4 in a sweep)", 1, 64},

    [HX_OPT_SERVER] = {"server", HX_TYPE_TEXT, "ADDR", DEFAULT_ADDRESS, "the server, as HOST:PORT or unix:PATH"},
    [HX_OPT_TIMEOUT] = {"timeout", HX_TYPE_COUNT, "SECONDS", "60", "give up when the server is silent for this long", 1,
                        MAX_SECONDS},
    [HX_OPT_NAMESPACE] = {"namespace", HX_TYPE_TEXT, "NS", NULL, "the namespace's name"},
    [HX_OPT_LAYERS] = {"layers", HX_TYPE_COUNT, "N", NULL, "the model's layers", 1, ANY},
    [HX_OPT_KV_HEADS] = {"kv-heads", HX_TYPE_COUNT, "N", NULL, "KV heads in a layer", 1, ANY},
    [HX_OPT_HEAD_DIM] = {"head-dim", HX_TYPE_COUNT, "N", NULL, "values in one head's key", 1, ANY},
    [HX_OPT_DTYPE] = {"dtype", HX_TYPE_DTYPE, "fp16|bf16|fp32", NULL, "format of the keys and values"},
    [HX_OPT_BLOCK_TOKENS] = {"block-tokens", HX_TYPE_COUNT, "N", "16", "tokens in a block", 1, ANY},
    [HX_OPT_TOKENS] = {"tokens", HX_TYPE_PATH, "FILE", NULL, "the context, as a JSON array of token ids"},
    [HX_OPT_DATA] = {"data", HX_TYPE_PATH, "FILE", NULL, "the context's whole blocks, back to back"},
    [HX_OPT_DURABLE] = {"durable", HX_TYPE_SWITCH, NULL, NULL, "return only once the blocks would survive a power cut"},
    [HX_OPT_OUT] = {"out", HX_TYPE_PATH, "FILE", NULL, "where to write the cached blocks"},
    [HX_OPT_FIRST_BLOCK] = {"first-block", HX_TYPE_COUNT, "N", "0", "keep the blocks before this one", 0, ANY},
};
