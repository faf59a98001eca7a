#include "cli/bench/limits.h"

#include "base/clock.h"
#include "base/log.h"
#include "cli/bench/pattern.h"
#include "cli/bench/workers.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define DRIVE_IO_BYTES HX_MIB
#define MAX_DRIVE_FILE_BYTES (4 * HX_GIB)
enum { DRIVE_DEPTH = 16, SOCKET_TIMEOUT_S = 10 };

typedef struct limits_setup {
    const hx_bench_case *job;
    bool putting;
    char *working_set, *buffers;
    int *fds; /* a socket for each worker, or a file for each drive */
    uint32_t fd_count;
    const hx_bench_target *target;
} limits_setup;

static hx_status allocate(uint64_t bytes, char **memory_out)
{
    void *memory;
    if (posix_memalign(&memory, 2 * HX_MIB, bytes) != 0)
        return HX_OUT_OF_MEMORY();
    madvise(memory, bytes, MADV_HUGEPAGE); /* as the store's tiers do */
    memset(memory, 1, bytes);
    *memory_out = memory;
    return HX_OK;
}

static hx_status expect_fds(limits_setup *bench, uint32_t count)
{
    bench->fds = calloc(count, sizeof *bench->fds);
    return bench->fds ? HX_OK : HX_OUT_OF_MEMORY();
}

/* ---- Memory and sockets move the case's contexts between a working set and the clients' buffers, as the store does.
 */

static char *buffer_of(const limits_setup *bench, uint32_t client)
{
    return bench->buffers + client * bench->job->context_bytes;
}

static char *context_of(const limits_setup *bench, uint32_t client, size_t round)
{
    return bench->working_set + (round * bench->job->clients + client) * bench->job->context_bytes;
}

/* Leaves the CPU's cache as it is before a get from the store. */
static hx_status wipe(hx_bench_request *request)
{
    const limits_setup *bench = request->user;
    if (!bench->putting && request->worker < bench->job->clients)
        memset(buffer_of(bench, request->worker), 0, bench->job->context_bytes);
    return HX_OK;
}

static hx_status copy(hx_bench_request *request)
{
    const limits_setup *bench = request->user;
    char *buffer = buffer_of(bench, request->worker), *context = context_of(bench, request->worker, request->round);
    char *to = bench->putting ? context : buffer, *from = bench->putting ? buffer : context;
    for (; request->moved_bytes < bench->job->context_bytes; request->moved_bytes += bench->job->block_bytes)
        memcpy(to + request->moved_bytes, from + request->moved_bytes, bench->job->block_bytes);
    return HX_OK;
}

/* The first workers are the clients, and the others their peers. */
static hx_status stream(hx_bench_request *request)
{
    const limits_setup *bench = request->user;
    uint32_t client = request->worker % bench->job->clients;
    bool is_client = request->worker == client, sends = is_client == bench->putting;
    char *bytes = is_client ? buffer_of(bench, client) : context_of(bench, client, request->round);
    int fd = bench->fds[2 * client + !is_client];
    for (uint64_t done = 0, size = bench->job->context_bytes; done < size;) {
        ssize_t count = sends ? write(fd, bytes + done, size - done) : read(fd, bytes + done, size - done);
        if (count <= 0) {
            HX_TRY(hx_bench_check_signals());
            return hx_file_fail("use", "a loopback socket");
        }
        done += (uint64_t)count;
    }
    request->moved_bytes = sends ? 0 : bench->job->context_bytes;
    return HX_OK;
}

static bool keep_socket(limits_setup *bench, int fd)
{
    if (fd < 0)
        return false;
    bench->fds[bench->fd_count++] = fd;
    struct timeval timeout = {.tv_sec = SOCKET_TIMEOUT_S};
    return setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0;
}

static hx_status open_sockets(limits_setup *bench)
{
    HX_TRY(expect_fds(bench, 2 * bench->job->clients));
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&loopback;
    socklen_t size = sizeof loopback;
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0)
        return hx_file_fail("open", "a loopback socket");
    bool ok =
        bind(listener, address, size) == 0 && listen(listener, 1) == 0 && getsockname(listener, address, &size) == 0;
    for (uint32_t i = 0; ok && i < bench->job->clients; i++)
        ok = keep_socket(bench, socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) &&
             connect(bench->fds[bench->fd_count - 1], address, size) == 0 &&
             keep_socket(bench, accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    hx_status status = ok ? HX_OK : hx_file_fail("connect", "a loopback socket");
    close(listener);
    return status;
}

static hx_status repeat(const hx_bench_step *step, hx_bench_speed *speed_out)
{
    hx_bench_timing timing = {0};
    hx_status status;
    int64_t started_ns = hx_now_ns();
    do
        status = hx_bench_run(step, &timing);
    while (status == HX_OK && !hx_bench_enough(&timing, started_ns));
    *speed_out = hx_bench_finish(&timing);
    return status;
}

