#include "kvstore/segment/metadata/key_db.h"

#include "base/file.h"
#include "base/log.h"
#include "base/worker.h"

#include <endian.h>
#include <fcntl.h>
#include <pthread.h>
#include <rocksdb/c.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TABLE_FORMAT = 5, LOG_LEVEL_NONE = 6, LOG_BYTES = 16 * 1024, BUDGET_PER_MEMTABLE = 16 };

enum { MAX_QUEUED_CHANGES = 16384, READAHEAD_BYTES = 1 << 20 };

/* An entry's key is the segment's id, big-endian so that entries sort by it. Its value is the checksum of the segment's
 * whole header, then the header as far as its keys. */
struct hx_key_db {
    hx_path path;
    uint64_t budget_bytes;
    pthread_rwlock_t replacing;
    rocksdb_t *db; /* NULL if a damaged one could not be replaced */
    rocksdb_readoptions_t *read_options;
    rocksdb_writeoptions_t *write_options;
    hx_worker *worker;
    atomic_size_t queued_changes;
    /* The walking thread's own: */
    rocksdb_iterator_t *walk;
    uint64_t last_stale_id;
    bool was_replaced;
};

typedef struct change {
    hx_job job;
    hx_key_db *keys;
    uint64_t segment_id;
    size_t size; /* 0 for a delete */
    char value[];
} change;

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

/* The lock is held, for reading at least. */
static void write_entry(hx_key_db *keys, uint64_t segment_id, const char *value, size_t size)
{
    uint64_t key = htobe64(segment_id);
    char *error = NULL;
    if (keys->db && size)
        rocksdb_put(keys->db, keys->write_options, (const char *)&key, sizeof key, value, size, &error);
    else if (keys->db)
        rocksdb_delete(keys->db, keys->write_options, (const char *)&key, sizeof key, &error);
    note_failure(error);
}

static uint64_t id_at(const rocksdb_iterator_t *entries)
{
    size_t size;
    const char *bytes = rocksdb_iter_key(entries, &size);
    uint64_t key = 0;
    memcpy(&key, bytes, HX_MIN(size, sizeof key));
    return be64toh(key);
}

/* RocksDB finds damage in a table file only when it reads there, and never mends it. Destroys the iterator. */
static hx_status end_iteration(const hx_key_db *keys, rocksdb_iterator_t *entries)
{
    char *error = NULL;
    rocksdb_iter_get_error(entries, &error);
    rocksdb_iter_destroy(entries);
    return error ? fail(HX_CORRUPT, "is damaged", keys->path.text, error) : HX_OK;
}

static hx_status open_files(hx_key_db *keys, bool read_only)
{
    char *error = NULL;
    if (!read_only)
        HX_TRY(hx_dir_create(keys->path.text, 0700));
    keys->db = open_database(keys->path.text, keys->budget_bytes, read_only, &error);
    return keys->db ? HX_OK : fail(HX_CORRUPT, "cannot be opened", keys->path.text, error);
}

