/* Two ways to say which blocks are deleted. Both borrow their keys. */
#ifndef HX_KVSTORE_SCHEMA_DELETION_H
#define HX_KVSTORE_SCHEMA_DELETION_H

#include "kvstore/schema/namespace.h"

/* Consecutive blocks of one context, unless they are scattered. */
typedef struct hx_delete_set {
    const hx_namespace *space;
    const hx_key *keys;
    hx_range depths;
    bool scattered;     /* as they are without fixed depths: only the count of `depths` means anything */
    bool and_evicted;   /* in place of any keys, all that has no pin; a purge also erases what was lost before */
    bool silent;        /* to the delete listener */
    uint32_t own_pins;  /* a block that more named contexts than this have come to pin is left */
    bool spares_bucket; /* the delete has come from there */
} hx_delete_set;

/* What a delete listener is told. */
typedef struct hx_deletion {
    hx_namespace_spec spec;
    const hx_key *keys; /* whether the store had their blocks or not */
    size_t count;
    bool everything; /* in the namespace, whatever the keys */
    bool purge;
} hx_deletion;

#endif
