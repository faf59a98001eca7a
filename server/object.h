/* The options of a server's object tier. Any thread. */
#ifndef HX_SERVER_OBJECT_H
#define HX_SERVER_OBJECT_H

#include "base/options/options.h"
#include "kvstore/schema/store_options.h"

#define HX_OBJECT_OPTIONS HX_OPT_OBJECT_URL, HX_OPT_OBJECT_BUDGET, HX_OPT_OBJECT_TIMEOUT, HX_OPT_OBJECT_COMPRESSION

/* A usage check: they go together. */
hx_status hx_object_options_check(const hx_options *options);
/* Refuses a data directory that has used a bucket, if this server is to have none. */
hx_status hx_object_check_not_left_out(const hx_store_options *store);
/* The result points into `options`. */
hx_object_options hx_object_options_from(const hx_options *options);

#endif
