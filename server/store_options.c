#include "server/store_options.h"

#include "base/error.h"
#include "base/size.h"
#include "cluster/cluster.h"
#include "kvstore/policy/policy.h"
#include "kvstore/segment/data_dirs.h"
#include "server/pool.h"
#include "server/processes.h"

/* The rest of the host is left to model weights, the page cache and an engine beside the store. */
enum { HOST_SHARES = 4 };
enum { IO_AUTO, IO_THREADS };

hx_status hx_data_dirs_from(const hx_options *options, const char **data_dirs_out)
{
    uint64_t count = hx_option_number(options, HX_OPT_DATA_DIR);
    if (count > HX_MAX_DRIVES)
        return HX_FAIL(HX_INVALID, "give --data-dir at most %d times", HX_MAX_DRIVES);
    for (size_t i = 0; i < count; i++)
        data_dirs_out[i] = hx_option_item(options, HX_OPT_DATA_DIR, i);
    return HX_OK;
}

bool hx_data_dirs_have_pool_contexts(const char *const *data_dirs)
{
    for (size_t i = 0; i < HX_MAX_DRIVES && data_dirs[i]; i++)
        if (hx_cluster_has_replicas(data_dirs[i]))
            return true;
    return false;
}

/* A member keeps its records in the first directory, and they may be given in any order. */
static void put_pool_records_first(const char **data_dirs)
{
    for (size_t i = 0; i < HX_MAX_DRIVES && data_dirs[i]; i++) {
        const char *dir = data_dirs[i];
        if (hx_data_file_bytes(dir, "pool/node")) {
            data_dirs[i] = data_dirs[0];
            data_dirs[0] = dir;
            return;
        }
    }
}

static hx_status choose_disk(const hx_options *options, hx_path *data_dir_out, hx_store_options *store)
{
    bool given = hx_option_given(options, HX_OPT_DISK);
    if (given && hx_option_number(options, HX_OPT_DISK) == 0)
        return hx_processes_divide(store);
    HX_TRY(hx_data_dirs_from(options, store->data_dirs));
    if (!store->data_dirs[0]) {
        HX_TRY(hx_path_in_cache("helixkv/data", data_dir_out));
        store->data_dirs[0] = data_dir_out->text;
    }
    HX_TRY(hx_processes_divide(store));
    put_pool_records_first(store->data_dirs);
    store->has_pool_contexts = hx_data_dirs_have_pool_contexts(store->data_dirs);
    store->daily_write_bytes = hx_option_number(options, HX_OPT_WRITE_BUDGET);
    store->disk_bytes = given ? hx_option_number(options, HX_OPT_DISK) : hx_store_default_disk_bytes(store->data_dirs);
    return HX_OK;
}

hx_status hx_store_options_from(const hx_options *options, hx_path *data_dir_out, hx_store_options *store_options_out)
{
    hx_store_options store = {
        .layout = {(uint32_t)hx_option_number(options, HX_OPT_KVP), (uint32_t)hx_option_number(options, HX_OPT_TPA)},
        .device_bytes = hx_option_number(options, HX_OPT_DEVICE_MEM),
        .dram_bytes = hx_option_given(options, HX_OPT_DRAM)
                          ? hx_option_number(options, HX_OPT_DRAM)
                          : hx_round_down(hx_host_memory_bytes() / HOST_SHARES / hx_processes_neighbours(), HX_MIB),
        .max_blocks = hx_option_number(options, HX_OPT_MAX_BLOCKS),
        .attend_in_dram = hx_option_number(options, HX_OPT_ATTEND_IN_DRAM),
        .no_io_uring = hx_option_number(options, HX_OPT_IO) == IO_THREADS,
        .lru = hx_option_number(options, HX_OPT_POLICY) == HX_POLICY_LRU,
        .trace_path = hx_world_index(hx_processes_world()) ? NULL : hx_option_text(options, HX_OPT_RECORD_TRACE),
    };
    HX_TRY(choose_disk(options, data_dir_out, &store));
    HX_TRY(hx_server_pool_check_store(options, &store));
    *store_options_out = store;
    return HX_OK;
}
