/* The records of a data directory. Each input replaces one part of a genuine directory and is given a true checksum,
 * which no fuzzer could find. It is then checked, and the store starts on it and is used, and must never serve a wrong
 * byte. */
#include "base/arith.h"
#include "kvstore/check.h"
#include "kvstore/context.h"
#include "kvstore/context/context_file.h"
#include "kvstore/segment/data_dirs.h"
#include "kvstore/segment/metadata/format.h"
#include "tests/fuzz/target.h"
#include "tests/support/test_store.h"

enum { FRAME_BYTES = 16, CHECKSUM_BYTES = 8 };
enum { CATALOG, BLOCKS, NAMED, FILES };

static const context CONTEXTS[] = {{1, 3, 9, 1}, {2, 5, 9, 1}, {3, 2}};
static hx_store_options options = {.dram_bytes = HX_MIB, .disk_bytes = HX_MIB, .no_io_uring = true, .lru = true};
static struct {
    hx_path name;
    char *bytes;
    size_t size;
} genuine[FILES];

static const hx_group_list GROUPS = {
    2, {{HX_GROUP_WINDOW, 1, 1, 8, 8, HX_FP16, 4, 0, 1, 8}, {HX_GROUP_STATE, 1, 1, 64, 16, HX_RAW_BYTES, 0, 0, 1}}};
enum { RESUME_BYTES = 8 * 2 * (8 + 4) + 64 };

/* In whatever the namespace has become, which may refuse it. */
static hx_status put_resume_point(void)
{
    hx_chain *chain;
    hx_group_put *writing;
    HX_TRY(hx_chain_create(store, HX_DEFAULT_TENANT, "groups", (uint32_t[32]){0}, 32, NULL, 0, &chain));
    hx_selection all = hx_select_all(hx_chain_spec(chain), 0);
    hx_status status =
        hx_group_put_start(chain, &all, &(hx_put_options){.durable = true, .deadline_ns = SOON}, &writing);
    if (status == HX_OK && (status = hx_group_put_append(writing, (char[RESUME_BYTES]){1}, RESUME_BYTES)) != HX_OK)
        hx_group_put_abort(writing);
    if (status == HX_OK)
        status = hx_group_put_finish(writing, &(hx_group_put_result){0});
    hx_chain_free(chain);
    return status;
}

static void make_directory(void)
{
    assert_ok(hx_path_format(&data_dir, "%s/data", fuzz_dir.text));
    options.data_dirs[0] = data_dir.text;
    reopen(options);
    assert_ok(try_put(CONTEXTS[0], (hx_put_options){.context = &(hx_context_options){"named", HX_DRAM}},
                      &(hx_put_result){0}));
    put_durably(CONTEXTS[1]);
    put_durably(CONTEXTS[2]);
    delete_from(CONTEXTS[1], 4);
    hx_namespace_spec spec = {0};
    assert_ok(hx_spec_set_groups(&spec, &GROUPS));
    assert_ok(hx_store_create_namespace(store, "groups", &spec, SOON));
    assert_ok(put_resume_point());
    close_store();
    genuine[CATALOG].name = (hx_path){"catalog.log"};
    genuine[BLOCKS].name = (hx_path){"blocks.dat"};
    assert_ok(hx_context_file_path(HX_CONTEXT_DIR, HX_DEFAULT_TENANT, "named", &genuine[NAMED].name));
    for (size_t i = 0; i < FILES; i++)
        assert_ok(hx_file_read(data_file(genuine[i].name.text).text, HX_MIB, &genuine[i].bytes, &genuine[i].size));
}

static void restore(void)
{
    assert_ok(hx_dir_remove(data_file("index.rocksdb").text));
    assert_ok(hx_file_remove(data_file("SYNCED").text));
    for (size_t i = 0; i < FILES; i++)
        write_file(data_dir.text, genuine[i].name.text, genuine[i].bytes, genuine[i].size);
}

static void ignore_damage(void *unused, const char *damage)
{
    (void)unused, (void)damage;
}

/* HX_OK if nothing is missing. */
static hx_status use_store(void)
{
    hx_context_info info;
    hx_chain *named = NULL;
    size_t found = 0;
    (void)hx_store_check(options.data_dirs, false, &(hx_inspector){ignore_damage}, &(hx_check_totals){0});
    HX_TRY(hx_store_open(&options, &store));
    hx_status status = hx_context_open(store, HX_DEFAULT_TENANT, "named", &info, &named);
    hx_chain_free(named);
    (void)hx_context_list(store, HX_DEFAULT_TENANT, "", 1, &info);
    if (hx_store_create_namespace(store, SPACE, &test_spec, SOON) == HX_OK) {
        for (size_t i = 0; i < HX_COUNT(CONTEXTS); i++)
            found += get(CONTEXTS[i]);
        put_durably(CONTEXTS[1]);
        (void)hx_context_delete(store, HX_DEFAULT_TENANT, "named", true, SOON, &(size_t){0});
    }
    (void)put_resume_point();
    hx_store_close(store);
    store = NULL;
    return found == 3 + 4 + 2 ? status : HX_FAIL(HX_CORRUPT, "%zu blocks were found", found);
}

