/* Records what the store does to the files under one directory, and plays it back as a crash would leave them. A sync
 * of a file makes its bytes and size durable, and a sync of a directory its names; nothing else is ordered. RocksDB's
 * directory is left as it is. One thread controls the recording, while the store is closed. */
#ifndef HX_TESTS_IO_RECORD_H
#define HX_TESTS_IO_RECORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Forgets any earlier recording. What `root` holds now is durable. */
void io_record_start(const char *root);
void io_record_stop(void);
/* How many steps have been recorded so far. Any thread, at any time. */
size_t io_record_length(void);
/* Makes the root what a power cut after `count` steps could leave: all that was synced, and a random choice of the
 * other sectors, sizes and names. With the seed IO_KEEP_ALL, what a kill would leave. */
enum { IO_KEEP_ALL = 0 };
void io_record_cut_power(size_t count, uint64_t seed);
/* Goes on from that step, after a kill or a clean stop: what was not synced still is not. */
void io_record_resume(size_t count);
void io_record_free(void);

/* For faulty_io.c, after each call. Any thread. */
void io_note_create(const char *path, bool directory);
/* With no `to`, a removal. */
void io_note_rename(const char *from, const char *to);
/* With no `bytes`, zeros. */
void io_note_write(const char *path, size_t offset, const void *bytes, size_t size);
void io_note_resize(const char *path, size_t size);
/* `covers` is the length when the sync began. As in Linux, no later sync makes up for one that failed. */
void io_note_sync(const char *path, size_t covers, bool worked);

#endif
