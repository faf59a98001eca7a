#include "rpc/transport/local/listener.h"

#include "base/file.h"
#include "base/log.h"
#include "base/thread.h"
#include "rpc/transport/local/socket.h"

#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ACCEPT_PAUSE_US = 10 * 1000 };
enum { BY_NAME, BY_PATH, SOCKETS };

struct hx_local_listener {
    struct pollfd sockets[SOCKETS];
    hx_local_address file; /* once it has been made */
    hx_local_admit *admit;
    void *context;
    pthread_t thread;
    atomic_bool stopping;
};

static void accept_client(const hx_local_listener *own, int listening)
{
    int socket = accept4(listening, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0) {
        usleep(ACCEPT_PAUSE_US); /* out of descriptors */
    } else if (own->admit(own->context, socket) != HX_OK) {
        hx_local_refuse(socket);
        /* An unread packet would turn the close into a reset, which hides the refusal. */
        shutdown(socket, SHUT_RD);
        recv(socket, NULL, 0, MSG_DONTWAIT);
        close(socket);
    }
}

static void *accept_clients(void *argument)
{
    hx_local_listener *own = argument;
    while (!own->stopping) {
        if (poll(own->sockets, SOCKETS, -1) <= 0)
            continue;
        for (size_t i = 0; i < SOCKETS && !own->stopping; i++)
            if (own->sockets[i].revents)
                accept_client(own, own->sockets[i].fd);
    }
    return NULL;
}

static hx_status listen_at(const hx_local_address *address, const char *text, struct pollfd *socket_out)
{
    int fd;
    HX_TRY(hx_local_open(&fd));
    if (bind(fd, (const struct sockaddr *)&address->place, address->size) == 0 && listen(fd, SOMAXCONN) == 0) {
        socket_out->fd = fd;
        return HX_OK;
    }
    hx_status status = hx_file_fail("listen at", text);
    close(fd);
    return status;
}

static void remove_dead_socket(const hx_local_address *address)
{
    struct stat file;
    int probe;
    if (lstat(address->place.sun_path, &file) != 0 || !S_ISSOCK(file.st_mode) || hx_local_open(&probe) != HX_OK)
        return;
    if (connect(probe, (const struct sockaddr *)&address->place, address->size) != 0 && errno == ECONNREFUSED)
        unlink(address->place.sun_path);
    close(probe);
}

static hx_status listen_at_file(hx_local_listener *own, const char *path)
{
    hx_local_address address;
    HX_TRY(hx_local_address_of_path(path, &address));
    remove_dead_socket(&address);
    HX_TRY(listen_at(&address, path, &own->sockets[BY_PATH]));
    own->file = address;
    /* Others may be able to write the folder, and so to put a link there. */
    return fchmodat(AT_FDCWD, path, 0666, AT_SYMLINK_NOFOLLOW) == 0 ? HX_OK
                                                                    : hx_file_fail("let other users connect to", path);
}

static hx_status start(hx_local_listener *own, const char *name, hx_local_file file)
{
    hx_local_address address;
    HX_TRY(hx_local_address_of_name(name, &address));
    HX_TRY(listen_at(&address, name, &own->sockets[BY_NAME]));
    hx_status status = file.path ? listen_at_file(own, file.path) : HX_OK;
    if (status != HX_OK && file.is_advertised)
        return status;
    if (status != HX_OK)
        hx_log(HX_LOG_WARNING, "%s; clients in other network namespaces will use gRPC", hx_last_error());
    return hx_thread_start("local acceptor", accept_clients, own, &own->thread);
}

static void free_listener(hx_local_listener *own)
{
    if (own->file.size)
        unlink(own->file.place.sun_path);
    for (size_t i = 0; i < SOCKETS; i++)
        if (own->sockets[i].fd >= 0)
            close(own->sockets[i].fd);
    free(own);
}

hx_status hx_local_listener_open(const char *name, hx_local_file file, hx_local_admit *admit, void *context,
                                 hx_local_listener **listener_out)
{
    hx_local_listener *own = malloc(sizeof *own);
    if (!own)
        return HX_OUT_OF_MEMORY();
    *own = (hx_local_listener){.sockets = {{-1, POLLIN, 0}, {-1, POLLIN, 0}}, .admit = admit, .context = context};
    hx_status status = start(own, name, file);
    if (status == HX_OK)
        *listener_out = own;
    else
        free_listener(own);
    return status;
}

void hx_local_listener_close(hx_local_listener *listener)
{
    if (!listener)
        return;
    listener->stopping = true;
    shutdown(listener->sockets[BY_NAME].fd, SHUT_RDWR);
    pthread_join(listener->thread, NULL);
    free_listener(listener);
}
