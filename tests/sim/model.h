/* What the store has promised so far, and the checks that hold it to that. */
#ifndef HX_TESTS_SIM_MODEL_H
#define HX_TESTS_SIM_MODEL_H

#include "tests/sim/blocks.h"

enum { NAMES = 4, ABSENT = CONTEXTS };
extern const char *const context_names[NAMES];

typedef struct block_model {
    uint32_t oldest, newest; /* the versions that may be served; a delete raises the first */
    uint32_t purged_below;   /* no file may hold an earlier version */
    bool durable;
} block_model;

/* Sets of contexts, as bits. A call that failed or was cut off may or may not have had its effect. */
typedef struct name_model {
    uint32_t may_be; /* with a bit for ABSENT */
    uint32_t may_be_short;
} name_model;

typedef struct model {
    block_model blocks[BLOCKS];
    name_model names[NAMES];
    uint32_t evictions, damages; /* how often each was an excuse */
    bool has_namespaces;
} model;

extern model promised;

/* What may have taken promised blocks. No other cause is accepted, and eviction is none for a named context. */
typedef struct excuses {
    bool eviction, damage;
} excuses;

void model_reset(void);
/* What holds at any moment between two states. */
model model_between(const model *before, const model *after);
/* Gives up the promises whose blocks the store no longer has safely on disk, if there is an excuse. */
void model_excuse(excuses given);

/* Fails unless the bytes are of a version that may be served. */
void check_served(const sim_block *block, const hx_slice *slice, const void *bytes);
/* Reads every one of the blocks, past any gap, and marks those that are served. */
void read_blocks(const sim_blocks *blocks, bool *served);
/* The same for those that a context needs. */
void read_context(int which, bool *served);
/* Fails if a lookup matches where some block cannot be, or with `kept` stops short of what was promised. */
void check_match(int which, size_t steps, bool kept);
/* Fails if a promised block of the context was not served. */
void check_kept(int which, const bool *served);
/* The context that has the name, or ABSENT; fails if it may not. */
int check_name(int index);
void check_named_is_whole(int index, int which, const bool *served);
/* Fails if the file holds purged bytes. */
void check_purged(const char *path);

#endif
