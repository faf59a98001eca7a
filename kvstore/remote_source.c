#include "kvstore/remote_source.h"

#include "kvstore/context/named_context.h"
#include "kvstore/index/lookup.h"
#include "kvstore/private.h"
#include "kvstore/read_cursor.h"
#include "kvstore/remote_prefix.h"

/* What an engine's request gives the pool to move its blocks. docs/guides/pool.md states both. */
enum { EXCHANGE_MS = 10 * 1000, EXCHANGE_BYTES_PER_MS = 20 * 1000 };

void hx_store_attach(hx_store *store, const hx_remote_source *source)
{
    store->remote = source;
    hx_transfers_set_remote(store->transfers, source ? &source->blocks : NULL, source ? source->cluster : NULL);
}

hx_status hx_store_await_deletes(hx_store *store, const char *tenant, uint64_t number)
{
    return hx_transfers_await_deletes(store->transfers, tenant, number);
}

bool hx_store_has_source(const hx_store *store)
{
    return store->remote != NULL;
}

hx_pool_health hx_store_pool_health(const hx_store *store)
{
    return store->remote ? store->remote->health(store->remote->cluster) : (hx_pool_health){0};
}

hx_status hx_store_check_context(hx_store *store, const char *tenant, const char *name)
{
    if (store->remote && *name) {
        hx_status status = store->remote->names.check_context(store->remote->cluster, tenant, name);
        return status == HX_NOT_FOUND && store->object ? hx_object_context_check(store->object, tenant, name) : status;
    }
    if (!*name || !store->counters.disk.unloaded_blocks)
        return HX_OK;
    /* Opening it waits for its blocks. Any other failure shows if the read turns out to lack one. */
    hx_chain *chain = NULL;
    hx_status status = hx_contexts_open_chain(store->contexts, tenant, name, &(hx_context_info){0}, &chain);
    hx_chain_free(chain);
    return status == HX_TIMEOUT ? status : HX_OK;
}

/* ---- Copying */

static hx_status copy_windows(hx_read_cursor *cursor, hx_block_sink sink, int64_t deadline_ns, size_t *copied)
{
    const hx_namespace_spec *spec = hx_chain_spec(cursor->options.chain);
    for (;;) {
        hx_read_window window;
        size_t blocks = 0;
        HX_TRY(hx_read_cursor_next(cursor, 0, deadline_ns, &window));
        if (!window.lease)
            return HX_OK;
        hx_status status = hx_read_cursor_wait(cursor, &window, spec->layers - 1, deadline_ns, &blocks);
        for (size_t i = 0; i < blocks && status == HX_OK; i++) {
            hx_scatter block = hx_lease_block(window.lease, i);
            for (struct iovec range; status == HX_OK && hx_scatter_next(&block, &range);)
                status = sink.take(sink.context, range.iov_base, range.iov_len);
            *copied += status == HX_OK;
        }
        hx_lease_release(window.lease);
        HX_TRY(status);
    }
}

static hx_status append(void *put, const void *bytes, size_t size)
{
    return hx_put_append(put, bytes, size);
}

hx_block_sink hx_put_sink(hx_put *put)
{
    return (hx_block_sink){append, put};
}

hx_status hx_chain_copy(const hx_chain *chain, hx_range blocks, hx_block_sink sink, int64_t deadline_ns,
                        size_t *copied_out)
{
    const hx_namespace_spec *spec = hx_chain_spec(chain);
    hx_read_options options = {chain, blocks, {0, spec->layers}, .waits_for_room = true};
    /* A lease on the store's own memory is short and alone, since the put may need room there. */
    if (!chain->remote_only) {
        options.windows = 1;
        options.max_window_blocks = (uint32_t)hx_div_up(HX_MIB, hx_spec_block_bytes(spec));
    }
    hx_read_cursor cursor;
    hx_read_cursor_start(&cursor, &options);
    *copied_out = 0;
    hx_status status = copy_windows(&cursor, sink, deadline_ns, copied_out);
    hx_read_cursor_end(&cursor);
    return status;
}

