#include "kvstore/segment/key_db.h"

#include "base/file.h"
#include "base/log.h"

#include <endian.h>
#include <fcntl.h>
#include <rocksdb/c.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TABLE_FORMAT = 5, LOG_LEVEL_NONE = 6, LOG_BYTES = 16 * 1024, BUDGET_PER_MEMTABLE = 16 };

struct hx_key_db {
    rocksdb_t *db;
    rocksdb_readoptions_t *read_options;
    rocksdb_writeoptions_t *write_options;
};

/* An entry's key is the segment's id, big-endian so that entries sort by it. Its value is the checksum of the segment's
 * whole header, then the header as far as its keys. */
static size_t keys_end(uint64_t slots)
{
    return sizeof(hx_segment_header) + slots * sizeof(hx_key);
}

static void note_failure(char *error)
{
    if (error)
        hx_log(HX_LOG_DEBUG, "RocksDB: %s", error);
    rocksdb_free(error);
}

/* Small files and buffers throughout, as they count against the budgets. */
static rocksdb_t *open_database(const char *path, uint64_t budget_bytes, bool read_only, char **error_out)
{
    rocksdb_options_t *options = rocksdb_options_create();
    rocksdb_block_based_table_options_t *table = rocksdb_block_based_options_create();
    rocksdb_block_based_options_set_format_version(table, TABLE_FORMAT);
    rocksdb_options_set_block_based_table_factory(options, table);
    rocksdb_options_set_create_if_missing(options, !read_only);
    rocksdb_options_set_compression(options, rocksdb_no_compression);
    rocksdb_options_set_write_buffer_size(options, HX_MIN(budget_bytes / BUDGET_PER_MEMTABLE, 4 * HX_MIB));
    rocksdb_options_set_level0_file_num_compaction_trigger(options, 2);
    rocksdb_options_set_level_compaction_dynamic_level_bytes(options, 1);
    rocksdb_options_set_manifest_preallocation_size(options, 0);
    rocksdb_options_set_max_manifest_file_size(options, LOG_BYTES);
    rocksdb_options_set_info_log_level(options, LOG_LEVEL_NONE);
    rocksdb_options_set_max_log_file_size(options, LOG_BYTES);
    rocksdb_options_set_keep_log_file_num(options, 1);
    rocksdb_options_set_stats_dump_period_sec(options, 0);
    rocksdb_options_set_stats_persist_period_sec(options, 0);
    rocksdb_options_set_max_file_opening_threads(options, 1);
    rocksdb_t *db =
        read_only ? rocksdb_open_for_read_only(options, path, 0, error_out) : rocksdb_open(options, path, error_out);
    rocksdb_block_based_options_destroy(table);
    rocksdb_options_destroy(options);
    return db;
}

/* Takes RocksDB's error over. */
static hx_status fail(hx_status status, const char *what, const char *path, char *error)
{
    hx_error_set("the index in %s %s: %s", path, what, error);
    rocksdb_free(error);
    return status;
}

/* Reads every entry, since RocksDB finds damage in a table file only then, and never mends it. */
static hx_status open_whole(const char *path, uint64_t budget_bytes, bool read_only, hx_key_db **keys_out)
{
    char *error = NULL;
    rocksdb_t *db = open_database(path, budget_bytes, read_only, &error);
    if (!db)
        return fail(HX_CORRUPT, "cannot be opened", path, error);
    hx_key_db *keys = malloc(sizeof *keys);
    if (!keys) {
        rocksdb_close(db);
        return HX_OUT_OF_MEMORY();
    }
    *keys = (hx_key_db){db, rocksdb_readoptions_create(), rocksdb_writeoptions_create()};
    rocksdb_writeoptions_disable_WAL(keys->write_options, 1);
    rocksdb_iterator_t *entries = rocksdb_create_iterator(db, keys->read_options);
    for (rocksdb_iter_seek_to_first(entries); rocksdb_iter_valid(entries);)
        rocksdb_iter_next(entries);
    rocksdb_iter_get_error(entries, &error);
    rocksdb_iter_destroy(entries);
    if (error) {
        hx_key_db_close(keys);
        return fail(HX_CORRUPT, "is damaged", path, error);
    }
    *keys_out = keys;
    return HX_OK;
}

/* Built with assertions, as Debian's is, RocksDB aborts when it cannot write its own log. With the log's level at none
 * it writes there only while it opens, so it is enough to know that a little can be written now. */
