/* A switch with a delay, for bench/pool_network.py on kernels without netem.
 *
 *   delay_switch PORTS DELAY_US BYTES_PER_SECOND
 *
 * It makes the TUN devices port1, port2 and so on, prints a line, and then passes each IPv4 packet to the port that the
 * last byte of its destination names. A port delivers at most that many bytes a second, or any number if that is 0. */
#include "base/arith.h"
#include "base/clock.h"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { MAX_PORTS = 16, PACKETS = 4096, QUEUE_PACKETS = 1024, READS_IN_TURN = 16, SECOND_NS = 1000000000 };
enum { DESTINATION_END = sizeof(struct virtio_net_hdr) + offsetof(struct iphdr, daddr) + sizeof(in_addr_t) };

typedef struct packet {
    struct packet *next;
    int64_t due_ns;
    size_t size;
    uint8_t bytes[sizeof(struct virtio_net_hdr) + IP_MAXPACKET];
} packet;

typedef struct port {
    packet *first, *last;
    size_t queued;
    int64_t free_ns; /* when its link has delivered all of those */
} port;

static struct pollfd devices[MAX_PORTS];
static port ports[MAX_PORTS];
static size_t port_count;
static int64_t delay_ns, bytes_per_second;
static packet packets[PACKETS], *unused; /* a stack, so that few are ever touched */

/* With offloads a packet is up to 64 KiB, which keeps the switch cheap. */
static int open_device(size_t number)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "port%u", (uint8_t)number);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) || ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) {
        perror("cannot make a TUN device");
        exit(1);
    }
    return device;
}

/* False if the device has no more. */
static bool receive(int device)
{
    packet *taken = unused;
    ssize_t size = taken ? read(device, taken->bytes, sizeof taken->bytes) : 0;
    if (size < DESTINATION_END)
        return false;
    size_t number = taken->bytes[DESTINATION_END - 1];
    if (number < 1 || number > port_count || ports[number - 1].queued == QUEUE_PACKETS)
        return true;
    port *to = &ports[number - 1];
    int64_t arrival_ns = hx_now_ns() + delay_ns;
    to->free_ns = HX_MAX(to->free_ns, arrival_ns) + (bytes_per_second ? size * SECOND_NS / bytes_per_second : 0);
    unused = taken->next;
    taken->next = NULL;
    taken->due_ns = to->free_ns;
    taken->size = (size_t)size;
    *(to->queued++ ? &to->last->next : &to->first) = taken;
    to->last = taken;
    return true;
}

/* Returns when the next packet is due. */
static int64_t deliver(size_t index)
{
    port *own = &ports[index];
    while (own->queued && own->first->due_ns <= hx_now_ns()) {
        packet *sent = own->first;
        (void)!write(devices[index].fd, sent->bytes, sent->size); /* a port that is down loses it */
        own->first = sent->next;
        own->queued--;
        sent->next = unused;
        unused = sent;
    }
    return own->queued ? own->first->due_ns : INT64_MAX;
}

int main(int argc, char **argv)
{
    port_count = argc == 4 ? strtoul(argv[1], NULL, 10) : 0;
    if (!port_count || port_count > MAX_PORTS) {
        fputs("usage: delay_switch PORTS DELAY_US BYTES_PER_SECOND\n", stderr);
        return 2;
    }
    delay_ns = strtoll(argv[2], NULL, 10) * 1000;
    bytes_per_second = strtoll(argv[3], NULL, 10);
    for (size_t i = 0; i < PACKETS; i++) {
        packets[i].next = unused;
        unused = &packets[i];
    }
    for (size_t i = 0; i < port_count; i++)
        devices[i] = (struct pollfd){open_device(i + 1), POLLIN, 0};
    puts("ready");
    fflush(stdout);
    for (;;) {
        int64_t next_ns = hx_now_ns() + SECOND_NS / 2;
        for (size_t i = 0; i < port_count; i++) {
            int64_t due_ns = deliver(i);
            next_ns = HX_MIN(next_ns, due_ns);
        }
        int64_t wait_ns = next_ns - hx_now_ns();
        ppoll(devices, port_count, &(struct timespec){.tv_nsec = HX_MAX(wait_ns, 0)}, NULL);
        for (size_t i = 0; i < port_count; i++)
            for (int reads = 0; devices[i].revents && reads < READS_IN_TURN && receive(devices[i].fd); reads++)
                continue;
    }
}
