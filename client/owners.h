/* The members of a pool that a client reads from directly, and which of them it avoids for now. Any thread. */
#ifndef HX_CLIENT_OWNERS_H
#define HX_CLIENT_OWNERS_H

#include "client/connection.h"

/* False for a while after hx_owners_suspend, and always with `relay_only`. */
bool hx_owners_wanted(const hx_client *client);
/* The server is in no pool, or its members are out of the client's reach. */
void hx_owners_suspend(hx_client *client);

/* The member at this address, until it is released. NULL if the client cannot use it. */
hx_endpoint *hx_owner_hold(hx_client *client, const char *address);
/* Takes NULL. */
void hx_owner_release(hx_client *client, hx_endpoint *owner);
void hx_owners_free(hx_client *client);

/* Takes NULL, which is not usable. */
bool hx_owner_usable(const hx_client *client, const hx_endpoint *owner);
/* Avoids it for a while if `status` is about the member, and not about the blocks. Returns whether it is. */
bool hx_owner_note_failure(hx_endpoint *owner, hx_status status);

#endif
