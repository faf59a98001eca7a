/* What a server keeps of a bucket in its data directory: who it is there, how far it has applied the log's deletes, and
 * its own deletes that have yet to reach the log. Each file ends with a checksum. */
#include "base/hex.h"
#include "kvstore/bucket/private.h"
#include "kvstore/segment/metadata/format.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>

#define DELETE_FILE "delete-"
enum { NUMBER_DIGITS = 16, URL_DIGEST_BYTES = 8 };

static hx_status write_file(const char *path, const void *bytes, size_t size)
{
    hx_buffer file = {0};
    uint64_t checksum = hx_checksum(bytes, size);
    hx_status status = hx_buffer_append(&file, bytes, size);
    if (status == HX_OK)
        status = hx_buffer_append(&file, &checksum, sizeof checksum);
    if (status == HX_OK)
        status = hx_file_replace(path, file.bytes, file.size);
    free(file.bytes);
    return status;
}

static hx_status read_file(const char *path, hx_buffer *file_out)
{
    char *bytes;
    size_t size;
    uint64_t checksum = 0;
    HX_TRY(hx_file_read(path, HX_GIB, &bytes, &size));
    if (size > sizeof checksum)
        memcpy(&checksum, bytes + (size -= sizeof checksum), sizeof checksum);
    if (checksum != hx_checksum(bytes, size)) {
        free(bytes);
        return HX_FAIL(HX_CORRUPT, "%s is damaged; remove it, and repeat any delete that had not reached the bucket",
                       path);
    }
    *file_out = (hx_buffer){bytes, size, size};
    return HX_OK;
}

static hx_status delete_path(const hx_bucket *bucket, uint64_t number, hx_path *path_out)
{
    return hx_path_format(path_out, "%s/" DELETE_FILE "%0*" PRIx64, bucket->dir.text, NUMBER_DIGITS, number);
}

hx_status hx_journal_add(const hx_bucket *bucket, const hx_log_change *change)
{
    hx_path path;
    HX_TRY(delete_path(bucket, change->number, &path));
    return *bucket->dir.text ? write_file(path.text, change->record.bytes, change->record.size) : HX_OK;
}

hx_status hx_journal_remove(const hx_bucket *bucket, uint64_t number)
{
    hx_path path;
    HX_TRY(delete_path(bucket, number, &path));
    return *bucket->dir.text ? hx_file_remove(path.text) : HX_OK;
}

hx_status hx_journal_save_state(const hx_bucket *bucket, hx_bucket_state state)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s/state", bucket->dir.text));
    return *bucket->dir.text ? write_file(path.text, &state, sizeof state) : HX_OK;
}

static hx_status load_state(hx_bucket *bucket)
{
    hx_path path;
    hx_buffer file;
    HX_TRY(hx_path_format(&path, "%s/state", bucket->dir.text));
    hx_status status = read_file(path.text, &file);
    if (status != HX_OK)
        return status == HX_NOT_FOUND ? HX_OK : status;
    memcpy(&bucket->state, file.bytes, HX_MIN(file.size, sizeof bucket->state));
    free(file.bytes);
    return HX_OK;
}

static int is_delete(const struct dirent *entry)
{
    return !strncmp(entry->d_name, DELETE_FILE, strlen(DELETE_FILE)) &&
           strlen(entry->d_name) == strlen(DELETE_FILE) + NUMBER_DIGITS;
}

static hx_status load_delete(hx_bucket *bucket, const char *name)
{
    uint64_t number = strtoull(name + strlen(DELETE_FILE), NULL, 16);
    hx_path path;
    hx_buffer record;
    HX_TRY(delete_path(bucket, number, &path));
    HX_TRY(read_file(path.text, &record));
    return hx_log_restore_delete(bucket, number, record);
}

hx_status hx_journal_open(hx_bucket *bucket, const char *data_dir)
{
    bucket->state.writer = hx_bucket_random_id();
    if (!data_dir)
        return HX_OK;
    const char *url = hx_s3_url(bucket->s3);
    char digits[2 * URL_DIGEST_BYTES + 1];
    hx_key digest = hx_digest_of("helixkv bucket", &(hx_digest_field){url, strlen(url)}, 1);
    hx_hex_format(digest.bytes, URL_DIGEST_BYTES, digits);
    HX_TRY(hx_path_format(&bucket->dir, "%s/bucket/%s", data_dir, digits));
    HX_TRY(hx_dir_create(bucket->dir.text, 0700));
    HX_TRY(load_state(bucket));
    struct dirent **entries;
    int count = scandir(bucket->dir.text, &entries, is_delete, alphasort);
    if (count < 0)
        return hx_file_fail("list", bucket->dir.text);
    hx_status status = HX_OK;
    for (int i = 0; i < count; i++) {
        status = status == HX_OK ? load_delete(bucket, entries[i]->d_name) : status;
        free(entries[i]);
    }
    free(entries);
    return status;
}
