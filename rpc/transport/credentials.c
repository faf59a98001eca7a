#include "rpc/transport/credentials.h"

#include "base/arith.h"
#include "base/file.h"

#include <ctype.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_PEM_BYTES (4 * HX_MIB)
enum { MAX_TOKEN_FILE_BYTES = 4096 };

hx_status hx_token_check(const char *token)
{
    size_t length = 0;
    while (token[length] > ' ' && token[length] <= '~')
        length++;
    if (!length || length > HX_MAX_TOKEN_BYTES || token[length])
        return HX_FAIL(HX_INVALID, "a token is one word of printable ASCII, at most %d long", HX_MAX_TOKEN_BYTES);
    return HX_OK;
}

hx_status hx_token_read(const char *path, char **token_out)
{
    size_t size;
    HX_TRY(hx_file_read(path, MAX_TOKEN_FILE_BYTES, token_out, &size));
    while (size && isspace((unsigned char)(*token_out)[size - 1]))
        (*token_out)[--size] = '\0';
    return hx_token_check(*token_out) == HX_OK ? HX_OK : HX_FAIL(HX_INVALID, "%s: %s", path, hx_last_error());
}

/* The first in the text, or NULL. */
static X509 *parse_certificate(const char *pem)
{
    BIO *text = BIO_new_mem_buf(pem, -1);
    X509 *certificate = text ? PEM_read_bio_X509(text, NULL, NULL, "") : NULL;
    BIO_free(text);
    return certificate;
}

/* With an empty passphrase, since OpenSSL would otherwise ask the terminal for one. */
static EVP_PKEY *parse_key(const char *pem)
{
    BIO *text = BIO_new_mem_buf(pem, -1);
    EVP_PKEY *key = text ? PEM_read_bio_PrivateKey(text, NULL, NULL, "") : NULL;
    BIO_free(text);
    return key;
}

static hx_status read_certificates(const char *path, char **pem_out)
{
    size_t size;
    HX_TRY(hx_file_read(path, MAX_PEM_BYTES, pem_out, &size));
    X509 *first = parse_certificate(*pem_out);
    bool found = first != NULL;
    X509_free(first);
    return found ? HX_OK
                 : HX_FAIL(HX_INVALID, "%s holds no certificate; give a PEM file with BEGIN CERTIFICATE in it", path);
}

static hx_status read_identity(const hx_credential_sources *sources, hx_credentials *credentials)
{
    const char *path = sources->certificate_path, *key_path = sources->key_path;
    size_t size;
    if (!path || !key_path)
        return HX_FAIL(HX_INVALID, "a TLS certificate and its key go together; give both");
    HX_TRY(read_certificates(path, &credentials->certificate));
    HX_TRY(hx_file_read(key_path, MAX_PEM_BYTES, &credentials->key, &size));
    X509 *certificate = parse_certificate(credentials->certificate);
    EVP_PKEY *key = parse_key(credentials->key);
    hx_status status = HX_OK;
    if (!certificate)
        status = HX_OUT_OF_MEMORY();
    else if (!key)
        status = HX_FAIL(HX_INVALID, "%s holds no private key; give a PEM file with no passphrase", key_path);
    else if (!X509_check_private_key(certificate, key))
        status = HX_FAIL(HX_INVALID, "%s is not the key of the first certificate in %s", key_path, path);
    else if (X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0)
        status = HX_FAIL(HX_INVALID, "the certificate in %s has expired; renew it", path);
    EVP_PKEY_free(key);
    X509_free(certificate);
    return status;
}

static hx_status fill(const hx_credential_sources *sources, hx_credentials *credentials)
{
    if (sources->token) {
        HX_TRY(hx_token_check(sources->token));
        char *header;
        if (asprintf(&header, "Bearer %s", sources->token) < 0)
            return HX_OUT_OF_MEMORY();
        credentials->authorization = header;
    }
    if (sources->certificate_path || sources->key_path)
        HX_TRY(read_identity(sources, credentials));
    if (sources->authorities_path)
        HX_TRY(read_certificates(sources->authorities_path, &credentials->authorities));
    credentials->tls = sources->tls || credentials->certificate || credentials->authorities;
    return HX_OK;
}

hx_status hx_credentials_load(const hx_credential_sources *sources, hx_credentials *credentials_out)
{
    hx_credentials credentials = {0};
    hx_status status = fill(sources, &credentials);
    if (status == HX_OK) {
        *credentials_out = credentials;
    } else {
        ERR_clear_error(); /* or this thread's next use of OpenSSL would find them */
        hx_credentials_free(&credentials);
    }
    return status;
}

static void free_secret(char *text)
{
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}

void hx_credentials_free(hx_credentials *credentials)
{
    free_secret(credentials->authorization);
    free_secret(credentials->key);
    free(credentials->certificate);
    free(credentials->authorities);
    *credentials = (hx_credentials){0};
}
