/* What a member does about the pool's deletes: those that it is sent, and those that it missed. Any thread. */
#ifndef HX_CLUSTER_DELETES_DELETE_APPLY_H
#define HX_CLUSTER_DELETES_DELETE_APPLY_H

#include "cluster/deletes/deletes.h"

/* The caller frees the response's `deleted_bits`, also after a failure. */
hx_status hx_delete_apply(hx_pool_deletes *deletes, const Helixkv__Internal__ForgetRequest *request,
                          Helixkv__Internal__ForgetResponse *response);
/* Applies each missed delete, or purge: `at_once`, or else when its sender has had time enough. One that it cannot get
 * yet stays missing. Only for one that can never be got does it drop all of the tenant's that no named context holds.
 */
hx_status hx_delete_apply_missed(hx_pool_deletes *deletes, bool purges, bool at_once);

#endif