static char *copy_of(const void *bytes, size_t size)
{
    return memcpy(test_alloc(size), bytes, size);
}

static void seal(char *bytes, size_t covered)
{
    memcpy(bytes + covered, &(uint64_t){hx_checksum(bytes, covered)}, CHECKSUM_BYTES);
}

static void write_catalog(char *bytes, size_t size)
{
    for (size_t at = 0; at + FRAME_BYTES <= size; at++) {
        uint16_t payload_bytes;
        memcpy(&payload_bytes, bytes + at + 6, sizeof payload_bytes);
        if (!memcmp(bytes + at, "HXKC", 4) && at + FRAME_BYTES + payload_bytes + CHECKSUM_BYTES <= size)
            seal(bytes + at, FRAME_BYTES + payload_bytes);
    }
    write_file(data_dir.text, genuine[CATALOG].name.text, bytes, size);
    free(bytes);
}

static hx_status parse_catalog(const uint8_t *bytes, size_t size)
{
    restore();
    write_catalog(copy_of(bytes, size), size);
    return use_store();
}

/* Of the first run, which has the first context. */
static size_t header_bytes(void)
{
    return hx_segment_layout_of(&test_spec, CONTEXTS[0].blocks).header_end;
}

static hx_status parse_run_header(const uint8_t *bytes, size_t size)
{
    char *blocks = copy_of(genuine[BLOCKS].bytes, genuine[BLOCKS].size);
    char *catalog = copy_of(genuine[CATALOG].bytes, genuine[CATALOG].size);
    memcpy(blocks, bytes, HX_MIN(size, header_bytes()));
    uint64_t before = hx_checksum(genuine[BLOCKS].bytes, header_bytes()), after = hx_checksum(blocks, header_bytes());
    for (size_t at = 0; at + CHECKSUM_BYTES <= genuine[CATALOG].size; at++)
        if (!memcmp(catalog + at, &before, sizeof before))
            memcpy(catalog + at, &after, sizeof after);
    restore();
    write_file(data_dir.text, genuine[BLOCKS].name.text, blocks, genuine[BLOCKS].size);
    free(blocks);
    write_catalog(catalog, genuine[CATALOG].size);
    return use_store();
}

static hx_status parse_context_file(const uint8_t *bytes, size_t size)
{
    char *sealed = copy_of(bytes, size);
    if (size >= CHECKSUM_BYTES)
        seal(sealed, size - CHECKSUM_BYTES);
    restore();
    write_file(data_dir.text, genuine[NAMED].name.text, sealed, size);
    free(sealed);
    return use_store();
}

/* The same text is tried as each of the one-line files in turn. */
static hx_status parse_small_files(const uint8_t *bytes, size_t size)
{
    static const char *const names[] = {"STRIPE", "WRITTEN", "FORMAT"};
    hx_status best = HX_CORRUPT;
    options.daily_write_bytes = HX_GIB;
    for (size_t i = 0; i < HX_COUNT(names); i++) {
        restore();
        write_file(data_dir.text, "FORMAT", "helixkv-data 1\n", strlen("helixkv-data 1\n"));
        hx_path path = write_file(data_dir.text, names[i], bytes, size);
        best = use_store() == HX_OK ? HX_OK : best;
        assert_ok(hx_file_remove(path.text));
    }
    return best;
}

static void prepare_catalog(const char *corpus)
{
    make_directory();
    write_file(corpus, "genuine", genuine[CATALOG].bytes, genuine[CATALOG].size);
}

static void prepare_run_header(const char *corpus)
{
    make_directory();
    write_file(corpus, "genuine", genuine[BLOCKS].bytes, header_bytes());
}

static void prepare_context_file(const char *corpus)
{
    make_directory();
    write_file(corpus, "genuine", genuine[NAMED].bytes, genuine[NAMED].size);
}

static void prepare_small_files(const char *corpus)
{
    static const char *const lines[] = {"00000000000000ab 0 1\n", "4096 1700000000\n", "helixkv-data 1\n"};
    make_directory();
    for (size_t i = 0; i < HX_COUNT(lines); i++)
        write_file(corpus, (char[]){(char)('a' + i), '\0'}, lines[i], strlen(lines[i]));
}

const fuzz_target disk_targets[] = {{"catalog", parse_catalog, prepare_catalog},
                                    {"run_header", parse_run_header, prepare_run_header},
                                    {"context_file", parse_context_file, prepare_context_file},
                                    {"small_files", parse_small_files, prepare_small_files},
                                    {NULL}};
