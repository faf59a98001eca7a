/* Stands in for libFuzzer with any compiler: `fuzz --target=NAME -runs=N CORPUS` checks that every sample is accepted,
 * and then parses N seeded mutations of them. */
#include "base/arith.h"
#include "tests/fuzz/target.h"

#include <glob.h>
#include <stdio.h>

/* Returns the new size, which is no larger. */
static size_t mutate(uint8_t *bytes, size_t size, uint64_t *seed)
{
    static const uint8_t edges[] = {0, 1, 0x7f, 0x80, 0xff, '0', '9', '-', '"', '[', '\n'};
    for (size_t edits = 1 + test_random(seed) % 3; edits > 0 && size > 0; edits--) {
        size_t at = test_random(seed) % size, from = test_random(seed) % size, kind = test_random(seed) % 8;
        size_t length = 1 + test_random(seed) % HX_MIN(size - HX_MAX(at, from), 40);
        if (kind < 3) {
            bytes[at] ^= (uint8_t)(1 << from % 8);
        } else if (kind < 6) {
            bytes[at] = edges[from % sizeof edges];
        } else if (kind == 6) {
            memmove(bytes + at, bytes + from, length);
        } else {
            size -= length;
            memmove(bytes + at, bytes + at + length, size - at);
        }
    }
    return size;
}

/* Returns how many mutations were accepted. */
static size_t try_sample(const char *path, size_t runs)
{
    char *sample;
    size_t size, accepted = 0;
    assert_ok(hx_file_read(path, HX_GIB, &sample, &size));
    require(chosen_target->parse((uint8_t *)sample, size) == HX_OK, "%s is refused: %s", path, hx_last_error());
    for (uint64_t run = 0; run < runs; run++) {
        uint8_t *bytes = memcpy(test_alloc(size), sample, size);
        size_t left = mutate(bytes, size, &(uint64_t){run});
        uint8_t *exact = memcpy(test_alloc(left), bytes, left); /* so that ASan sees a read past the end */
        accepted += chosen_target->parse(exact, left) == HX_OK;
        free(exact);
        free(bytes);
    }
    free(sample);
    return accepted;
}

int main(int count, char **arguments)
{
    hx_path pattern;
    glob_t samples;
    LLVMFuzzerInitialize(&count, &arguments);
    require(count == 4 && strchr(arguments[2], '='), "expected -runs=N");
    assert_ok(hx_path_format(&pattern, "%s/*", arguments[3]));
    require(glob(pattern.text, 0, NULL, &samples) == 0, "%s has no samples", arguments[3]);
    size_t each = hx_div_up(strtoull(strchr(arguments[2], '=') + 1, NULL, 10), samples.gl_pathc), accepted = 0;
    for (size_t i = 0; i < samples.gl_pathc; i++)
        accepted += try_sample(samples.gl_pathv[i], each);
    printf("%zu of %zu accepted\n", accepted, each * samples.gl_pathc);
    globfree(&samples);
    return 0;
}
