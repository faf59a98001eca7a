#include "client/owners.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/log.h"

#include <stdlib.h>
#include <string.h>

/* docs/guides/clients.md states these. */
enum { OWNER_STALL_MS = 3 * 1000, BACKOFF_MS = 30 * 1000, SUSPEND_MS = 60 * 1000 };
/* Members come and go, so one that no get has named for this long is dropped. */
enum { UNUSED_MS = 10 * 60 * 1000 };

bool hx_owners_wanted(const hx_client *client)
{
    return !client->options.relay_only && hx_now_ns() >= client->next_locating_ns;
}

void hx_owners_suspend(hx_client *client)
{
    client->next_locating_ns = hx_deadline_in_ms(SUSPEND_MS);
}

static void remove_owner(hx_endpoint *owner)
{
    hx_list_remove(&owner->link);
    hx_endpoint_disconnect(owner);
    free(owner);
}

/* Under the client's mutex. */
static hx_endpoint *find_or_add(hx_client *client, const hx_address *address)
{
    int64_t stale_ns = hx_deadline_in_ms(-UNUSED_MS);
    hx_endpoint *found = NULL;
    HX_LIST_EACH (link, &client->owners) {
        hx_endpoint *owner = HX_CONTAINER(link, hx_endpoint, link);
        if (owner->address.port == address->port && !strcmp(owner->address.host, address->host))
            found = owner;
        else if (!owner->users && owner->released_ns < stale_ns)
            remove_owner(owner);
    }
    if (!found && (found = malloc(sizeof *found))) {
        *found = (hx_endpoint){.address = *address, .stall_ms = HX_MIN(OWNER_STALL_MS, client->server.stall_ms)};
        hx_list_insert_before(&client->owners, &found->link);
    }
    return found;
}

hx_endpoint *hx_owner_hold(hx_client *client, const char *address)
{
    hx_address parsed;
    /* A server elsewhere must not send the client, with its token, to a socket of this host. */
    if (hx_address_parse(address, &parsed) != HX_OK || (parsed.is_unix && !client->server.address.is_unix) ||
        (hx_address_is_local(&parsed) && !hx_address_is_local(&client->server.address)))
        return NULL;
    pthread_mutex_lock(&client->mutex);
    hx_endpoint *owner = find_or_add(client, &parsed);
    if (owner)
        owner->users++;
    pthread_mutex_unlock(&client->mutex);
    return owner;
}

void hx_owner_release(hx_client *client, hx_endpoint *owner)
{
    if (!owner)
        return;
    pthread_mutex_lock(&client->mutex);
    owner->users--;
    owner->released_ns = hx_now_ns();
    pthread_mutex_unlock(&client->mutex);
}

void hx_owners_free(hx_client *client)
{
    HX_LIST_EACH (link, &client->owners)
        remove_owner(HX_CONTAINER(link, hx_endpoint, link));
}

bool hx_owner_usable(const hx_client *client, const hx_endpoint *owner)
{
    return owner && hx_owners_wanted(client) && hx_now_ns() >= owner->retry_after_ns;
}

bool hx_owner_note_failure(hx_endpoint *owner, hx_status status)
{
    hx_log(HX_LOG_DEBUG, "cannot read a run from %s: %s", hx_address_format(&owner->address).text, hx_last_error());
    if (status == HX_NOT_FOUND || status == HX_CORRUPT || status == HX_BUSY)
        return false;
    owner->retry_after_ns = hx_deadline_in_ms(BACKOFF_MS);
    return true;
}
