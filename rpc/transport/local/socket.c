#include "rpc/transport/local/socket.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/file.h"

#include <poll.h>
#include <stdio.h>
#include <unistd.h>

typedef union descriptor_space {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
} descriptor_space;

/* Every user that has no id in this user namespace seems to have this one. */
enum { OVERFLOW_UID = 65534 };

/* An abstract name leaves no file behind, and is out of reach from other hosts and network namespaces. */
hx_status hx_local_address_of_name(const char *name, hx_local_address *address_out)
{
    size_t length = strlen(name);
    if (length >= sizeof address_out->place.sun_path ||
        strncmp(name, HX_LOCAL_SOCKET_PREFIX, strlen(HX_LOCAL_SOCKET_PREFIX)) != 0)
        return HX_FAIL(HX_INVALID, "'%s' is not the name of a helixkv socket", name);
    *address_out = (hx_local_address){{.sun_family = AF_UNIX}, offsetof(struct sockaddr_un, sun_path) + 1 + length};
    memcpy(address_out->place.sun_path + 1, name, length);
    return HX_OK;
}

hx_status hx_local_address_of_path(const char *path, hx_local_address *address_out)
{
    size_t length = strlen(path), room = sizeof address_out->place.sun_path;
    if (!length || length >= room)
        return HX_FAIL(HX_INVALID, "a Unix socket's path must be 1 to %zu bytes long, and '%s' is not", room - 1, path);
    *address_out = (hx_local_address){{.sun_family = AF_UNIX}, sizeof address_out->place};
    memcpy(address_out->place.sun_path, path, length);
    return HX_OK;
}

hx_status hx_local_open(int *socket_out)
{
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return hx_file_fail("open", "a Unix socket");
    *socket_out = fd;
    return HX_OK;
}

hx_status hx_local_connect(const hx_local_address *address, int *socket_out)
{
    int fd;
    HX_TRY(hx_local_open(&fd));
    if (connect(fd, (const struct sockaddr *)&address->place, address->size) == 0) {
        *socket_out = fd;
        return HX_OK;
    }
    hx_status status = hx_file_fail("connect to", address->place.sun_path + !*address->place.sun_path);
    close(fd);
    return status;
}

struct ucred hx_local_peer(int socket)
{
    struct ucred peer = {.uid = (uid_t)-1};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer;
}

bool hx_local_is_same_user(int socket)
{
    uid_t user = hx_local_peer(socket).uid;
    return user == geteuid() && user != OVERFLOW_UID;
}

bool hx_local_send(int socket, const void *bytes, size_t size, int fd)
{
    descriptor_space space = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, size}, .msg_iovlen = 1};
    if (fd >= 0) {
        message.msg_control = &space;
        message.msg_controllen = sizeof space;
        space.aligned =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(space.bytes + CMSG_LEN(0), &fd, sizeof fd);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)size;
}

bool hx_local_wait(int socket, int64_t deadline_ns)
{
    struct pollfd readable = {.fd = socket, .events = POLLIN};
    do {
        double left_ms = 1 - hx_ms_since(deadline_ns);
        if (poll(&readable, 1, left_ms > INT_MAX ? -1 : (int)HX_MAX(left_ms, 0)) > 0)
            return true;
    } while (hx_now_ns() < deadline_ns);
    return false;
}

ssize_t hx_local_receive(int socket, void *bytes, size_t size, int *fd_out)
{
    struct msghdr ahead = {0};
    if (!fd_out && recvmsg(socket, &ahead, MSG_DONTWAIT | MSG_PEEK) < 0)
        return errno == ECONNRESET ? 0 : -1;
    if (ahead.msg_flags & MSG_CTRUNC)
        return 0;
    descriptor_space space = {.bytes = {0}};
    /* The kernel closes the descriptors that have no room here. */
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size},
                             .msg_iovlen = 1,
                             .msg_control = &space,
                             .msg_controllen = fd_out ? CMSG_LEN(sizeof(int)) : 0};
    ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    if (fd_out) {
        *fd_out = -1;
        if (received >= 0 && space.aligned.cmsg_type == SCM_RIGHTS && space.aligned.cmsg_len == CMSG_LEN(sizeof(int)))
            memcpy(fd_out, space.bytes + CMSG_LEN(0), sizeof *fd_out);
    }
    return received < 0 && errno == ECONNRESET ? 0 : received;
}

hx_status hx_local_ask(int socket, const hx_local_packet *packet, int fd, int64_t deadline_ns,
                       hx_local_packet *answer_out)
{
    hx_local_send(socket, packet, sizeof *packet, fd); /* a server that refuses at once still says why */
    if (!hx_local_wait(socket, deadline_ns))
        return HX_FAIL(HX_TIMEOUT, "the server did not answer");
    char answer[HX_ERROR_BYTES] = {HX_LOCAL_REFUSED};
    if (hx_local_receive(socket, answer, sizeof answer - 1, NULL) != sizeof *answer_out || *answer != HX_LOCAL_ACCEPTED)
        return HX_FAIL(HX_UNSUPPORTED, "the server refused the buffer: %s", answer + 1);
    memcpy(answer_out, answer, sizeof *answer_out);
    return HX_OK;
}

void hx_local_refuse(int socket)
{
    char packet[1 + HX_ERROR_BYTES];
    int size = snprintf(packet, sizeof packet, "%c%s", HX_LOCAL_REFUSED, hx_last_error());
    hx_local_send(socket, packet, (size_t)size, -1);
}
