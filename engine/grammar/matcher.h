/* One reply's way through a constraint: which tokens may come next. One thread at a time. */
#ifndef HX_ENGINE_GRAMMAR_MATCHER_H
#define HX_ENGINE_GRAMMAR_MATCHER_H

#include "helixkv/status.h"

#include <stddef.h>
#include <stdint.h>

typedef struct hx_constraint hx_constraint;
typedef struct hx_matcher hx_matcher;

/* It borrows the constraint, and copies the tokens that end a reply. Those are allowed only where the reply is
 * complete. */
hx_status hx_matcher_open(const hx_constraint *constraint, const uint32_t *end_tokens, size_t end_count,
                          hx_matcher **matcher_out);
/* Takes NULL. */
void hx_matcher_close(hx_matcher *matcher);

/* Bit `token % 32` of word `token / 32` is set for each token that may come next. It lasts until the next call. NULL
 * after a failure, which hx_matcher_advance reports. */
const uint32_t *hx_matcher_mask(hx_matcher *matcher);
/* HX_INVALID unless the mask has the token. */
hx_status hx_matcher_advance(hx_matcher *matcher, uint32_t token);

#endif
