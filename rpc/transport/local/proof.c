#include "rpc/transport/local/proof.h"

#include "base/arith.h"
#include "base/file.h"

#include <endian.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdlib.h>
#include <unistd.h>

static hx_status identify(int socket, hx_socket_identity *identity_out)
{
    uint64_t cookie;
    if (getsockopt(socket, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){sizeof cookie}) != 0)
        return hx_file_fail("get the cookie of", "a socket");
    char *boot_id;
    size_t size;
    HX_TRY(hx_file_read("/proc/sys/kernel/random/boot_id", 2 * sizeof identity_out->boot_id, &boot_id, &size));
    *identity_out = (hx_socket_identity){.cookie = htole64(cookie)};
    memcpy(identity_out->boot_id, boot_id, HX_MIN(size, sizeof identity_out->boot_id));
    free(boot_id);
    return HX_OK;
}

hx_status hx_local_sign(uint8_t kind, const uint8_t *ticket, const hx_socket_identity *identity,
                        hx_local_packet *packet_out)
{
    uint8_t text[1 + sizeof identity->cookie + sizeof identity->boot_id] = {kind}, digest[EVP_MAX_MD_SIZE];
    memcpy(text + 1, identity, sizeof text - 1);
    if (!HMAC(EVP_sha256(), ticket, HX_SECRET_BYTES, text, sizeof text, digest, NULL))
        return HX_OUT_OF_MEMORY();
    packet_out->kind = kind;
    memcpy(packet_out->secret, digest, sizeof packet_out->secret);
    return HX_OK;
}

hx_status hx_local_challenge(int socket, const uint8_t *ticket, int64_t deadline_ns)
{
    hx_socket_identity identity;
    hx_local_packet challenge, expected, answer;
    HX_TRY(identify(socket, &identity));
    HX_TRY(hx_local_sign(HX_LOCAL_CHALLENGE, ticket, &identity, &challenge));
    HX_TRY(hx_local_sign(HX_LOCAL_ACCEPTED, ticket, &identity, &expected));
    HX_TRY(hx_local_ask(socket, &challenge, socket, deadline_ns, &answer));
    return CRYPTO_memcmp(&answer, &expected, sizeof answer) == 0
               ? HX_OK
               : HX_FAIL(HX_UNSUPPORTED, "another program than the server listens at its local socket");
}

hx_status hx_local_identify_client(int client_end, hx_socket_identity *identity_out)
{
    struct ucred listener = hx_local_peer(client_end);
    if (listener.pid != getpid() || listener.uid != geteuid())
        return HX_FAIL(HX_INVALID, "a challenge must come with the client's own end of its connection to the server");
    return identify(client_end, identity_out);
}
