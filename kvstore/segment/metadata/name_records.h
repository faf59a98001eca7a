/* A namespace's name as the catalog has it: a record for each of its layer groups, and then its own. Needs no lock. */
#ifndef HX_KVSTORE_SEGMENT_METADATA_NAME_RECORDS_H
#define HX_KVSTORE_SEGMENT_METADATA_NAME_RECORDS_H

#include "kvstore/schema/namespace.h"
#include "kvstore/segment/metadata/format.h"

enum { HX_MAX_NAME_RECORDS = HX_MAX_GROUPS + 1 };

/* Returns how many. They must be written in a row. */
size_t hx_name_records(const hx_name *name, bool exists, hx_record records_out[HX_MAX_NAME_RECORDS]);

/* NULL if there is no such name. */
hx_name *hx_name_of_record(const hx_names *names, const hx_name_record *record);

/* Zeroed at the catalog's start. */
typedef struct hx_name_reader {
    hx_group_list groups;   /* in a row, */
    uint64_t last_sequence; /* up to this record */
} hx_name_reader;

/* Applies a record of a group or a name. A name whose records are not all there is left out. */
hx_status hx_name_reader_apply(hx_name_reader *reader, const hx_record *record, hx_names *names);

#endif
