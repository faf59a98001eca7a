#include "cli/remote.h"

#include "base/error.h"
#include "cli/token_file.h"
#include "rpc/address.h"

#include <stdlib.h>
#include <string.h>

hx_status hx_remote_check(const hx_options *options)
{
    hx_address address;
    hx_status status = hx_address_parse(hx_option_text(options, HX_OPT_SERVER), &address);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "--server: %s", hx_last_error());
}

hx_status hx_remote_run(const hx_options *options, hx_status (*work)(const hx_remote *remote))
{
    const char *salt = hx_option_text(options, HX_OPT_SALT);
    hx_remote remote = {.options = options,
                        .chain = {.struct_size = sizeof remote.chain,
                                  .namespace_name = hx_option_text(options, HX_OPT_NAMESPACE),
                                  .salt = salt,
                                  .salt_bytes = salt ? strlen(salt) : 0}};
    uint32_t *tokens = NULL;
    if (hx_option_given(options, HX_OPT_TOKENS))
        HX_TRY(hx_token_file_read(hx_option_text(options, HX_OPT_TOKENS), &tokens, &remote.chain.token_count));
    remote.chain.tokens = tokens;
    hx_client_options connection = {.struct_size = sizeof connection,
                                    .timeout_ms = (uint32_t)hx_option_number(options, HX_OPT_TIMEOUT) * 1000};
    hx_status status = hx_client_connect(hx_option_text(options, HX_OPT_SERVER), &connection, &remote.client);
    if (status == HX_OK)
        status = work(&remote);
    hx_client_close(remote.client);
    free(tokens);
    return status;
}