static int64_t patience_ms(const hx_chain *chain, size_t blocks)
{
    return EXCHANGE_MS + (int64_t)(blocks * hx_spec_block_bytes(hx_chain_spec(chain)) / EXCHANGE_BYTES_PER_MS);
}

/* Copies what `to` lacks of the prefix that `from` has. */
static void extend(hx_chain *to, const hx_chain *from, size_t had, size_t end, int64_t deadline_ns)
{
    hx_put *put;
    size_t copied;
    to->prefix.blocks = end;
    to->prefix.token_count = end * to->space->spec.block_tokens;
    if (end <= had)
        return;
    int64_t limit_ns = hx_deadline_in_ms(patience_ms(to, end - had));
    deadline_ns = HX_MIN(deadline_ns, limit_ns);
    if (hx_put_start(to, &(hx_put_options){.deadline_ns = deadline_ns, .first_block = had}, &put) != HX_OK)
        return;
    if (hx_chain_copy(from, (hx_range){(uint32_t)had, (uint32_t)(end - had)}, hx_put_sink(put), deadline_ns, &copied) ==
            HX_OK &&
        had + copied == end)
        (void)hx_put_finish(put, &(hx_put_result){0});
    else
        hx_put_abort(put);
}

/* The same tokens in the store's own tiers, and in the source's. Free both, whatever the result. */
static bool open_pair(hx_store *store, const char *tenant, const char *namespace_name, const hx_chain_source *tokens,
                      hx_chain **here_out, hx_chain **there_out)
{
    *here_out = *there_out = NULL;
    if (!store->remote || hx_store_await_deletes(store, tenant, 0) != HX_OK ||
        hx_chain_create_from(store, tenant, namespace_name, tokens, here_out) != HX_OK ||
        hx_chain_create_from(store, tenant, namespace_name, tokens, there_out) != HX_OK)
        return false;
    (*there_out)->uses_remote = (*there_out)->remote_only = true;
    return true;
}

/* Where the source's prefix ends, if it has all before `blocks`. */
static size_t match_there(const hx_chain *there, hx_range blocks)
{
    hx_match match = {0};
    hx_chain_match_remote(there, blocks, false, &match);
    return blocks.first + match.blocks;
}

void hx_store_pull(hx_store *store, const char *tenant, const char *namespace_name, const hx_chain_source *tokens,
                   hx_sequence *sequence, int64_t deadline_ns)
{
    hx_chain *here, *there;
    if (open_pair(store, tenant, namespace_name, tokens, &here, &there)) {
        uint32_t own = (uint32_t)hx_chain_lookup(here).blocks;
        size_t theirs = match_there(there, (hx_range){own, (uint32_t)hx_chain_blocks(here) - own});
        hx_remote_prefix *prefix;
        if (theirs > own && sequence && hx_sequence_fits_devices(sequence) &&
            hx_remote_prefix_open(there, theirs, patience_ms(there, theirs - own), &prefix) == HX_OK) {
            hx_sequence_set_remote_prefix(sequence, prefix);
            there = NULL;
        } else {
            extend(here, there, own, theirs, deadline_ns);
        }
    }
    hx_chain_free(here);
    hx_chain_free(there);
}

void hx_store_push(hx_store *store, const char *tenant, const char *namespace_name, const hx_chain_source *tokens,
                   int64_t deadline_ns)
{
    hx_chain *here, *there;
    if (open_pair(store, tenant, namespace_name, tokens, &here, &there)) {
        uint32_t own = (uint32_t)hx_chain_lookup(here).blocks;
        extend(there, here, match_there(there, (hx_range){0, own}), own, deadline_ns);
    }
    hx_chain_free(here);
    hx_chain_free(there);
}
