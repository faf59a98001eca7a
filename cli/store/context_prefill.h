/* `context create` from a prompt, whose KV the server's model computes. Main thread only. */
#ifndef HX_CLI_STORE_CONTEXT_PREFILL_H
#define HX_CLI_STORE_CONTEXT_PREFILL_H

#include "cli/common/remote.h"

/* Takes the text of --prompt or --prompt-file. */
hx_status hx_context_prefill(const hx_remote *remote, hx_option source);

#endif