static hx_status measure_memory(limits_setup *bench, hx_bench_result *result)
{
    const hx_bench_case *job = bench->job;
    bool tcp = job->path == HX_BENCH_GRPC;
    HX_TRY(allocate(job->total_bytes, &bench->working_set));
    HX_TRY(allocate(job->clients * job->context_bytes, &bench->buffers));
    if (tcp)
        HX_TRY(open_sockets(bench));
    hx_bench_step step = {.before = wipe,
                          .timed = tcp ? stream : copy,
                          .user = bench,
                          .workers = job->clients * (tcp ? 2 : 1),
                          .rounds = hx_bench_rounds(job)};
    result->limit = tcp ? "loopback TCP" : "memcpy";
    bench->putting = true;
    HX_TRY(repeat(&step, &result->put_limit));
    bench->putting = false;
    return repeat(&step, &result->get_limit);
}

/* ---- Drives. DRIVE_DEPTH threads for each go through its file together. */

static hx_status transfer(hx_bench_request *request)
{
    const limits_setup *bench = request->user;
    uint32_t drive = request->worker / DRIVE_DEPTH;
    uint64_t offset = (request->round * DRIVE_DEPTH + request->worker % DRIVE_DEPTH) * DRIVE_IO_BYTES;
    char *bytes = bench->buffers + request->worker * DRIVE_IO_BYTES;
    const char *dir = bench->target->scratch[drive].text;
    request->moved_bytes = DRIVE_IO_BYTES;
    if (!bench->putting)
        return hx_file_read_at(bench->fds[drive], dir, bytes, DRIVE_IO_BYTES, offset);
    hx_bench_pattern_stamp(bytes, offset / DRIVE_IO_BYTES, DRIVE_IO_BYTES);
    return hx_file_write_at(bench->fds[drive], dir, bytes, DRIVE_IO_BYTES, offset);
}

static hx_status drive_pass(limits_setup *bench, size_t rounds, bool putting, hx_bench_speed *speed_out)
{
    hx_bench_step step = {.timed = transfer,
                          .user = bench,
                          .workers = bench->fd_count * DRIVE_DEPTH,
                          .rounds = rounds,
                          .continuous = true};
    hx_bench_timing timing = {0};
    bench->putting = putting;
    hx_status status = hx_bench_run(&step, &timing);
    int64_t start_ns = hx_now_ns();
    for (uint32_t i = 0; putting && status == HX_OK && i < bench->fd_count; i++)
        if (fdatasync(bench->fds[i]) != 0)
            status = hx_file_fail("sync a file in", bench->target->scratch[i].text);
    timing.elapsed_ns += hx_now_ns() - start_ns;
    *speed_out = hx_bench_finish(&timing);
    return status;
}

static hx_status measure_drives(limits_setup *bench, hx_bench_result *result)
{
    const hx_bench_target *target = bench->target;
    uint64_t round_bytes = DRIVE_DEPTH * DRIVE_IO_BYTES;
    size_t rounds = hx_div_up(HX_MIN(bench->job->total_bytes / target->drives, MAX_DRIVE_FILE_BYTES), round_bytes);
    HX_TRY(expect_fds(bench, target->drives));
    for (uint32_t i = 0; i < target->drives; i++) {
        hx_path path;
        HX_TRY(hx_path_format(&path, "%s/limit.dat", target->scratch[i].text));
        int fd = open(path.text, O_RDWR | O_CREAT | O_DIRECT | O_CLOEXEC, 0600);
        if (fd < 0 && errno == EINVAL) {
            hx_log(HX_LOG_WARNING,
                   "%s does not take O_DIRECT, so the page cache serves its reads; give another --data-dir",
                   target->scratch[i].text);
            return HX_OK;
        }
        if (fd < 0)
            return hx_file_fail("create", path.text);
        bench->fds[bench->fd_count++] = fd;
        unlink(path.text);
        if (fallocate(fd, 0, 0, (off_t)(rounds * round_bytes)) != 0 && errno != EOPNOTSUPP)
            return hx_file_fail("allocate", path.text);
    }
    HX_TRY(allocate(target->drives * round_bytes, &bench->buffers));
    hx_bench_pattern_fill(bench->buffers, 0, 0, target->drives * round_bytes);
    result->limit = "O_DIRECT";
    /* The second pass counts, since a full tier too writes over space that it has written before. */
    HX_TRY(drive_pass(bench, rounds, true, &result->put_limit));
    HX_TRY(drive_pass(bench, rounds, true, &result->put_limit));
    return drive_pass(bench, rounds, false, &result->get_limit);
}

hx_status hx_bench_measure_limits(const hx_bench_target *target, hx_bench_case *job)
{
    limits_setup bench = {.job = job, .target = target};
    hx_status status = HX_OK;
    if (job->path == HX_BENCH_DISK && target->drives)
        status = measure_drives(&bench, &job->result);
    else if (hx_bench_tier(job->path) == HX_DRAM)
        status = measure_memory(&bench, &job->result);
    for (uint32_t i = 0; i < bench.fd_count; i++)
        close(bench.fds[i]);
    free(bench.fds);
    free(bench.working_set);
    free(bench.buffers);
    return status;
}
