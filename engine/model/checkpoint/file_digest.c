#include "engine/model/checkpoint/file_digest.h"

#include "base/error.h"
#include "base/file.h"
#include "base/hex.h"
#include "base/log.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    CHUNK_BYTES = 1 << 20, /* a file no larger than this is quicker to read than to remember */
    /* A file changed twice within one tick of its file system's clock keeps its times. The coarsest tick is 2 s. */
    SETTLED_SECONDS = 3,
    RECORD_BYTES = 256
};

static hx_status hash_chunks(EVP_MD_CTX *hash, int fd, const char *name, uint64_t size, void *chunk)
{
    char what[NAME_MAX + sizeof "hashing "];
    snprintf(what, sizeof what, "hashing %s", basename(name));
    hx_progress progress = hx_progress_start(what, "MiB");
    hx_status status = HX_OK;
    for (uint64_t done = 0; done < size && status == HX_OK; done += CHUNK_BYTES) {
        size_t count = HX_MIN(size - done, CHUNK_BYTES);
        status = hx_file_read_at(fd, name, chunk, count, done);
        if (status == HX_OK && !EVP_DigestUpdate(hash, chunk, count))
            status = HX_FAIL(HX_IO, "OpenSSL failed to hash %s", name);
        hx_progress_update(&progress, done / HX_MIB, size / HX_MIB);
    }
    hx_progress_end(&progress);
    return status;
}

hx_status hx_file_digest(int fd, const char *name, uint64_t size, hx_key *digest_out)
{
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    void *chunk = malloc(CHUNK_BYTES);
    bool ready = hash && chunk && EVP_DigestInit_ex(hash, EVP_sha256(), NULL);
    hx_status status = ready ? hash_chunks(hash, fd, name, size, chunk) : HX_OUT_OF_MEMORY();
    if (status == HX_OK && !EVP_DigestFinal_ex(hash, digest_out->bytes, NULL))
        status = HX_FAIL(HX_IO, "OpenSSL failed to hash %s", name);
    free(chunk);
    EVP_MD_CTX_free(hash);
    return status;
}

/* A line that differs once the file has been written to. A record is this line and then the digest. */
typedef struct version {
    char text[RECORD_BYTES / 2];
} version;

static version version_of(const struct stat *info)
{
    version line;
    snprintf(line.text, sizeof line.text, "%jd %jd.%09ld %jd.%09ld\n", (intmax_t)info->st_size,
             (intmax_t)info->st_mtim.tv_sec, info->st_mtim.tv_nsec, (intmax_t)info->st_ctim.tv_sec,
             info->st_ctim.tv_nsec);
    return line;
}

static hx_status locate_record(const struct stat *info, hx_path *folder_out, hx_path *record_out)
{
    HX_TRY(hx_path_in_cache("helixkv/digests", folder_out));
    return hx_path_format(record_out, "%s/%jx-%jx", folder_out->text, (uintmax_t)info->st_dev, (uintmax_t)info->st_ino);
}

static bool recall(const struct stat *info, hx_key *digest_out)
{
    hx_path folder, path;
    char *record = NULL;
    size_t size = 0;
    if (locate_record(info, &folder, &path) != HX_OK || hx_file_read(path.text, RECORD_BYTES, &record, &size) != HX_OK)
        return false;
    version line = version_of(info);
    size_t length = strlen(line.text);
    bool found = !strncmp(record, line.text, length) && hx_hex_parse(record + length, HX_KEY_BYTES, digest_out->bytes);
    free(record);
    return found;
}

static hx_status remember(const struct stat *info, const hx_key *digest)
{
    hx_path folder, path;
    HX_TRY(locate_record(info, &folder, &path));
    HX_TRY(hx_dir_create(folder.text, 0700));
    char digits[2 * HX_KEY_BYTES + 1], record[RECORD_BYTES];
    hx_hex_format(digest->bytes, HX_KEY_BYTES, digits);
    snprintf(record, sizeof record, "%s%s", version_of(info).text, digits);
    return hx_file_replace(path.text, record, strlen(record));
}

static hx_status recall_or_hash(int fd, const char *path, hx_key *digest_out)
{
    time_t start = time(NULL);
    struct stat before, after;
    if (fstat(fd, &before) != 0)
        return hx_file_fail("examine", path);
    bool large = before.st_size > CHUNK_BYTES;
    if (large && recall(&before, digest_out))
        return HX_OK;
    HX_TRY(hx_file_digest(fd, path, (uint64_t)before.st_size, digest_out));
    if (fstat(fd, &after) != 0 || strcmp(version_of(&before).text, version_of(&after).text) != 0)
        return HX_FAIL(HX_BUSY, "%s changed while it was read; try again once it is complete", path);
    if (large && before.st_ctim.tv_sec + SETTLED_SECONDS <= start && remember(&before, digest_out) != HX_OK)
        hx_log(HX_LOG_DEBUG, "the digest of %s is not remembered: %s", path, hx_last_error());
    return HX_OK;
}

hx_status hx_file_digest_cached(const char *path, hx_key *digest_out)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return hx_file_fail("open", path);
    hx_status status = recall_or_hash(fd, path, digest_out);
    close(fd);
    return status;
}
