/* The names, types and meanings of the store's counters. */
#ifndef HX_KVSTORE_COUNTERS_H
#define HX_KVSTORE_COUNTERS_H

#include "kvstore/state.h"

/* Before any other thread uses the store. */
void hx_counters_register(hx_store *store);
void hx_counters_register_tenant(hx_tenant *tenant);

#endif
