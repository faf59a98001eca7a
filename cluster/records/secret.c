#include "cluster/records/secret.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

enum { NONCE_BYTES = 12, TAG_BYTES = 16 };

hx_key hx_secret_sign(const hx_node *node, const char *label, hx_span bytes)
{
    const char *secret = node->secret;
    hx_key signature = {{0}};
    hx_key digests[] = {hx_record_digest((hx_span){(const uint8_t *)label, strlen(label)}), hx_record_digest(bytes)};
    HMAC(EVP_sha256(), secret, (int)strlen(secret), (const uint8_t *)digests, sizeof digests, signature.bytes, NULL);
    return signature;
}

bool hx_secret_verify(const hx_node *node, const char *label, hx_span bytes, hx_span signature)
{
    hx_key right = hx_secret_sign(node, label, bytes);
    return signature.size == sizeof right && CRYPTO_memcmp(&right, signature.bytes, sizeof right) == 0;
}

/* AES-256-GCM, in place. The nonce and the tag follow the text. */
static bool apply_cipher(const hx_node *node, bool encrypts, uint8_t *text, size_t size)
{
    hx_key key = hx_secret_sign(node, "seal", (hx_span){(const uint8_t *)"", 0});
    uint8_t *nonce = text + size, *tag = nonce + NONCE_BYTES;
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    int written;
    bool done = cipher && (!encrypts || RAND_bytes(nonce, NONCE_BYTES) == 1) &&
                EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key.bytes, nonce, encrypts) &&
                EVP_CipherUpdate(cipher, text, &written, text, (int)size) &&
                (encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, TAG_BYTES, tag)) &&
                EVP_CipherFinal_ex(cipher, nonce, &written) &&
                (!encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, TAG_BYTES, tag));
    EVP_CIPHER_CTX_free(cipher);
    return done;
}

hx_status hx_secret_encrypt(const hx_node *node, const ProtobufCMessage *message, hx_span *bytes_out)
{
    _Static_assert(NONCE_BYTES + TAG_BYTES <= HX_KEY_BYTES, "a packed record has room for a key");
    hx_span bytes;
    HX_TRY(hx_record_pack(message, &bytes));
    if (!apply_cipher(node, true, (uint8_t *)bytes.bytes, bytes.size)) {
        free((void *)bytes.bytes);
        return HX_FAIL(HX_IO, "cannot encrypt a %s", message->descriptor->short_name);
    }
    *bytes_out = (hx_span){bytes.bytes, bytes.size + NONCE_BYTES + TAG_BYTES};
    return HX_OK;
}

void *hx_secret_decrypt(const hx_node *node, const ProtobufCMessageDescriptor *type, hx_span bytes)
{
    uint8_t *text = bytes.size >= NONCE_BYTES + TAG_BYTES ? malloc(bytes.size) : NULL;
    if (!text)
        return NULL;
    size_t size = bytes.size - NONCE_BYTES - TAG_BYTES;
    bool is_genuine = apply_cipher(node, false, memcpy(text, bytes.bytes, bytes.size), size);
    void *message = is_genuine ? hx_record_unpack(type, (hx_span){text, size}) : NULL;
    free(text);
    return message;
}
