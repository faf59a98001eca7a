/* The data directories of one store: their locks, their version, and which drive of the stripe each is. Drive 0 also
 * holds the catalog. Needs no lock. */
#ifndef HX_KVSTORE_SEGMENT_DATA_DIRS_H
#define HX_KVSTORE_SEGMENT_DATA_DIRS_H

#include "base/file.h"
#include "kvstore/segment/stripe_file.h"

#include <dirent.h>

#define HX_BLOCK_FILE "blocks.dat"
#define HX_CONTEXT_DIR "contexts"

typedef struct hx_data_dir {
    hx_path path;
    int lock_fd;     /* -1 until it has been created */
    uint32_t number; /* in the stripe and in the catalog; a drive that was dropped leaves a gap */
    uint64_t generation;
    bool joined; /* it was not this drive before, so the catalog's segments are not in it */
} hx_data_dir;

/* Zeroed is none. */
typedef struct hx_data_dirs {
    hx_data_dir items[HX_MAX_DRIVES]; /* in order of number */
    uint32_t count;
    uint32_t missing;        /* drives of the store that are not among them */
    hx_stripe_record stripe; /* drive 0's */
} hx_data_dirs;

/* Locks those of the options' directories that are in use, and writes nothing to the others. Refuses unless they are
 * all the drives of one store, each as it was last left. With `drops_missing` some may be absent, drive 0 too, and
 * unused ones are passed over. Release them after a failure as well. */
hx_status hx_data_dirs_claim(const hx_store_options *options, hx_data_dirs *dirs);
/* Creates and locks those that join. */
hx_status hx_data_dirs_create(hx_data_dirs *dirs);
/* Starts a new generation, in which these are the store's drives. A drive that cannot be written stays in its old one,
 * which is a failure only if the set of drives changes. */
hx_status hx_data_dirs_stamp(hx_data_dirs *dirs);
/* Makes them unused. It can be repeated after a crash. */
hx_status hx_data_dirs_erase(const hx_data_dirs *dirs);
void hx_data_dirs_release(hx_data_dirs *dirs);

/* Before the catalog in `dir` gets what only the newest format has. Atomic and durable; one thread at a time. */
hx_status hx_data_dir_raise_format(const char *dir);

/* 0 for a file that is missing. */
uint64_t hx_data_file_bytes(const char *dir, const char *name);
/* True also if that cannot be found out. */
bool hx_data_file_exists(const char *dir, const char *name);

/* NULL at the end, where errno is 0 unless the listing failed. */
const char *hx_data_dir_next_file(DIR *dir);
/* Whether it has the file of a named context. */
bool hx_data_dir_has_contexts(const char *data_dir);

#endif
