#include "tests/support/sized_blocks.h"

#include "kvstore/read_cursor.h"

#include <stdio.h>

hx_chain *sized_chain(shape size, uint32_t id, size_t blocks)
{
    hx_namespace_spec spec = {{{2}}, size.layers, size.heads, size.head_dim, 1, HX_FP16};
    char name[48];
    snprintf(spec.tenant, sizeof spec.tenant, "%s", size.tenant ? size.tenant : HX_DEFAULT_TENANT);
    snprintf(name, sizeof name, "%ux%ux%u", size.layers, size.heads, size.head_dim);
    uint32_t *tokens = test_alloc(blocks * sizeof *tokens);
    for (size_t i = 0; i < blocks; i++)
        tokens[i] = id;
    hx_chain *chain;
    if (hx_chain_create(store, spec.tenant, name, tokens, blocks, NULL, 0, &chain) != HX_OK) {
        assert_ok(hx_store_create_namespace(store, name, &spec, SOON));
        assert_ok(hx_chain_create(store, spec.tenant, name, tokens, blocks, NULL, 0, &chain));
    }
    free(tokens);
    return chain;
}

/* No two words of a block are equal, so bytes in the wrong place show. */
static void fill(uint32_t id, size_t depth, size_t offset, size_t size, uint32_t *words_out)
{
    uint32_t start = (uint32_t)hx_mix((uint64_t)id << 32 | depth);
    for (size_t i = 0; i < size / 4; i++)
        words_out[i] = start + (uint32_t)(offset / 4 + i);
}

hx_status try_put_sized(shape size, uint32_t id, size_t blocks, hx_put_options options, size_t *stored_out)
{
    hx_slice slice = options.slice ? *options.slice : (hx_slice){{0, size.layers}, {0, size.heads}};
    size_t head_bytes = (size_t)4 * size.head_dim, row_bytes = slice.heads.count * head_bytes;
    uint32_t *row = test_alloc(row_bytes);
    hx_chain *chain = sized_chain(size, id, blocks);
    hx_put *writing = NULL;
    hx_put_result result = {0};
    options.deadline_ns = options.deadline_ns ? options.deadline_ns : SOON;
    hx_status status = hx_put_start(chain, &options, &writing);
    for (size_t i = 0; status == HX_OK && i < blocks * slice.layers.count; i++) {
        size_t layer = slice.layers.first + i % slice.layers.count;
        fill(id, i / slice.layers.count, (layer * size.heads + slice.heads.first) * head_bytes, row_bytes, row);
        status = hx_put_append(writing, row, row_bytes);
    }
    if (status == HX_OK)
        status = hx_put_finish(writing, &result);
    else
        hx_put_abort(writing);
    hx_chain_free(chain);
    free(row);
    *stored_out = result.stored_blocks;
    return status;
}

size_t put_sized(shape size, uint32_t id, size_t blocks)
{
    size_t stored;
    assert_ok(try_put_sized(size, id, blocks, (hx_put_options){0}, &stored));
    return stored;
}

static void check_window(shape size, uint32_t id, const hx_read_window *window, hx_range layers, size_t blocks)
{
    size_t layer_bytes = bytes_of(size) / size.layers;
    uint32_t *expected = test_alloc(layer_bytes), *got = test_alloc(layer_bytes);
    for (size_t i = 0; i < blocks; i++) {
        for (uint32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
            fill(id, window->blocks.first + i, layer * layer_bytes, layer_bytes, expected);
            hx_scatter_read(hx_lease_layers(window->lease, i, (hx_range){layer, 1}), got);
            require(!memcmp(got, expected, layer_bytes), "wrong bytes in layer %u of context %u", layer, id);
        }
    }
    free(expected);
    free(got);
}

hx_status try_get_sized(shape size, uint32_t id, size_t blocks, hx_range layers, int64_t deadline_ns, size_t *found_out)
{
    layers = layers.count ? layers : (hx_range){0, size.layers};
    hx_chain *chain = sized_chain(size, id, blocks);
    hx_read_cursor cursor;
    hx_read_window window;
    hx_status status;
    hx_read_cursor_start(&cursor, &(hx_read_options){chain, {0, (uint32_t)blocks}, layers, .waits_for_room = true});
    for (*found_out = 0;
         (status = hx_read_cursor_next(&cursor, layers.first, deadline_ns, &window)) == HX_OK && window.lease;) {
        size_t ready;
        assert_ok(hx_read_cursor_wait(&cursor, &window, layers.first + layers.count - 1, SOON, &ready));
        check_window(size, id, &window, layers, ready);
        *found_out += ready;
        hx_lease_release(window.lease);
    }
    hx_read_cursor_end(&cursor);
    hx_chain_free(chain);
    return status;
}

size_t get_sized(shape size, uint32_t id, size_t blocks)
{
    size_t found;
    assert_ok(try_get_sized(size, id, blocks, (hx_range){0}, SOON, &found));
    return found;
}

hx_lease *lease_sized(shape size, uint32_t id, size_t depth)
{
    hx_chain *chain = sized_chain(size, id, depth + 1);
    hx_lease *lease;
    size_t ready;
    assert_ok(hx_lease_start(chain, depth, 1, SOON, &lease));
    assert_ok(hx_lease_wait(lease, SOON, &ready));
    assert_int_equal(ready, 1);
    hx_chain_free(chain);
    return lease;
}

void delete_sized(shape size, uint32_t id)
{
    hx_chain *chain = sized_chain(size, id, 1);
    assert_ok(hx_chain_delete(chain, 0, false, SOON, &(size_t){0}));
    hx_chain_free(chain);
}
