/* A store in a scratch directory, and contexts whose bytes follow from their tokens, so that any read can be checked.
 */
#ifndef HX_TESTS_TEST_STORE_H
#define HX_TESTS_TEST_STORE_H

#include "base/clock.h"
#include "base/file.h"
#include "kvstore/store.h"
#include "tests/support/check.h"

#define SPACE "test"
#define SOON hx_deadline_in_ms(60000)
#ifdef ALIGNED_LAYERS /* the drive reads and writes such blocks in place */
enum { LAYERS = 3, KV_HEADS = 1, HEAD_BYTES = 4096 };
#else /* neither a layer nor a block is a whole number of sectors */
enum { LAYERS = 3, KV_HEADS = 3, HEAD_BYTES = 1536 };
#endif
enum { BLOCK_BYTES = LAYERS * KV_HEADS * HEAD_BYTES };
extern const hx_namespace_spec test_spec;

/* The current test's. A test with STORE_TEST gets an empty data directory, and its store is closed for it. */
extern hx_store *store;
extern hx_path data_dir;
int store_test_setup(void **state);
int store_test_teardown(void **state);
#define STORE_TEST(name) cmocka_unit_test_setup_teardown(name, store_test_setup, store_test_teardown)

/* Closes the store if it is open, and opens it in `data_dir`, with the namespace SPACE. */
void reopen(hx_store_options options);
void close_store(void);
uint64_t metric(const char *name);
hx_path data_file(const char *name);

/* Contexts of one family share their first `shared` blocks. Another `version` has the same keys and other bytes. */
typedef struct context {
    uint32_t id;
    size_t blocks;
    uint32_t family;
    size_t shared;
    uint32_t version;
} context;

hx_chain *chain_of(context which);
void fill_block(context which, size_t depth, void *bytes_out);
/* For a put that is held open: its start, and bytes `first` to `end` of its context. */
hx_put *start_put(const hx_chain *chain);
void append_bytes(hx_put *writing, context which, size_t first, size_t end);
hx_status try_put(context which, hx_put_options options, hx_put_result *result_out);
/* These return the blocks stored, cached or deleted. */
size_t put(context which);
size_t put_durably(context which);
size_t cached(context which);
size_t delete_from(context which, size_t first_block);
/* Reads the longest prefix in short leases, and checks every byte. */
hx_status try_get(context which, size_t *blocks_out);
size_t get(context which);
/* Leased bytes in one piece, which lasts until this thread's next call. At most 64 KiB. */
const void *joined(hx_scatter bytes);
/* Of layers that the lease has, and that have arrived. */
void read_slice(const hx_lease *lease, size_t index, const hx_namespace_spec *spec, hx_slice slice, char *bytes_out);

#endif
