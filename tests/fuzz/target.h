/* The parsers under fuzzing. One program has them all: `fuzz --target=NAME [libFuzzer's flags] CORPUS`. */
#ifndef HX_TESTS_FUZZ_TARGET_H
#define HX_TESTS_FUZZ_TARGET_H

#include "base/file.h"
#include "tests/support/check.h"

typedef struct fuzz_target {
    const char *name;
    /* Any status will do, but for a corpus's own samples. A crash, a leak or a broken invariant is a failure. */
    hx_status (*parse)(const uint8_t *bytes, size_t size);
    /* Optional. It may add a sample to the corpus. */
    void (*prepare)(const char *corpus);
} fuzz_target;

/* Each ends with one that has no name. */
extern const fuzz_target disk_targets[], input_targets[], schema_targets[];
extern const fuzz_target *chosen_target;
extern hx_path fuzz_dir; /* empty at the start, and removed at the exit */

/* Returns its path. */
hx_path write_file(const char *dir, const char *name, const void *bytes, size_t size);

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

#endif
