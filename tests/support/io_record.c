#include "tests/support/io_record.h"

#include "base/arith.h"
#include "base/file.h"
#include "tests/support/check.h"

#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SECTOR = 512, MAX_STEPS = 1 << 16, MAX_NAMES = 256, NONE = 0, ROOT = 1 };

/* Files are numbered as they are made, and names as they are first seen; both from 1. */
typedef struct step {
    enum { WROTE, RESIZED, NAMED } kind;
    int file;     /* whose sync makes it durable: for a name, the directory */
    int from, to; /* the names that `named` loses and gains */
    int named;
    bool forsaken; /* by a sync that failed */
    size_t offset, size;
    char *bytes;
    size_t durable_at; /* the length from which on it is; 0 until then */
} step;

typedef struct name {
    char *path;
    int parent, file;
    bool directory;
} name;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static step steps[MAX_STEPS];
static atomic_size_t step_count;
static size_t given_steps; /* stand for what was there at the start */
static name names[MAX_NAMES];
static int name_count, file_count;
static atomic_bool recording;

static int find_name(const char *path, size_t length)
{
    for (int i = ROOT; i <= name_count; i++)
        if (!strncmp(names[i].path, path, length) && !names[i].path[length])
            return i;
    return NONE;
}

/* NONE for what is not recorded. */
static int name_of(const char *path)
{
    hx_path here, whole;
    if (*path != '/' && getcwd(here.text, sizeof here.text) &&
        hx_path_format(&whole, "%s/%s", here.text, path) == HX_OK)
        path = whole.text;
    const char *slash = strrchr(path, '/');
    int known = find_name(path, strlen(path));
    if (known || !slash || strstr(path, "/index.rocksdb"))
        return known;
    int parent = find_name(path, (size_t)(slash - path));
    if (!parent)
        return NONE;
    require(name_count + 1 < MAX_NAMES, "too many names to record");
    names[++name_count] = (name){.path = strdup(path), .parent = parent};
    return name_count;
}

/* Takes the lock, unless it returns NONE. */
static int begin(const char *path)
{
    if (!recording)
        return NONE;
    pthread_mutex_lock(&mutex);
    int index = name_of(path);
    if (!index)
        pthread_mutex_unlock(&mutex);
    return index;
}

static void apply_names(const step *done)
{
    if (done->kind != NAMED)
        return;
    names[done->from].file = NONE;
    names[done->to].file = done->to ? done->named : NONE;
}

/* A step on no file, as a sync is, only takes its place in time. */
static void end(step done)
{
    require(step_count < MAX_STEPS, "too many steps to record");
    apply_names(&done);
    steps[step_count] = done;
    step_count++;
    pthread_mutex_unlock(&mutex);
}

static step naming(int from, int to, int file)
{
    return (step){NAMED, names[names[from ? from : to].parent].file, from, to, .named = file};
}

void io_note_create(const char *path, bool directory)
{
    int index = begin(path);
    if (!index)
        return;
    names[index].directory = directory;
    end(names[index].file ? (step){0} : naming(NONE, index, ++file_count));
}

void io_note_rename(const char *from, const char *to)
{
    int index = begin(from);
    if (index)
        end(naming(index, to ? name_of(to) : NONE, names[index].file));
}

void io_note_write(const char *path, size_t offset, const void *bytes, size_t size)
{
    int index = begin(path);
    if (index)
        end((step){WROTE, names[index].file, .offset = offset, .size = size,
                   .bytes = bytes ? memcpy(test_alloc(size), bytes, size) : NULL});
}

void io_note_resize(const char *path, size_t size)
{
    int index = begin(path);
    if (index)
        end((step){RESIZED, names[index].file, .size = size});
}

void io_note_sync(const char *path, size_t covers, bool worked)
{
    int index = begin(path);
    if (!index)
        return;
    for (step *done = steps; done < steps + covers; done++) {
        if (done->file != names[index].file || done->durable_at || done->forsaken)
            continue;
        done->durable_at = worked ? step_count + 1 : 0;
        done->forsaken = !worked && done->kind == WROTE;
    }
    end((step){0});
}

static int take_as_given(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    char *bytes;
    size_t size;
    (void)info, (void)walk;
    if (strstr(path, "/index.rocksdb"))
        return FTW_SKIP_SUBTREE;
    io_note_create(path, kind == FTW_D);
    if (kind == FTW_F) {
        assert_ok(hx_file_read(path, HX_GIB, &bytes, &size));
        end((step){WROTE, names[begin(path)].file, .size = size, .bytes = bytes});
    }
    return FTW_CONTINUE;
}

