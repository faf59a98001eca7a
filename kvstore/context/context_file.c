#include "kvstore/context/context_file.h"

#include "base/hex.h"
#include "kvstore/segment/metadata/format.h"
#include "tiers/common/tier.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char MAGIC[8] = {'H', 'X', 'K', 'V', 'C', 'T', 'X', '1'};
#define MAX_FILE_BYTES (HX_MAX_CONTEXT_TOKENS * sizeof(uint32_t) + 4 * HX_KIB)

hx_status hx_context_file_path(const char *dir, const char *tenant, const char *name, hx_path *path_out)
{
    char digits[2 * HX_KEY_BYTES + 1];
    hx_key digest = hx_context_digest(tenant, name);
    hx_hex_format(digest.bytes, HX_KEY_BYTES, digits);
    return hx_path_format(path_out, "%s/%s", dir, digits);
}

size_t hx_context_file_bytes(const hx_context_record *record)
{
    return sizeof *record + record->token_count * sizeof(uint32_t) + record->salt_bytes + sizeof(uint64_t);
}

hx_status hx_context_file_write(const char *path, const hx_context_record *record, const uint32_t *tokens,
                                const void *salt)
{
    size_t size = hx_context_file_bytes(record), covered = size - sizeof(uint64_t);
    hx_context_record *whole = malloc(size);
    if (!whole)
        return HX_OUT_OF_MEMORY();
    *whole = *record;
    memcpy(whole->magic, MAGIC, sizeof MAGIC);
    memcpy(whole->tokens, tokens, record->token_count * sizeof *tokens);
    memcpy(whole->tokens + record->token_count, salt, record->salt_bytes);
    uint64_t checksum = hx_checksum(whole, covered);
    memcpy((char *)whole + covered, &checksum, sizeof checksum);
    hx_status status = hx_file_swap(path, whole, size);
    free(whole);
    return status;
}

/* HX_CORRUPT unless the bytes are one whole record that is within the limits. */
static hx_status check_record(const void *bytes, size_t size)
{
    const hx_context_record *record = bytes;
    uint64_t checksum;
    if (size < sizeof *record || memcmp(record->magic, MAGIC, sizeof MAGIC) != 0 ||
        record->token_count > HX_MAX_CONTEXT_TOKENS || record->salt_bytes > HX_MAX_SALT_BYTES ||
        size != hx_context_file_bytes(record) || record->pin >= HX_TIERS || record->tenant[HX_MAX_TENANT_BYTES] ||
        record->name[HX_MAX_NAME_BYTES] || record->namespace_name[HX_MAX_NAME_BYTES])
        return HX_CORRUPT;
    memcpy(&checksum, (const char *)bytes + size - sizeof checksum, sizeof checksum);
    return checksum == hx_checksum(bytes, size - sizeof checksum) ? HX_OK : HX_CORRUPT;
}

hx_status hx_context_file_read(const char *path, hx_context_record **record_out)
{
    char *bytes;
    size_t size;
    HX_TRY(hx_file_read(path, MAX_FILE_BYTES, &bytes, &size));
    if (check_record(bytes, size) != HX_OK) {
        free(bytes);
        return HX_FAIL(HX_CORRUPT, "the named context in %s is damaged", path);
    }
    *record_out = (hx_context_record *)bytes;
    return HX_OK;
}

static hx_status overwrite(int fd, const char *path)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return hx_file_fail("inspect", path);
    HX_TRY(hx_file_write_zeros(fd, path, 0, (uint64_t)file.st_size));
    return fdatasync(fd) == 0 ? HX_OK : hx_file_fail("sync", path);
}

/* The name goes first, so that a crash leaves no file of zeros under it. */
hx_status hx_context_file_remove(const char *path, bool purge)
{
    int fd = purge ? open(path, O_WRONLY | O_CLOEXEC) : -1;
    hx_status status = purge && fd < 0 && errno != ENOENT ? hx_file_fail("open", path) : hx_file_remove(path);
    if (fd < 0)
        return status;
    status = status == HX_OK ? overwrite(fd, path) : status;
    close(fd);
    return status;
}
