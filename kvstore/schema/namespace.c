#include "kvstore/schema/namespace.h"

#include "base/hex.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char NAME_CHARACTERS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-:/@";

hx_status hx_name_check(const char *kind, const char *name)
{
    size_t length = strspn(name, NAME_CHARACTERS);
    if (length < 1 || length > HX_MAX_NAME_BYTES || name[length])
        return HX_FAIL(HX_INVALID, "a %s's name is 1 to %d of the characters A-Z a-z 0-9 . _ - : / @", kind,
                       HX_MAX_NAME_BYTES);
    return HX_OK;
}

/* Starts a hidden name, which no user's can. */
enum { SHARDS_MARK = '~' };

static hx_status check_stored_name(const char *name)
{
    return hx_name_check("namespace", name + (*name == SHARDS_MARK && strlen(name) <= HX_MAX_NAME_BYTES));
}

static int compare(hx_link *link, const char *tenant, const char *name)
{
    const hx_name *entry = HX_CONTAINER(link, hx_name, link);
    int order = strcmp(entry->space->spec.tenant, tenant);
    return order ? order : strcmp(entry->text, name);
}

/* The list is sorted; this is where `name` is, or would go. */
static hx_link *place_of(const hx_names *names, const char *tenant, const char *name)
{
    hx_link *link = names->list.next;
    while (link != &names->list && compare(link, tenant, name) < 0)
        link = link->next;
    return link;
}

hx_status hx_names_find(const hx_names *names, const char *tenant, const char *name, hx_name **entry_out)
{
    HX_TRY(check_stored_name(name));
    hx_link *link = place_of(names, tenant, name);
    if (link == &names->list || compare(link, tenant, name) != 0)
        return HX_FAIL(HX_NOT_FOUND, "there is no namespace '%s'; see `helixkv namespace list`", name);
    *entry_out = HX_CONTAINER(link, hx_name, link);
    return HX_OK;
}

hx_status hx_namespace_find(const hx_names *names, const char *tenant, const char *name, hx_namespace **space_out)
{
    hx_name *entry;
    HX_TRY(hx_names_find(names, tenant, name, &entry));
    *space_out = entry->space;
    return HX_OK;
}

hx_namespace *hx_namespace_with_digest(const hx_names *names, const hx_key *digest)
{
    HX_LIST_EACH (link, &names->list) {
        for (hx_namespace *space = HX_CONTAINER(link, hx_name, link)->space; space;
             space = hx_namespace_next_group(space))
            if (hx_key_equal(&space->digest, digest))
                return space;
    }
    return NULL;
}

hx_namespace *hx_namespace_hold(hx_namespace *space)
{
    hx_namespace_group(space, 0)->holders++;
    return space;
}

void hx_namespace_release(hx_namespace *space)
{
    hx_namespace *first = hx_namespace_group(space, 0);
    if (--first->holders == 0)
        free(first);
}

/* NULL when out of memory. */
static hx_namespace *create_groups(const hx_names *names, const hx_namespace_spec *spec, bool holds_shards)
{
    hx_namespace *groups = malloc(hx_spec_group_count(spec) * sizeof *groups);
    for (uint32_t i = 0; groups && i < hx_spec_group_count(spec); i++) {
        groups[i] = (hx_namespace){.spec = *spec, .tenant = hx_tenant_find(names->tenants, spec->tenant)};
        groups[i].holds_shards = holds_shards;
        hx_spec_select_group(&groups[i].spec, i);
        groups[i].digest = hx_spec_digest(&groups[i].spec);
        groups[i].layer_bytes = hx_spec_layer_bytes(&groups[i].spec);
        groups[i].block_bytes = hx_spec_block_bytes(&groups[i].spec);
        hx_list_init(&groups[i].observers);
    }
    return groups;
}

/* `sign` is 1 or -1. */
static void count_name(hx_names *names, hx_namespace *space, int sign)
{
    names->count += (size_t)sign;
    for (; space; space = hx_namespace_next_group(space))
        space->names += (uint32_t)sign;
}

hx_status hx_names_add(hx_names *names, const char *name, const hx_namespace_spec *spec, hx_name **added_out)
{
    *added_out = NULL;
    const char *tenant = spec->tenant;
    HX_TRY(check_stored_name(name));
    HX_TRY(hx_spec_check(spec));
    hx_key digest = hx_spec_digest(spec);
    hx_namespace *space = hx_namespace_with_digest(names, &digest), *taken;
    if (hx_namespace_find(names, tenant, name, &taken) == HX_OK)
        return taken == space ? HX_OK
                              : HX_FAIL(HX_EXISTS,
                                        "namespace '%s' exists with another geometry or model; delete it "
                                        "or choose another name",
                                        name);
    if (names->count >= HX_MAX_NAMESPACES)
        return HX_FAIL(HX_NO_SPACE, "the store has its limit of %d namespaces; delete one", HX_MAX_NAMESPACES);
    hx_name *entry = calloc(1, sizeof *entry);
    if (entry && !space)
        space = create_groups(names, spec, *name == SHARDS_MARK);
    if (!entry || !space) {
        free(entry);
        return HX_OUT_OF_MEMORY();
    }
    entry->space = hx_namespace_hold(space);
    snprintf(entry->text, sizeof entry->text, "%s", name);
    hx_list_insert_before(place_of(names, tenant, name), &entry->link);
    count_name(names, space, 1);
    *added_out = entry;
    return HX_OK;
}

void hx_names_remove(hx_names *names, hx_name *entry)
{
    hx_list_remove(&entry->link);
    count_name(names, entry->space, -1);
    hx_namespace_release(entry->space);
    free(entry);
}

void hx_names_init(hx_names *names, const hx_tenant_table *tenants)
{
    *names = (hx_names){.tenants = tenants};
    hx_list_init(&names->list);
}

void hx_names_destroy(hx_names *names)
{
    HX_LIST_EACH (link, &names->list)
        hx_names_remove(names, HX_CONTAINER(link, hx_name, link));
}

hx_hidden_name hx_name_of_shards(const hx_namespace *space)
{
    hx_hidden_name name = {{SHARDS_MARK}};
    hx_hex_format(space->digest.bytes, HX_KEY_BYTES, name.text + 1);
    return name;
}

bool hx_name_is_hidden(const hx_name *name)
{
    return *name->text == SHARDS_MARK;
}

hx_namespace *hx_namespace_of_shards(const hx_names *names, const hx_namespace *space)
{
    hx_hidden_name name = hx_name_of_shards(space);
    hx_link *link = place_of(names, space->spec.tenant, name.text);
    bool found = link != &names->list && !compare(link, space->spec.tenant, name.text);
    return found ? HX_CONTAINER(link, hx_name, link)->space : NULL;
}
