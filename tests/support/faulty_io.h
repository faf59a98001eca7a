/* Stands between the store and its files, through the linker's --wrap, to fail, stall or record (io_record.h) their
 * I/O. It sees the thread pool's I/O but not io_uring's, so open the store with `no_io_uring`. Nor does it see
 * RocksDB's. */
#ifndef HX_TESTS_FAULTY_IO_H
#define HX_TESTS_FAULTY_IO_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum io_fault { IO_WORKS, IO_FAILS, IO_STALLS, IO_IS_SHORT } io_fault;

/* For every call of a kind. A stall lasts until its variable changes. */
extern _Atomic io_fault block_reads, block_writes, block_syncs, catalog_writes, directory_syncs;
extern atomic_size_t spared_read_bytes; /* reads that end within these first bytes of the file escape them, */
extern const char *_Atomic spared_dir;  /* and so do files with this in their paths */

/* For calls at random, on any of the store's files. */
typedef enum io_mishap {
    IO_DELAY,       /* so that completions are reordered */
    IO_SHORT,       /* a read or a write moves only its first part */
    IO_WRITE_ERROR, /* EIO or ENOSPC, after none or some of the bytes; renames, removals and erasures too */
    IO_SYNC_ERROR,
    IO_READ_ERROR, /* this and the next two are only for blocks.dat */
    IO_READ_FLIP,
    IO_WRITE_FLIP,
    IO_MISHAPS
} io_mishap;

extern atomic_uint io_chances[IO_MISHAPS];   /* in a thousand calls */
extern atomic_size_t io_mishaps[IO_MISHAPS]; /* counted before the store can notice */
extern _Atomic uint64_t io_seed;

#endif
