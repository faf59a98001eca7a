#include "rpc/transport/stuck_socket.h"

#include "base/clock.h"
#include "base/log.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_WATCHED = 64 };

static bool address_of(int fd, bool of_peer, hx_address *address_out)
{
    struct sockaddr_storage storage = {0};
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sizeof storage;
    return (of_peer ? getpeername(fd, address, &size) : getsockname(fd, address, &size)) == 0 &&
           hx_address_of_socket(address, size, address_out);
}

static bool is_full_and_leads_to(int fd, const hx_address *peer)
{
    hx_address found;
    if (!address_of(fd, true, &found) || (found.is_unix && !*found.host && !address_of(fd, false, &found)))
        return false;
    struct pollfd writable = {.fd = fd, .events = POLLOUT};
    return found.is_unix == peer->is_unix && found.port == peer->port && !strcmp(found.host, peer->host) &&
           poll(&writable, 1, 0) == 0;
}

/* Returns duplicates, since the number of a descriptor that is not ours may be closed and reused at any time. */
static size_t find_full_sockets(const hx_address *peer, struct pollfd found[MAX_WATCHED])
{
    size_t count = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors)
        return 0;
    for (const struct dirent *entry; count < MAX_WATCHED && (entry = readdir(descriptors));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        /* Asked first too, because closing the duplicate of a file would drop the process's locks on it. */
        int copy = is_full_and_leads_to(fd, peer) ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
        if (copy >= 0 && is_full_and_leads_to(copy, peer))
            found[count++] = (struct pollfd){.fd = copy, .events = POLLOUT};
        else if (copy >= 0)
            close(copy);
    }
    closedir(descriptors);
    return count;
}

void hx_stuck_sockets_shut_down(const hx_address *peer, int watch_ms)
{
    struct pollfd sockets[MAX_WATCHED];
    size_t count = find_full_sockets(peer, sockets);
    int64_t start_ns = hx_now_ns();
    for (int left_ms = watch_ms; count && left_ms > 0; left_ms = watch_ms - (int)hx_ms_since(start_ns)) {
        poll(sockets, count, left_ms);
        for (size_t i = count; i-- > 0;) {
            if (sockets[i].revents) {
                close(sockets[i].fd);
                sockets[i] = sockets[--count];
            }
        }
    }
    for (size_t i = 0; i < count; i++) {
        hx_log(HX_LOG_DEBUG, "dropping a connection whose peer reads nothing: %s", hx_address_format(peer).text);
        shutdown(sockets[i].fd, SHUT_RDWR);
        close(sockets[i].fd);
    }
}