void io_record_start(const char *root)
{
    io_record_free();
    names[ROOT] = (name){realpath(root, NULL), NONE, ROOT, true};
    require(names[ROOT].path, "there is no %s", root);
    name_count = file_count = ROOT;
    recording = true;
    assert_int_equal(nftw(names[ROOT].path, take_as_given, 8, FTW_ACTIONRETVAL), 0);
    given_steps = step_count;
    for (size_t i = 0; i < given_steps; i++)
        steps[i].durable_at = given_steps;
}

void io_record_stop(void)
{
    recording = false;
}

size_t io_record_length(void)
{
    return step_count;
}

static void forget_from(size_t count)
{
    while (step_count > count)
        free(steps[--step_count].bytes);
}

void io_record_free(void)
{
    recording = false;
    forget_from(0);
    while (name_count)
        free(names[name_count--].path);
}

/* How a crash treats what is not durable. */
typedef struct crash {
    size_t count;
    uint64_t seed;
    uint64_t kept_in_four;
    bool keeps_all;
} crash;

static void change_luck(crash *cut)
{
    cut->kept_in_four = cut->keeps_all ? 4 : test_random(&cut->seed) % 5;
}

static bool survives(crash *cut, const step *done)
{
    return (done->durable_at && done->durable_at <= cut->count) || test_random(&cut->seed) % 4 < cut->kept_in_four;
}

static void replay_names(crash *cut)
{
    for (int i = ROOT + 1; i <= name_count; i++)
        names[i].file = NONE;
    change_luck(cut);
    for (const step *done = steps; done < steps + cut->count; done++)
        if (done->kind == NAMED && survives(cut, done))
            apply_names(done);
}

/* Returns the file's size after the step. */
static size_t replay_bytes(crash *cut, const step *done, char *bytes, size_t size)
{
    if (done->kind == RESIZED) {
        if (!survives(cut, done))
            return size;
        memset(bytes + done->size, 0, size - HX_MIN(size, done->size));
        return done->size;
    }
    for (size_t at = 0, length; at < done->size; at += length) {
        length = HX_MIN(done->size - at, SECTOR - (done->offset + at) % SECTOR);
        if (!survives(cut, done))
            continue;
        if (done->bytes)
            memcpy(bytes + done->offset + at, done->bytes + at, length);
        else
            memset(bytes + done->offset + at, 0, length);
        size = HX_MAX(size, done->offset + at + length);
    }
    return size;
}

static void leave_file(crash *cut, const name *entry)
{
    size_t most = 0, size = 0;
    for (const step *done = steps; done < steps + cut->count; done++)
        most = done->file == entry->file ? HX_MAX(most, done->offset + done->size) : most;
    char *bytes = test_alloc(most);
    change_luck(cut);
    for (const step *done = steps; done < steps + cut->count; done++)
        size = done->file == entry->file ? replay_bytes(cut, done, bytes, size) : size;
    int fd = open(entry->path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    require(fd >= 0 && write(fd, bytes, size) == (ssize_t)size && ftruncate(fd, (off_t)size) == 0, "cannot write %s",
            entry->path);
    close(fd);
    free(bytes);
}

void io_record_cut_power(size_t count, uint64_t seed)
{
    crash cut = {HX_MAX(count, given_steps), seed, .keeps_all = seed == IO_KEEP_ALL};
    recording = false;
    replay_names(&cut);
    for (name *entry = names + ROOT + 1; entry <= names + name_count; entry++) { /* parents come first */
        entry->file = names[entry->parent].file ? entry->file : NONE;
        if (!entry->file)
            assert_ok(hx_dir_remove(entry->path));
        else if (entry->directory)
            (void)mkdir(entry->path, 0700);
        else
            leave_file(&cut, entry);
    }
}

void io_record_resume(size_t count)
{
    forget_from(HX_MAX(count, given_steps));
    for (step *done = steps; done < steps + step_count; done++) {
        done->durable_at = done->durable_at > step_count ? 0 : done->durable_at;
        done->forsaken = false; /* a new process cannot know of it, and can only trust what it reads */
    }
    replay_names(&(crash){step_count, .keeps_all = true});
    recording = true;
}
