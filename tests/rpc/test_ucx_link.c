/* The choice of RDMA ports, on a sysfs that is made up, and links that have several groups of them. */
#include "base/arith.h"
#include "base/file.h"
#include "rpc/transport/ucx/ucx.h"
#include "tests/support/check.h"

#include <linux/mempolicy.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PATIENCE_MS = 120 * 1000, SPANS = 6, SPAN_BYTES = 1 << 20 };
static char sysfs[] = "sysfs-XXXXXX";

static void write_file(const char *device, const char *folder, const char *name, const char *text)
{
    hx_path path;
    assert_ok(hx_path_format(&path, "%s/%s/%s", sysfs, device, folder));
    assert_ok(hx_dir_create(path.text, 0700));
    assert_ok(hx_path_format(&path, "%s/%s/%s/%s", sysfs, device, folder, name));
    assert_ok(hx_file_swap(path.text, text, strlen(text)));
}

TEST(ports_are_grouped_by_numa_node)
{
    hx_ucx_devices found;
    require(mkdtemp(sysfs), "cannot create a directory");
    assert_int_equal(hx_ucx_devices_find("auto", sysfs, &found), HX_NOT_FOUND);
    static const char *const nics[][4] = {{"mlx5_0", "1\n", "4: ACTIVE\n", "1: DOWN\n"},
                                          {"mlx5_1", "0\n", "4: ACTIVE\n", "4: ACTIVE\n"},
                                          {"mlx5_2", "1\n", "1: DOWN\n", "4: ACTIVE\n"}};
    for (size_t i = 0; i < HX_COUNT(nics); i++) {
        write_file(nics[i][0], "device", "numa_node", nics[i][1]);
        write_file(nics[i][0], "ports/1", "state", nics[i][2]);
        write_file(nics[i][0], "ports/2", "state", nics[i][3]);
    }
    assert_ok(hx_ucx_devices_find("auto", sysfs, &found));
    assert_true(found.medium == HX_UCX_RDMA && found.group_count == 2 && found.groups[1].numa_node == 1);
    assert_string_equal(found.groups[0].names, "mlx5_1:1,mlx5_1:2");
    assert_string_equal(found.groups[1].names, "mlx5_0:1,mlx5_2:2");
    assert_ok(hx_ucx_devices_find("mlx5_2:2", sysfs, &found));
    assert_true(found.group_count == 1 && found.groups->port_count == 1 && found.groups->numa_node == 1);
    static const char *const refused[] = {"",         "all",       "eth0",        "mlx5_0",
                                          "mlx5_0:2", "mlx5_0:1,", "mlx5_0:1,lo", "mlx5_0:1/../1"};
    for (size_t i = 0; i < HX_COUNT(refused); i++)
        assert_int_equal(hx_ucx_devices_find(refused[i], sysfs, &found), HX_NOT_FOUND);
    assert_ok(hx_dir_remove(sysfs));
}

TEST(a_page_takes_the_group_on_its_node)
{
    int node;
    if (syscall(SYS_get_mempolicy, &node, NULL, 0, &node, MPOL_F_NODE | MPOL_F_ADDR) != 0)
        skip();
    for (uint32_t near = 0; near < 3; near++) {
        hx_ucx_devices devices = {.group_count = 3,
                                  .groups = {{.numa_node = 97}, {.numa_node = 98}, {.numa_node = 99}}};
        devices.groups[near].numa_node = node;
        assert_int_equal(hx_ucx_group_near(&devices, 3, &node), near);
    }
}

static bool is_released;

static void release(hx_refcount *refs __attribute__((unused)))
{
    is_released = true;
}

static uint8_t sent[SPANS][SPAN_BYTES], received[SPANS][SPAN_BYTES];
static size_t direct_bytes;

/* UCX's shared memory reads a peer's pages with this, where a NIC would use RDMA. */
HX_PUBLIC ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                                   unsigned long riovcnt, unsigned long flags)
{
    ssize_t size = syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
    uintptr_t offset = (uintptr_t)rvec->iov_base - (uintptr_t)sent;
    if (size > 0 && offset < sizeof sent && lvec->iov_base == (uint8_t *)received + offset)
        direct_bytes += (size_t)size;
    return size;
}

