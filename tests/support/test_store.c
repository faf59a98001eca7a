#include "tests/support/test_store.h"

#include <stdio.h>
#include <unistd.h>

const hx_namespace_spec test_spec = {{{1}}, LAYERS, KV_HEADS, HEAD_BYTES / 64, HX_DEFAULT_BLOCK_TOKENS, HX_FP16};
hx_store *store;
hx_path data_dir;
static char scratch[32];

/* In the working directory, as /tmp may be memory, which has no O_DIRECT. */
int store_test_setup(void **state)
{
    (void)state;
    snprintf(scratch, sizeof scratch, "store-XXXXXX");
    return !mkdtemp(scratch) || hx_path_format(&data_dir, "%s/data", scratch) != HX_OK;
}

int store_test_teardown(void **state)
{
    (void)state;
    close_store();
    return hx_dir_remove(scratch) != HX_OK;
}

void close_store(void)
{
    if (!store)
        return;
    assert_ok(hx_store_flush(store, SOON));
    uint64_t leaked;
    /* The thread that warms named contexts lets go of their blocks a moment after they arrive. */
    for (int64_t deadline_ns = SOON; (leaked = metric("pinned_blocks")) && hx_now_ns() < deadline_ns;)
        usleep(1000);
    hx_store_close(store);
    store = NULL;
    assert_int_equal(leaked, 0);
}

void reopen(hx_store_options options)
{
    close_store();
    if (!options.data_dirs[0])
        options.data_dirs[0] = data_dir.text;
    assert_ok(hx_store_open(&options, &store));
    assert_ok(hx_store_create_namespace(store, SPACE, &test_spec, SOON));
}

uint64_t metric(const char *name)
{
    return hx_metrics_get(hx_store_metrics(store), name);
}

hx_path data_file(const char *name)
{
    hx_path path;
    assert_ok(hx_path_format(&path, "%s/%s", data_dir.text, name));
    return path;
}

static uint32_t owner_of(context which, size_t depth)
{
    return depth < which.shared ? which.family : which.id;
}

hx_chain *chain_of(context which)
{
    size_t count = which.blocks * HX_DEFAULT_BLOCK_TOKENS + 5;
    uint32_t *tokens = test_alloc(count * sizeof *tokens);
    for (size_t i = 0; i < count; i++)
        tokens[i] = owner_of(which, i / HX_DEFAULT_BLOCK_TOKENS);
    hx_chain *chain;
    assert_ok(hx_chain_create(store, HX_DEFAULT_TENANT, SPACE, tokens, count, NULL, 0, &chain));
    free(tokens);
    return chain;
}

void fill_block(context which, size_t depth, void *bytes_out)
{
    uint64_t seed = ((uint64_t)owner_of(which, depth) << 32) + (depth << 8) + which.version;
    seed = test_random(&seed);
    for (size_t i = 0; i < BLOCK_BYTES; i += sizeof seed)
        memcpy((char *)bytes_out + i, &(uint64_t){test_random(&seed)}, sizeof seed);
}

hx_put *start_put(const hx_chain *chain)
{
    hx_put *writing;
    assert_ok(hx_put_start(chain, &(hx_put_options){.deadline_ns = SOON}, &writing));
    return writing;
}

void append_bytes(hx_put *writing, context which, size_t first, size_t end)
{
    for (size_t count; first < end; first += count) {
        char bytes[BLOCK_BYTES];
        count = HX_MIN(end - first, BLOCK_BYTES - first % BLOCK_BYTES);
        fill_block(which, first / BLOCK_BYTES, bytes);
        assert_ok(hx_put_append(writing, bytes + first % BLOCK_BYTES, count));
    }
}

hx_status try_put(context which, hx_put_options options, hx_put_result *result_out)
{
    hx_chain *chain = chain_of(which);
    hx_put *writing = NULL;
    options.deadline_ns = options.deadline_ns ? options.deadline_ns : SOON;
    hx_status status = hx_put_start(chain, &options, &writing);
    for (size_t depth = 0; status == HX_OK && depth < which.blocks; depth++) {
        char bytes[BLOCK_BYTES];
        size_t cut = depth * 1001 % BLOCK_BYTES;
        fill_block(which, depth, bytes);
        status = hx_put_append(writing, bytes, cut);
        status = status == HX_OK ? hx_put_append(writing, bytes + cut, BLOCK_BYTES - cut) : status;
    }
    if (status == HX_OK)
        status = hx_put_finish(writing, result_out);
    else
        hx_put_abort(writing);
    hx_chain_free(chain);
    return status;
}

size_t put(context which)
{
    hx_put_result result;
    assert_ok(try_put(which, (hx_put_options){0}, &result));
    return result.stored_blocks;
}

size_t put_durably(context which)
{
    hx_put_result result;
    assert_ok(try_put(which, (hx_put_options){.durable = true}, &result));
    return result.stored_blocks;
}

size_t cached(context which)
{
    hx_chain *chain = chain_of(which);
    size_t blocks = hx_chain_lookup(chain).blocks;
    hx_chain_free(chain);
    return blocks;
}

size_t delete_from(context which, size_t first_block)
{
    hx_chain *chain = chain_of(which);
    size_t deleted;
    assert_ok(hx_chain_delete(chain, first_block, false, SOON, &deleted));
    hx_chain_free(chain);
    return deleted;
}

hx_status try_get(context which, size_t *blocks_out)
{
    hx_chain *chain = chain_of(which);
    hx_status status = HX_OK;
    *blocks_out = 0;
    for (bool more = true; more;) {
        hx_lease *lease = NULL;
        size_t ready = 0;
        status = hx_lease_start(chain, *blocks_out, 5 + 12 * (which.id % 2), SOON, &lease);
        status = status == HX_OK ? hx_lease_wait(lease, SOON, &ready) : status;
        for (size_t i = 0; i < ready; i++, ++*blocks_out) {
            char expected[BLOCK_BYTES];
            fill_block(which, *blocks_out, expected);
            require(!memcmp(joined(hx_lease_block(lease, i)), expected, BLOCK_BYTES),
                    "wrong bytes in block %zu of context %u", *blocks_out, which.id);
        }
        more = ready > 0 && ready == hx_lease_blocks(lease);
        hx_lease_release(lease);
    }
    hx_chain_free(chain);
    return status;
}

size_t get(context which)
{
    size_t blocks;
    assert_ok(try_get(which, &blocks));
    return blocks;
}

const void *joined(hx_scatter bytes)
{
    static _Thread_local char buffer[64 * HX_KIB];
    if (!bytes.later_count)
        return bytes.bytes;
    require(bytes.size <= sizeof buffer, "%zu bytes are too many to join", bytes.size);
    return hx_scatter_read(bytes, buffer);
}

void read_slice(const hx_lease *lease, size_t index, const hx_namespace_spec *spec, hx_slice slice, char *bytes_out)
{
    size_t head_bytes = hx_spec_head_bytes(spec);
    for (uint32_t row = 0; row < slice.layers.count; row++) {
        const char *layer = joined(hx_lease_layers(lease, index, (hx_range){slice.layers.first + row, 1}));
        bytes_out = mempcpy(bytes_out, layer + slice.heads.first * head_bytes, slice.heads.count * head_bytes);
    }
}
