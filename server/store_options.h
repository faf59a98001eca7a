/* Turns the command line's store options into the store's, and picks the budgets that the user left out. */
#ifndef HX_SERVER_STORE_OPTIONS_H
#define HX_SERVER_STORE_OPTIONS_H

#include "base/file.h"
#include "base/options/options.h"
#include "kvstore/store.h"

/* Leaves `gpu` NULL, and `device_bytes` 0 unless it was given. The result points into `options` and `data_dir_out`. Any
 * thread. */
hx_status hx_store_options_from(const hx_options *options, hx_path *data_dir_out, hx_store_options *store_options_out);
/* Fills in as many of HX_MAX_DRIVES paths as were given. They point into `options`. */
hx_status hx_data_dirs_from(const hx_options *options, const char **data_dirs_out);
/* Whether one of them has parts of a pool's named contexts. */
bool hx_data_dirs_have_pool_contexts(const char *const *data_dirs);

#endif
