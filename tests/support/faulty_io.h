/* Stands between the store and its files, through the linker's --wrap, to fail, stall or record their I/O. It sees the
 * thread pool's I/O but not io_uring's, so open the store with `no_io_uring`. */
#ifndef HX_TESTS_FAULTY_IO_H
#define HX_TESTS_FAULTY_IO_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum io_fault { IO_WORKS, IO_FAILS, IO_STALLS, IO_IS_SHORT } io_fault;

/* A stall lasts until its variable changes. */
extern _Atomic io_fault block_reads, block_writes, block_syncs, catalog_writes;
extern atomic_size_t spared_read_bytes; /* reads that end within these first bytes of the file suffer nothing */
extern const char *_Atomic spared_dir;  /* nor do files with this in their paths, which are not recorded either */

/* Starts recording every write and sync of the next store that is opened. */
void io_record_start(void);
void io_record_stop(void);
/* How many steps have been recorded so far. */
size_t io_record_length(void);
/* Makes `dir` what a power cut after `count` steps could leave: all that was synced, and a random choice of the other
 * sectors and renames. With the seed IO_KEEP_ALL, what a kill would leave. */
enum { IO_KEEP_ALL = 0 };
void io_record_cut_power(size_t count, uint64_t seed, const char *dir, size_t block_file_bytes);
void io_record_free(void);

#endif
