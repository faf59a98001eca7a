/* Which of a chain's bytes a call is about, and the positions at which they let a model resume. It serves a namespace
 * without layer groups as one full group. Pure functions; any thread. */
#ifndef HX_KVSTORE_SCHEMA_SELECTION_H
#define HX_KVSTORE_SCHEMA_SELECTION_H

#include "kvstore/schema/spec.h"

typedef struct hx_selected_group {
    bool on;
    uint32_t first_token; /* blocks that end by here are left out */
    hx_slice slice;
} hx_selected_group;

/* It ends at a position that is given apart, since a get learns that from its match. */
typedef struct hx_selection {
    uint32_t first_token; /* the same for all groups: a multiple of the step */
    bool ignores_kinds; /* every group counts as full, and positions as multiples of its own block: for a pool's shards
                         */
    hx_selected_group groups[HX_MAX_GROUPS];
} hx_selection;

/* Every layer and head of every group. */
hx_selection hx_select_all(const hx_namespace_spec *spec, size_t first_token);
/* Those that the group needs to resume after `tokens`, less what is left out. They always end there. */
hx_range hx_selected_blocks(const hx_namespace_spec *spec, const hx_selection *selection, uint32_t group,
                            size_t tokens);

typedef struct hx_resume_point {
    size_t tokens;      /* the selection's first, if there is none after that */
    size_t full_tokens; /* how far the full groups alone reach; `tokens` if none is selected */
} hx_resume_point;

typedef bool hx_has_block(void *context, uint32_t group, size_t depth);

/* The last multiple of the step, up to `limit_tokens`, at which every selected block is there. It asks about each block
 * at most once. */
hx_resume_point hx_find_resume_point(const hx_namespace_spec *spec, const hx_selection *selection, size_t limit_tokens,
                                     hx_has_block *has, void *context);

#endif
