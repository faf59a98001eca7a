/* Finds AWS credentials where AWS's own tools do, in their order: the environment, a web identity, the profile, a
 * container's endpoint and an instance's. Any thread; it may wait for the network. */
#ifndef HX_TIERS_OBJECT_AWS_CREDENTIALS_H
#define HX_TIERS_OBJECT_AWS_CREDENTIALS_H

#include "tiers/object/http_client.h"

typedef struct hx_aws_credentials {
    char key_id[256], secret[256];
    char session_token[8192]; /* may be empty */
    int64_t expires_unix_ms;  /* 0 is never */
} hx_aws_credentials;

/* HX_DENIED or HX_INVALID if there are none or a setting is wrong, and HX_UNAVAILABLE if their source is away. */
hx_status hx_aws_credentials_find(hx_http_client *http, hx_aws_credentials *credentials_out);

#endif
