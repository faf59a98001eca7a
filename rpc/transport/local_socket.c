#include "rpc/transport/local_socket.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/file.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef union descriptor_space {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
} descriptor_space;

/* An abstract name leaves no file behind, and is out of reach from other hosts and network namespaces. */
static hx_status open_socket(const char *name, bool listening, int *socket_out)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(name);
    if (length >= sizeof address.sun_path || strncmp(name, HX_LOCAL_SOCKET_PREFIX, strlen(HX_LOCAL_SOCKET_PREFIX)) != 0)
        return HX_FAIL(HX_INVALID, "'%s' is not the name of a helixkv socket", name);
    memcpy(address.sun_path + 1, name, length);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && (listening ? bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, SOMAXCONN) == 0
                              : connect(fd, (struct sockaddr *)&address, size) == 0)) {
        *socket_out = fd;
        return HX_OK;
    }
    hx_status status = hx_file_fail("open the socket", name);
    if (fd >= 0)
        close(fd);
    return status;
}

hx_status hx_local_listen(const char *name, int *socket_out)
{
    return open_socket(name, true, socket_out);
}

hx_status hx_local_connect(const char *name, int *socket_out)
{
    int fd;
    HX_TRY(open_socket(name, false, &fd));
    if (!hx_local_is_same_user(fd)) {
        close(fd);
        return HX_FAIL(HX_UNSUPPORTED, "the server runs as another user");
    }
    *socket_out = fd;
    return HX_OK;
}

bool hx_local_is_same_user(int socket)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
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
