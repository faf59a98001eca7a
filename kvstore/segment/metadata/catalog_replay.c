#include "kvstore/segment/metadata/catalog_replay.h"

#include "base/file.h"
#include "kvstore/segment/metadata/name_records.h"

#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define WINDOW_BYTES HX_MIB

typedef struct replayer {
    hx_replay *out;
    hx_names *names;
    hx_name_reader name_reader;
    hx_found_space *last_space;
} replayer;

static int by_digest(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(hx_key));
}

/* NULL when out of memory. */
static hx_found_space *space_of(replayer *state, const hx_key *digest)
{
    if (state->last_space && hx_key_equal(&state->last_space->digest, digest))
        return state->last_space;
    hx_found_space **known = tfind(digest, &state->out->spaces, by_digest), *added;
    if (known)
        return state->last_space = *known;
    if (!(added = malloc(sizeof *added)))
        return NULL;
    *added = (hx_found_space){.digest = *digest};
    if (tsearch(added, &state->out->spaces, by_digest))
        return state->last_space = added;
    free(added);
    return NULL;
}

/* A namespace's segments outlive its last name for a while, so they must not pass to a later one of the same spec. */
static hx_status note_deletion(replayer *state, const hx_record *record)
{
    hx_name *entry = hx_name_of_record(state->names, &record->name);
    for (hx_namespace *group = entry ? entry->space : NULL; group && group->names == 1;
         group = hx_namespace_next_group(group)) {
        hx_found_space *found = space_of(state, &group->digest);
        if (!found)
            return HX_OUT_OF_MEMORY();
        found->deleted_sequence = record->sequence;
    }
    return HX_OK;
}

static hx_status apply(replayer *state, const hx_record *record)
{
    hx_replay *out = state->out;
    const hx_segment_record *own = &record->segment;
    bool stopped = record->type == HX_RECORD_SEGMENT && own->id == HX_CLEAN_STOP_ID;
    out->last_unchecked_id = stopped && !out->lost_records ? own->offset : UINT64_MAX;
    if (record->type == HX_RECORD_NAME_DELETED)
        HX_TRY(note_deletion(state, record));
    if (record->type != HX_RECORD_SEGMENT)
        return hx_name_reader_apply(&state->name_reader, record, state->names);
    const hx_found_space *of = space_of(state, &own->namespace_digest);
    if (!of)
        return HX_OUT_OF_MEMORY();
    out->segments[out->count++] =
        (hx_found_segment){own->id, record->sequence, own->offset, own->live, own->header_checksum,
                           of,      own->first_depth, own->slots,  own->drive};
    return HX_OK;
}

/* Applies the records that start before `end`, and says where the next does. It skips what fails its checksum: a torn
 * end, or damage that the record's other copy makes good. */
static hx_status replay_window(replayer *state, const char *bytes, size_t size, size_t end, size_t *used_out)
{
    hx_replay *out = state->out;
    size_t offset = 0;
    while (offset < end) {
        hx_record record;
        size_t length = hx_record_decode(bytes + offset, size - offset, &record);
        if (length && 2 * length <= size - offset && memcmp(bytes + offset, bytes + offset + length, length) == 0)
            offset += length;
        offset += length ? length : 1;
        out->skipped_bytes += !length;
        if (!length || record.sequence <= out->last_sequence)
            continue;
        if (out->last_sequence)
            out->lost_records += record.sequence - out->last_sequence - 1;
        out->last_sequence = record.sequence;
        HX_TRY(apply(state, &record));
    }
    *used_out = offset;
    return HX_OK;
}

static hx_status replay_file(replayer *state, int fd, const char *path)
{
    struct stat about;
    if (fstat(fd, &about) != 0)
        return hx_file_fail("read", path);
    uint64_t file_bytes = state->out->file_bytes = (uint64_t)about.st_size;
    state->out->segments = malloc((file_bytes / sizeof(hx_segment_record) + 1) * sizeof(hx_found_segment));
    char *bytes = malloc(WINDOW_BYTES);
    hx_status status = state->out->segments && bytes ? HX_OK : HX_OUT_OF_MEMORY();
    for (size_t offset = 0, used = 0; status == HX_OK && offset < file_bytes; offset += used) {
        size_t size = HX_MIN(file_bytes - offset, WINDOW_BYTES);
        size_t end = offset + size == file_bytes ? size : size - HX_MAX_ENCODED_RECORD;
        status = hx_file_read_at(fd, path, bytes, size, offset);
        if (status == HX_OK)
            status = replay_window(state, bytes, size, end, &used);
    }
    free(bytes);
    return status;
}

static int by_id(const void *first, const void *second)
{
    const hx_found_segment *a = first, *b = second;
    return a->id != b->id ? HX_COMPARE(a->id, b->id) : HX_COMPARE(a->sequence, b->sequence);
}

static void keep_last_states(hx_replay *out)
{
    size_t kept = 0;
    qsort(out->segments, out->count, sizeof *out->segments, by_id);
    for (const hx_found_segment *found = out->segments, *end = found + out->count; found < end; found++) {
        out->last_segment_id = found->id;
        if (found->live && found->sequence > found->of->deleted_sequence &&
            (found + 1 == end || found[1].id != found->id))
            out->segments[kept++] = *found;
    }
    out->count = kept;
}

static void find_namespaces(hx_replay *out, const hx_names *names)
{
    HX_LIST_EACH (link, &names->list) {
        for (hx_namespace *group = HX_CONTAINER(link, hx_name, link)->space; group;
             group = hx_namespace_next_group(group)) {
            hx_found_space **found = tfind(&group->digest, &out->spaces, by_digest);
            if (found)
                (*found)->space = group;
        }
    }
}

hx_status hx_replay_read(const char *path, hx_names *names, hx_replay *replay_out)
{
    *replay_out = (hx_replay){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return hx_file_fail("open", path);
    hx_status status = replay_file(&(replayer){.out = replay_out, .names = names}, fd, path);
    close(fd);
    HX_TRY(status);
    keep_last_states(replay_out);
    find_namespaces(replay_out, names);
    return HX_OK;
}

void hx_replay_destroy(hx_replay *replay)
{
    free(replay->segments);
    tdestroy(replay->spaces, free);
}
