/* What one end of a connection proves itself with, and whom it trusts. It knows no transport. Any thread. */
#ifndef HX_RPC_TRANSPORT_CREDENTIALS_H
#define HX_RPC_TRANSPORT_CREDENTIALS_H

#include "helixkv/status.h"

#include <stdbool.h>

enum { HX_MAX_TOKEN_BYTES = 1024 };

/* Zeroed is none. It owns its texts, each of which may be NULL. */
typedef struct hx_credentials {
    char *authorization; /* a client's header: "Bearer TOKEN" */
    bool tls;
    char *certificate, *key; /* this end's, as PEM */
    char *authorities;       /* that sign the peer's. Without them a client trusts the system's, and a server anybody */
} hx_credentials;

/* Each may be NULL. */
typedef struct hx_credential_sources {
    const char *token;
    const char *certificate_path, *key_path, *authorities_path; /* any of these turns TLS on */
    bool tls;
} hx_credential_sources;

/* Reads the files and says what is wrong with them, which gRPC would not. */
hx_status hx_credentials_load(const hx_credential_sources *sources, hx_credentials *credentials_out);
void hx_credentials_free(hx_credentials *credentials);

/* Whether a header can carry it. The error does not quote it. */
hx_status hx_token_check(const char *token);
/* From a file of one line. The caller frees it, even if this fails. */
hx_status hx_token_read(const char *path, char **token_out);

#endif
