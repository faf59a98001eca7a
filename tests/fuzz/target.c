#include "tests/fuzz/target.h"

#include "base/log.h"

#include <stdio.h>
#include <unistd.h>

const fuzz_target *chosen_target;
hx_path fuzz_dir;

hx_path write_file(const char *dir, const char *name, const void *bytes, size_t size)
{
    hx_path path;
    assert_ok(hx_path_format(&path, "%s/%s", dir, name));
    assert_ok(hx_file_swap(path.text, bytes, size));
    return path;
}

static void remove_dir(void)
{
    (void)hx_dir_remove(fuzz_dir.text);
}

static const fuzz_target *find(const fuzz_target *targets, const char *flag)
{
    static const char FLAG[] = "--target="; /* libFuzzer leaves flags with two dashes alone */
    for (; targets->name && !strncmp(flag, FLAG, strlen(FLAG)); targets++)
        if (!strcmp(flag + strlen(FLAG), targets->name))
            return targets;
    return NULL;
}

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    const char *flag = *count > 2 ? (*arguments)[1] : "";
    chosen_target = find(disk_targets, flag) ? find(disk_targets, flag) : find(input_targets, flag);
    chosen_target = chosen_target ? chosen_target : find(schema_targets, flag);
    if (!chosen_target) {
        fprintf(stderr, "usage: fuzz --target=NAME [FLAGS] CORPUS; docs/internals/testing.md has the names\n");
        exit(2);
    }
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    hx_log_set_level(HX_LOG_ERROR);
    assert_ok(hx_path_format(&fuzz_dir, "%s/helixkv-fuzz-XXXXXX", access("/dev/shm", W_OK) ? "." : "/dev/shm"));
    require(mkdtemp(fuzz_dir.text), "cannot make %s", fuzz_dir.text);
    atexit(remove_dir);
    if (chosen_target->prepare)
        chosen_target->prepare((*arguments)[*count - 1]);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    (void)chosen_target->parse(bytes, size);
    return 0;
}