typedef struct linked_pair {
    hx_ucx *ends[2];
    hx_ucx_link *links[2];
    hx_span spans[SPANS];
} linked_pair;

/* No page is on these nodes, so the pieces spread over all groups that both ends have. */
static void link_and_send(hx_ucx_medium medium, hx_refcount *refs, linked_pair *pair)
{
    hx_span addresses[2][HX_MAX_NIC_GROUPS];
    for (uint32_t i = 0; i < 2; i++) {
        hx_ucx_devices devices = {medium, 2 + i, {{97, 1, "lo"}, {98, 1, "lo"}, {99, 1, "lo"}}};
        assert_ok(hx_ucx_open(&devices, &pair->ends[i]));
        assert_ok(hx_ucx_link_open(pair->ends[i], &pair->links[i]));
        assert_int_equal(hx_ucx_link_addresses(pair->links[i], addresses[i]), 2 + i);
    }
    assert_ok(hx_ucx_link_connect(pair->links[0], addresses[1], 3));
    assert_ok(hx_ucx_link_connect(pair->links[1], addresses[0], 2));
    for (size_t i = 0; i < SPANS; i++)
        pair->spans[i] = (hx_span){memset(sent[i], (int)i + 1, SPAN_BYTES), SPAN_BYTES};
    hx_ucx_link_send(pair->links[1], pair->spans, SPANS, refs);
    hx_ucx_link_receive(pair->links[0], memset(received, 0, sizeof received), sizeof received);
    assert_ok(hx_ucx_link_advance(pair->links[0], HX_UCX_RECEIVED, PATIENCE_MS));
    assert_ok(hx_ucx_link_advance(pair->links[1], HX_UCX_ALL_SENT, PATIENCE_MS));
    assert_true(memcmp(sent, received, sizeof sent) == 0);
}

static void unlink_pair(const linked_pair *pair)
{
    for (size_t i = 0; i < 2; i++) {
        hx_ucx_link_close(pair->links[i]);
        hx_ucx_close(pair->ends[i]);
    }
}

TEST(the_receiver_reads_from_the_senders_pages_into_its_own)
{
    linked_pair pair;
    signal(SIGHUP, SIG_DFL);
    link_and_send(HX_UCX_SHARED_MEMORY, &(hx_refcount){1, release}, &pair);
    assert_int_equal(direct_bytes, sizeof sent);
    assert_true(signal(SIGHUP, SIG_DFL) == SIG_DFL); /* which UCX takes over as it loads */
    unlink_pair(&pair);
}

TEST(what_was_offered_before_a_break_cannot_be_had_after_it)
{
    linked_pair pair;
    hx_refcount refs = {1, release};
    link_and_send(HX_UCX_LOOPBACK, &refs, &pair);
    hx_ucx_link_send(pair.links[1], pair.spans, SPANS, &refs);
    hx_refcount_drop(&refs);
    assert_int_equal(hx_ucx_link_advance(pair.links[1], HX_UCX_ALL_SENT, 10), HX_TIMEOUT);
    assert_false(is_released);
    hx_ucx_link_break(pair.links[1]);
    assert_true(is_released);
    hx_ucx_link_receive(pair.links[0], memset(received, 0, sizeof received), sizeof received);
    assert_int_equal(hx_ucx_link_advance(pair.links[0], HX_UCX_RECEIVED, PATIENCE_MS), HX_UNAVAILABLE);
    assert_null(memchr(received, 1, sizeof received));
    unlink_pair(&pair);
}

int main(void)
{
    const struct CMUnitTest cases[] = {cmocka_unit_test(ports_are_grouped_by_numa_node),
                                       cmocka_unit_test(a_page_takes_the_group_on_its_node),
                                       cmocka_unit_test(the_receiver_reads_from_the_senders_pages_into_its_own),
                                       cmocka_unit_test(what_was_offered_before_a_break_cannot_be_had_after_it)};
    return cmocka_run_group_tests(cases, NULL, NULL);
}
