/* AWS's settings, from the environment and from one profile of the shared config and credentials files. A profile is
 * only read once it is loaded, by any thread. */
#ifndef HX_TIERS_OBJECT_AWS_PROFILE_H
#define HX_TIERS_OBJECT_AWS_PROFILE_H

#include "base/error.h"

typedef struct hx_aws_profile hx_aws_profile;

/* The one that AWS_PROFILE names, which must then exist, or else the default one. */
hx_status hx_aws_profile_load(hx_aws_profile **profile_out);
/* Takes NULL. */
void hx_aws_profile_free(hx_aws_profile *profile);

/* NULL if it is unset or empty. */
const char *hx_aws_variable(const char *name);
/* The variable, or else the profile's key, or else NULL; either name may be NULL. A nested key is as in
 * "s3.addressing_style", and those of the profile's `services` section start with "services.". The text lives as long
 * as the profile. */
const char *hx_aws_setting(const hx_aws_profile *profile, const char *variable, const char *key);
/* For "S3" and "s3", say: the endpoint that is set for that service or for all, or NULL. */
const char *hx_aws_endpoint(const hx_aws_profile *profile, const char *service_variable, const char *service_key);
const char *hx_aws_region(const hx_aws_profile *profile);
/* Of the region's hosts, such as "amazonaws.com". */
const char *hx_aws_domain(const char *region);

#endif
