/* The server's credentials as OpenSSL takes them. */
#include "base/error.h"
#include "rpc/http/state.h"

#include <openssl/err.h>

static bool use_identity(SSL_CTX *tls, const hx_credentials *credentials)
{
    BIO *chain = BIO_new_mem_buf(credentials->certificate, -1), *key_text = BIO_new_mem_buf(credentials->key, -1);
    X509 *own = chain ? PEM_read_bio_X509(chain, NULL, NULL, "") : NULL;
    EVP_PKEY *key = key_text ? PEM_read_bio_PrivateKey(key_text, NULL, NULL, "") : NULL;
    bool used = own && key && SSL_CTX_use_certificate(tls, own) == 1 && SSL_CTX_use_PrivateKey(tls, key) == 1;
    for (X509 *issuer; used && (issuer = PEM_read_bio_X509(chain, NULL, NULL, "")); X509_free(issuer))
        used = SSL_CTX_add1_chain_cert(tls, issuer) == 1;
    EVP_PKEY_free(key);
    X509_free(own);
    BIO_free(key_text);
    BIO_free(chain);
    return used;
}

static bool demand_certificates(SSL_CTX *tls, const char *authorities)
{
    static const unsigned char SESSIONS[] = "helixkv"; /* without a name for them, resuming one fails the handshake */
    BIO *text = BIO_new_mem_buf(authorities, -1);
    bool added = text && SSL_CTX_set_session_id_context(tls, SESSIONS, sizeof SESSIONS) == 1;
    for (X509 *authority; added && (authority = PEM_read_bio_X509(text, NULL, NULL, "")); X509_free(authority))
        added = X509_STORE_add_cert(SSL_CTX_get_cert_store(tls), authority) == 1;
    BIO_free(text);
    SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    return added;
}

hx_status hx_http_tls_open(const hx_credentials *credentials, SSL_CTX **tls_out)
{
    SSL_CTX *tls = SSL_CTX_new(TLS_server_method());
    hx_status status = HX_OK;
    if (tls && SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION) == 1 && use_identity(tls, credentials) &&
        (!credentials->authorities || demand_certificates(tls, credentials->authorities))) {
        SSL_CTX_set_options(tls, SSL_OP_NO_RENEGOTIATION);
        *tls_out = tls;
    } else {
        const char *reason = ERR_reason_error_string(ERR_peek_last_error());
        status = HX_FAIL(HX_INVALID, "--http cannot use the TLS certificates: %s", reason ? reason : "out of memory");
        SSL_CTX_free(tls);
    }
    ERR_clear_error(); /* the end of a PEM text counts as one */
    return status;
}
