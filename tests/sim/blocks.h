/* The simulator's contexts, and the bytes of their blocks. Each put writes a version of its own, and every head of
 * every layer starts with a stamp that names its block and version, so any bytes can be traced to the put. */
#ifndef HX_TESTS_SIM_BLOCKS_H
#define HX_TESTS_SIM_BLOCKS_H

#include "tests/support/test_store.h"

/* Contexts come in families that share a start. Layers are whole sectors in one namespace, and not in the other. */
enum { CONTEXTS = 20, FAMILY = 4, MAX_DEPTH = 20, BLOCKS = CONTEXTS * MAX_DEPTH, MAX_BLOCK_BYTES = 9216 };

typedef struct stamp {
    uint64_t magic;
    uint32_t block, version;
} stamp;
#define STAMP_MAGIC 0x504d4154534d4953

void choose_contexts(uint64_t *seed);
hx_status create_namespaces(void);
size_t length_of(int which);
/* Below BLOCKS, and the same for contexts that share the block. */
uint32_t block_of(int which, size_t depth);
const hx_namespace_spec *spec_of(int which);
hx_slice whole_of(int which);
hx_chain *open_chain(int which);
/* The context that has these tokens. */
int context_of(const hx_chain *chain);

/* Returns their size. */
size_t fill_slice(int which, size_t depth, uint32_t version, const hx_slice *slice, char *bytes_out);
/* Fails the test unless they are exactly what one put wrote, and returns its version. */
uint32_t version_of(int which, size_t depth, const hx_slice *slice, const void *bytes);

#endif
