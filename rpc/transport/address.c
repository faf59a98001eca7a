#include "rpc/transport/address.h"

#include "base/error.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { UNIX_PATH_BYTES = sizeof((struct sockaddr_un *)NULL)->sun_path };

static hx_status parse_unix(const char *path, hx_address *address_out)
{
    if (!strncmp(path, "///", 3)) /* unix:///path, as gRPC's own tools write it */
        path += 2;
    if (!*path || strlen(path) >= UNIX_PATH_BYTES)
        return HX_FAIL(HX_INVALID, "a Unix socket's path must be 1 to %d bytes long, and '%s' is not",
                       UNIX_PATH_BYTES - 1, path);
    *address_out = (hx_address){.is_unix = true};
    snprintf(address_out->host, sizeof address_out->host, "%s", path);
    return HX_OK;
}

hx_status hx_address_parse(const char *text, hx_address *address_out)
{
    if (!strncmp(text, "unix:", 5))
        return parse_unix(text + 5, address_out);
    bool bracketed = *text == '[';
    const char *host = text + bracketed;
    size_t length = 0;
    while (isalnum((unsigned char)host[length]) || (host[length] && strchr(bracketed ? ":.%" : "._-", host[length])))
        length++;
    const char *joint = bracketed ? "]:" : ":";
    const char *digits = strncmp(host + length, joint, strlen(joint)) ? "" : host + length + strlen(joint);
    char *end;
    unsigned long port = strtoul(digits, &end, 10);
    if (!length || length >= HX_HOST_BYTES || !isdigit((unsigned char)*digits) || *end || port > UINT16_MAX)
        return HX_FAIL(HX_INVALID, "'%s' is not an address; write it like 127.0.0.1:7470, [::1]:7470 or unix:PATH",
                       text);
    *address_out = (hx_address){.port = (uint16_t)port};
    memcpy(address_out->host, host, length);
    return HX_OK;
}

hx_address_text hx_address_format(const hx_address *address)
{
    hx_address_text out;
    if (address->is_unix)
        snprintf(out.text, sizeof out.text, "unix:%s", address->host);
    else if (strchr(address->host, ':'))
        snprintf(out.text, sizeof out.text, "[%s]:%u", address->host, address->port);
    else
        snprintf(out.text, sizeof out.text, "%s:%u", address->host, address->port);
    return out;
}

bool hx_address_of_socket(const struct sockaddr *socket_address, socklen_t size, hx_address *address_out)
{
    hx_address address = {.is_unix = socket_address->sa_family == AF_UNIX};
    if (address.is_unix) {
        int length = (int)(size - offsetof(struct sockaddr_un, sun_path));
        snprintf(address.host, sizeof address.host, "%.*s", length,
                 ((const struct sockaddr_un *)socket_address)->sun_path);
    } else {
        char port[8];
        if (getnameinfo(socket_address, size, address.host, sizeof address.host, port, sizeof port,
                        NI_NUMERICHOST | NI_NUMERICSERV) != 0)
            return false;
        address.port = (uint16_t)strtoul(port, NULL, 10);
        /* A dual-stack socket spells IPv4 addresses this way. */
        const char *mapped = address.host + strlen("::ffff:");
        if (!strncmp(address.host, "::ffff:", strlen("::ffff:")) && strchr(mapped, '.'))
            memmove(address.host, mapped, strlen(mapped) + 1);
    }
    *address_out = address;
    return true;
}

static hx_status look_up(const hx_address *address, struct addrinfo **found_out)
{
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(address->host, port, &hints, found_out);
    return failure ? HX_FAIL(HX_NOT_FOUND, "cannot find the host '%s': %s", address->host, gai_strerror(failure))
                   : HX_OK;
}

hx_status hx_address_resolve(const hx_address *address, hx_address *numeric_out)
{
    if (address->is_unix) {
        *numeric_out = *address;
        return HX_OK;
    }
    struct addrinfo *found;
    HX_TRY(look_up(address, &found));
    const struct addrinfo *best = found;
    for (const struct addrinfo *other = found->ai_next; other && best->ai_family != AF_INET; other = other->ai_next)
        best = other->ai_family == AF_INET ? other : best;
    bool known = hx_address_of_socket(best->ai_addr, best->ai_addrlen, numeric_out);
    freeaddrinfo(found);
    return known ? HX_OK : HX_FAIL(HX_NOT_FOUND, "the host '%s' has no IP address", address->host);
}

bool hx_address_is_local(const hx_address *address)
{
    struct in_addr ipv4;
    if (inet_pton(AF_INET, address->host, &ipv4) == 1 && ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET)
        return true;
    return address->is_unix || !strcmp(address->host, "::1") || !strcmp(address->host, "localhost");
}

/* These return an errno, or 0. */

static int try_bind(const struct sockaddr *address, socklen_t size)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0)
        return errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    int cause = bind(fd, address, size) == 0 ? 0 : errno;
    close(fd);
    return cause;
}

/* gRPC replaces whatever socket it finds at the path, so a live one must be told from a dead server's here. */
static int try_unix(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path, strlen(path));
    struct stat info;
    if (lstat(path, &info) != 0) {
        int cause = try_bind((const struct sockaddr *)&address, sizeof address);
        if (!cause)
            unlink(path);
        return cause;
    }
    if (!S_ISSOCK(info.st_mode))
        return EEXIST;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return errno;
    bool dead = connect(fd, (const struct sockaddr *)&address, sizeof address) != 0 && errno == ECONNREFUSED;
    close(fd);
    return dead ? 0 : EADDRINUSE;
}

hx_status hx_address_check_free(const hx_address *numeric)
{
    int cause;
    if (numeric->is_unix) {
        cause = try_unix(numeric->host);
    } else {
        struct addrinfo *found;
        HX_TRY(look_up(numeric, &found));
        cause = try_bind(found->ai_addr, found->ai_addrlen);
        freeaddrinfo(found);
    }
    if (!cause)
        return HX_OK;
    return HX_FAIL(cause == EADDRINUSE ? HX_EXISTS : HX_IO, "cannot listen on %s: %s; %schoose another --listen",
                   hx_address_format(numeric).text, strerror(cause),
                   cause == EADDRINUSE ? "stop the program that has it, or " : "");
}
