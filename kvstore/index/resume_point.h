/* Matches a chain across its layer groups. With the store's lock. */
#ifndef HX_KVSTORE_INDEX_RESUME_POINT_H
#define HX_KVSTORE_INDEX_RESUME_POINT_H

#include "kvstore/index/chain.h"
#include "kvstore/schema/selection.h"
#include "kvstore/schema/step.h"

/* As hx_chain_resume, in the store's own tiers and then, unless they are NULL, in `remote` and `bucket`. */
hx_match hx_chain_match_groups(const hx_chain *chain, const hx_selection *selection, size_t limit_tokens,
                               const hx_step_tiers *remote, const hx_step_tiers *bucket);

#endif
