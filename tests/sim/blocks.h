/* The simulator's contexts, a plain model of their layer groups, and the bytes of their blocks. Each put writes a
 * version of its own, and every head of every layer starts with a stamp that names its block and version, so any bytes
 * can be traced to the put. */
#ifndef HX_TESTS_SIM_BLOCKS_H
#define HX_TESTS_SIM_BLOCKS_H

#include "tests/support/test_store.h"

/* Contexts come in families that share a start and a namespace. A step has at most STEP_BLOCKS over all its groups. */
enum { CONTEXTS = 20, FAMILY = 4, MAX_STEPS = 20, STEP_TOKENS = 16, STEP_BLOCKS = 4, MAX_BLOCK_BYTES = 24576 };
enum { BLOCKS = CONTEXTS * MAX_STEPS * STEP_BLOCKS };

typedef struct stamp {
    uint64_t magic;
    uint32_t block, version;
} stamp;
#define STAMP_MAGIC 0x504d4154534d4953

/* A block, as one context sees it. */
typedef struct sim_block {
    int which;
    uint32_t group, depth;
    uint32_t id; /* below BLOCKS, and the same for contexts that share the block */
} sim_block;

typedef struct sim_blocks {
    size_t count;
    sim_block items[MAX_STEPS * STEP_BLOCKS];
} sim_blocks;

#define EACH_BLOCK(block, list)                                                                                        \
    for (const sim_block *(block) = (list).items; (block) < (list).items + (list).count; (block)++)

void choose_contexts(uint64_t *seed);
hx_status create_namespaces(void);
size_t steps_of(int which);
/* Those from `first_step` on that it takes to resume after `end_step`, in the order of a put's bytes. */
sim_blocks needed_blocks(int which, size_t first_step, size_t end_step);
/* The same for the whole context. */
sim_blocks blocks_of(int which);
/* All that could be stored from that step on, for any resume point. */
sim_blocks possible_blocks(int which, size_t first_step);
/* As bits: the contexts that need the block at their end, and those whose tokens could have it at all. */
uint32_t contexts_with(uint32_t block);
uint32_t contexts_through(uint32_t block);

hx_chain *open_chain(int which);
/* The context that has these tokens. */
int context_of(const hx_chain *chain);
hx_slice whole_of(const sim_block *block);

/* Returns their size. */
size_t fill_slice(const sim_block *block, uint32_t version, const hx_slice *slice, char *bytes_out);
/* Fails the test unless they are exactly what one put wrote, and returns its version. */
uint32_t version_of(const sim_block *block, const hx_slice *slice, const void *bytes);

#endif