static hx_status create(const char *path, uint64_t budget_bytes, hx_key_db **keys_out)
{
    hx_key_db *keys = *keys_out = malloc(sizeof *keys);
    if (!keys)
        return HX_OUT_OF_MEMORY();
    *keys = (hx_key_db){.budget_bytes = budget_bytes,
                        .replacing = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
                        .read_options = rocksdb_readoptions_create(),
                        .write_options = rocksdb_writeoptions_create()};
    rocksdb_readoptions_set_fill_cache(keys->read_options, 0); /* no entry is read twice */
    rocksdb_writeoptions_disable_WAL(keys->write_options, 1);
    return hx_path_format(&keys->path, "%s", path);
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

/* This thread's error is the cause. */
static hx_status replace(hx_key_db *keys)
{
    hx_log(HX_LOG_WARNING, "%s; rebuilding it", hx_last_error());
    pthread_rwlock_wrlock(&keys->replacing);
    if (keys->db)
        rocksdb_close(keys->db);
    keys->db = NULL;
    hx_status status = hx_dir_remove(keys->path.text);
    if (status == HX_OK)
        status = check_writable(keys->path.text);
    if (status == HX_OK)
        status = open_files(keys, false);
    pthread_rwlock_unlock(&keys->replacing);
    return status;
}

static hx_status delete_after(hx_key_db *keys, uint64_t segment_id)
{
    rocksdb_iterator_t *entries = rocksdb_create_iterator(keys->db, keys->read_options);
    uint64_t key = htobe64(segment_id + 1);
    for (rocksdb_iter_seek(entries, (const char *)&key, sizeof key); rocksdb_iter_valid(entries);
         rocksdb_iter_next(entries))
        write_entry(keys, id_at(entries), NULL, 0);
    return end_iteration(keys, entries);
}

static hx_status start(hx_key_db *keys, uint64_t last_segment_id)
{
    HX_TRY(check_writable(keys->path.text));
    if (open_files(keys, false) != HX_OK || delete_after(keys, last_segment_id) != HX_OK)
        HX_TRY(replace(keys));
    return hx_worker_open(&keys->worker);
}

static hx_status read_all(hx_key_db *keys)
{
    HX_TRY(open_files(keys, true));
    rocksdb_iterator_t *entries = rocksdb_create_iterator(keys->db, keys->read_options);
    for (rocksdb_iter_seek_to_first(entries); rocksdb_iter_valid(entries);)
        rocksdb_iter_next(entries);
    return end_iteration(keys, entries);
}

static hx_status hand_over(hx_status status, hx_key_db *keys, hx_key_db **keys_out)
{
    if (status == HX_OK)
        *keys_out = keys;
    else
        hx_key_db_close(keys);
    return status;
}

hx_status hx_key_db_open(const char *path, uint64_t budget_bytes, uint64_t last_segment_id, hx_key_db **keys_out)
{
    hx_key_db *keys;
    hx_status status = create(path, budget_bytes, &keys);
    return hand_over(status == HX_OK ? start(keys, last_segment_id) : status, keys, keys_out);
}

hx_status hx_key_db_inspect(const char *path, hx_key_db **keys_out)
{
    if (access(path, F_OK) != 0)
        return hx_file_fail("open", path);
    hx_key_db *keys;
    hx_status status = create(path, HX_GIB, &keys);
    return hand_over(status == HX_OK ? read_all(keys) : status, keys, keys_out);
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
    hx_worker_close(keys->worker, INT64_MAX);
    if (keys->db)
        rocksdb_close(keys->db); /* flushes the memtable */
    rocksdb_readoptions_destroy(keys->read_options);
    rocksdb_writeoptions_destroy(keys->write_options);
    free(keys);
}

/* ---- Changes */

/* Without a header it is a delete. NULL when out of memory. */
static change *describe_change(hx_key_db *keys, uint64_t segment_id, const hx_segment_header *header,
                               uint64_t header_checksum)
{
    size_t size = header ? sizeof header_checksum + hx_segment_keys_end(header->slots) : 0;
    change *own = malloc(sizeof *own + size);
    if (!own)
        return NULL;
    *own = (change){.keys = keys, .segment_id = segment_id, .size = size};
    if (header) {
        memcpy(own->value, &header_checksum, sizeof header_checksum);
        memcpy(own->value + sizeof header_checksum, header, size - sizeof header_checksum);
    }
    keys->queued_changes++;
    return own;
}

static void run_change(hx_job *job)
{
    change *own = HX_CONTAINER(job, change, job);
    pthread_rwlock_rdlock(&own->keys->replacing);
    write_entry(own->keys, own->segment_id, own->value, own->size);
    pthread_rwlock_unlock(&own->keys->replacing);
    own->keys->queued_changes--;
    free(own);
}

static void post_change(hx_key_db *keys, uint64_t segment_id, const hx_segment_header *header, uint64_t header_checksum)
{
    change *own = keys && keys->queued_changes < MAX_QUEUED_CHANGES
                      ? describe_change(keys, segment_id, header, header_checksum)
                      : NULL;
    if (own) {
        own->job.run = run_change;
        hx_worker_post(keys->worker, &own->job);
    }
}

void hx_key_db_put(hx_key_db *keys, const hx_segment_header *header, uint64_t header_checksum)
{
    post_change(keys, header->id, header, header_checksum);
}

void hx_key_db_delete(hx_key_db *keys, uint64_t segment_id)
{
    post_change(keys, segment_id, NULL, 0);
}

void hx_key_db_put_now(hx_key_db *keys, const hx_segment_header *header, uint64_t header_checksum)
{
    change *own = keys ? describe_change(keys, header->id, header, header_checksum) : NULL;
    if (own)
        run_change(&own->job);
}

/* ---- Reads */

static bool take_value(const char *value, size_t size, const hx_segment_record *segment, hx_segment_header *header_out)
{
    size_t checksum_bytes = sizeof segment->header_checksum;
    bool found = value && size == checksum_bytes + hx_segment_keys_end(segment->slots) &&
                 memcmp(value, &segment->header_checksum, checksum_bytes) == 0;
    if (found)
        memcpy(header_out, value + checksum_bytes, size - checksum_bytes);
    return found;
}

bool hx_key_db_get(hx_key_db *keys, const hx_segment_record *segment, hx_segment_header *header_out)
{
    if (!keys)
        return false;
    uint64_t key = htobe64(segment->id);
    size_t size = 0;
    char *error = NULL, *value = NULL;
    pthread_rwlock_rdlock(&keys->replacing);
    if (keys->db)
        value = rocksdb_get(keys->db, keys->read_options, (const char *)&key, sizeof key, &size, &error);
    pthread_rwlock_unlock(&keys->replacing);
    bool found = take_value(value, size, segment, header_out);
    rocksdb_free(value);
    note_failure(error);
    return found;
}

/* Only the walking thread replaces the database, so it needs no lock to use it. */
void hx_key_db_begin_walk(hx_key_db *keys, uint64_t last_stale_id)
{
    if (!keys || !keys->db)
        return;
    rocksdb_readoptions_t *options = rocksdb_readoptions_create();
    rocksdb_readoptions_set_fill_cache(options, 0);
    rocksdb_readoptions_set_readahead_size(options, READAHEAD_BYTES);
    keys->walk = rocksdb_create_iterator(keys->db, options);
    rocksdb_readoptions_destroy(options);
    keys->last_stale_id = last_stale_id;
    rocksdb_iter_seek_to_first(keys->walk);
}

static void close_walk(hx_key_db *keys)
{
    hx_status status = end_iteration(keys, keys->walk);
    keys->walk = NULL;
    if (status == HX_OK)
        return;
    keys->was_replaced = true;
    if (replace(keys) != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; going on without the index, which only makes starts slower", hx_last_error());
}

/* Leaves the walk at the first entry from this id on, or closes it. */
static void pass_over(hx_key_db *keys, uint64_t segment_id)
{
    for (uint64_t id; rocksdb_iter_valid(keys->walk) && (id = id_at(keys->walk)) < segment_id;
         rocksdb_iter_next(keys->walk))
        if (id <= keys->last_stale_id)
            write_entry(keys, id, NULL, 0);
    if (!rocksdb_iter_valid(keys->walk))
        close_walk(keys);
}

bool hx_key_db_walk_to(hx_key_db *keys, const hx_segment_record *segment, hx_segment_header *header_out)
{
    if (keys && keys->walk)
        pass_over(keys, segment->id);
    if (!keys || !keys->walk || id_at(keys->walk) != segment->id)
        return false;
    size_t size;
    const char *value = rocksdb_iter_value(keys->walk, &size);
    bool found = take_value(value, size, segment, header_out);
    rocksdb_iter_next(keys->walk);
    return found;
}

bool hx_key_db_end_walk(hx_key_db *keys, bool finish)
{
    if (keys && keys->walk && finish)
        pass_over(keys, keys->last_stale_id + 1);
    if (keys && keys->walk)
        close_walk(keys);
    return !keys || !keys->was_replaced;
}