static hx_status check_writable(const char *dir)
{
    hx_path path;
    HX_TRY(hx_path_format(&path, "%s.probe", dir));
    int fd = open(path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return hx_file_fail("create", path.text);
    unlink(path.text);
    hx_status status = hx_file_write_zeros(fd, dir, 0, 4 * (uint64_t)LOG_BYTES);
    close(fd);
    return status;
}

hx_status hx_key_db_open(const char *path, uint64_t budget_bytes, hx_key_db **keys_out)
{
    HX_TRY(check_writable(path));
    if (hx_dir_create(path, 0700) == HX_OK && open_whole(path, budget_bytes, false, keys_out) == HX_OK)
        return HX_OK;
    hx_log(HX_LOG_WARNING, "%s; rebuilding it", hx_last_error());
    HX_TRY(hx_dir_remove(path));
    HX_TRY(hx_dir_create(path, 0700));
    return open_whole(path, budget_bytes, false, keys_out);
}

hx_status hx_key_db_inspect(const char *path, hx_key_db **keys_out)
{
    return access(path, F_OK) == 0 ? open_whole(path, HX_GIB, true, keys_out) : hx_file_fail("open", path);
}

hx_status hx_key_db_save(hx_key_db *keys)
{
    char *error = NULL;
    rocksdb_flushoptions_t *options = rocksdb_flushoptions_create();
    rocksdb_flush(keys->db, options, &error);
    rocksdb_flushoptions_destroy(options);
    return error ? fail(HX_IO, "cannot be written", "the data directory", error) : HX_OK;
}

void hx_key_db_close(hx_key_db *keys)
{
    if (!keys)
        return;
    rocksdb_close(keys->db); /* flushes the memtable */
    rocksdb_readoptions_destroy(keys->read_options);
    rocksdb_writeoptions_destroy(keys->write_options);
    free(keys);
}

void hx_key_db_put(hx_key_db *keys, const hx_segment_header *header, uint64_t header_checksum)
{
    if (!keys)
        return;
    char value[sizeof header_checksum + sizeof *header + HX_MAX_SEGMENT_SLOTS * sizeof(hx_key)], *error = NULL;
    uint64_t key = htobe64(header->id);
    memcpy(value, &header_checksum, sizeof header_checksum);
    memcpy(value + sizeof header_checksum, header, keys_end(header->slots));
    rocksdb_put(keys->db, keys->write_options, (const char *)&key, sizeof key, value,
                sizeof header_checksum + keys_end(header->slots), &error);
    note_failure(error);
}

bool hx_key_db_get(hx_key_db *keys, const hx_segment_record *segment, hx_segment_header *header_out)
{
    if (!keys)
        return false;
    uint64_t key = htobe64(segment->id);
    size_t size = 0, checksum_bytes = sizeof segment->header_checksum;
    char *error = NULL;
    char *value = rocksdb_get(keys->db, keys->read_options, (const char *)&key, sizeof key, &size, &error);
    bool found = value && size == checksum_bytes + keys_end(segment->slots) &&
                 memcmp(value, &segment->header_checksum, checksum_bytes) == 0;
    if (found)
        memcpy(header_out, value + checksum_bytes, size - checksum_bytes);
    rocksdb_free(value);
    note_failure(error);
    return found;
}

void hx_key_db_delete(hx_key_db *keys, uint64_t segment_id)
{
    if (!keys)
        return;
    uint64_t key = htobe64(segment_id);
    char *error = NULL;
    rocksdb_delete(keys->db, keys->write_options, (const char *)&key, sizeof key, &error);
    note_failure(error);
}

void hx_key_db_keep(hx_key_db *keys, const hx_segment_record *segments, size_t count)
{
    if (!keys)
        return;
    rocksdb_iterator_t *entries = rocksdb_create_iterator(keys->db, keys->read_options);
    size_t next = 0;
    for (rocksdb_iter_seek_to_first(entries); rocksdb_iter_valid(entries); rocksdb_iter_next(entries)) {
        size_t size;
        const char *bytes = rocksdb_iter_key(entries, &size);
        uint64_t key = 0;
        memcpy(&key, bytes, HX_MIN(size, sizeof key));
        while (next < count && segments[next].id < be64toh(key))
            next++;
        if (next == count || segments[next].id != be64toh(key))
            hx_key_db_delete(keys, be64toh(key));
    }
    rocksdb_iter_destroy(entries);
}
