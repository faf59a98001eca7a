#include "cluster/records/records.h"

#include "cluster/records/epoch.h"

#include <assert.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <sys/random.h>

enum { NONCE_BYTES = 12, TAG_BYTES = 16, MAX_STEPS = 8 };

hx_status hx_record_pack(const ProtobufCMessage *message, hx_span *bytes_out)
{
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + HX_KEY_BYTES);
    if (!bytes)
        return HX_OUT_OF_MEMORY();
    *bytes_out = (hx_span){bytes, protobuf_c_message_pack(message, bytes)};
    return HX_OK;
}

void *hx_record_unpack(const ProtobufCMessageDescriptor *type, hx_span bytes)
{
    ProtobufCMessage *message;
    return hx_wire_decode(type, &bytes, 1, &message, &(hx_cursor){0}) == HX_OK ? message : NULL;
}

hx_key hx_record_digest(hx_span bytes)
{
    hx_key digest;
    SHA256(bytes.bytes, bytes.size, digest.bytes);
    return digest;
}

hx_key hx_record_sign(const hx_cluster *cluster, const char *label, hx_span bytes)
{
    const char *secret = cluster->options.secret;
    hx_key signature = {{0}};
    hx_key digests[] = {hx_record_digest((hx_span){(const uint8_t *)label, strlen(label)}), hx_record_digest(bytes)};
    HMAC(EVP_sha256(), secret, (int)strlen(secret), (const uint8_t *)digests, sizeof digests, signature.bytes, NULL);
    return signature;
}

bool hx_record_is_signed(const hx_cluster *cluster, const char *label, hx_span bytes, hx_span signature)
{
    hx_key right = hx_record_sign(cluster, label, bytes);
    return signature.size == sizeof right && CRYPTO_memcmp(&right, signature.bytes, sizeof right) == 0;
}

/* AES-256-GCM, in place. The nonce and the tag follow the text. */
static bool apply_cipher(const hx_cluster *cluster, bool encrypts, uint8_t *text, size_t size)
{
    hx_key key = hx_record_sign(cluster, "seal", (hx_span){(const uint8_t *)"", 0});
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

hx_status hx_record_seal(const hx_cluster *cluster, const ProtobufCMessage *message, hx_span *bytes_out)
{
    _Static_assert(NONCE_BYTES + TAG_BYTES <= HX_KEY_BYTES, "a packed record has room for a key");
    hx_span bytes;
    HX_TRY(hx_record_pack(message, &bytes));
    if (!apply_cipher(cluster, true, (uint8_t *)bytes.bytes, bytes.size)) {
        free((void *)bytes.bytes);
        return HX_FAIL(HX_IO, "cannot encrypt a %s", message->descriptor->short_name);
    }
    *bytes_out = (hx_span){bytes.bytes, bytes.size + NONCE_BYTES + TAG_BYTES};
    return HX_OK;
}

void *hx_record_unseal(const hx_cluster *cluster, const ProtobufCMessageDescriptor *type, hx_span bytes)
{
    uint8_t *text = bytes.size >= NONCE_BYTES + TAG_BYTES ? malloc(bytes.size) : NULL;
    if (!text)
        return NULL;
    size_t size = bytes.size - NONCE_BYTES - TAG_BYTES;
    bool is_genuine = apply_cipher(cluster, false, memcpy(text, bytes.bytes, bytes.size), size);
    void *message = is_genuine ? hx_record_unpack(type, (hx_span){text, size}) : NULL;
    free(text);
    return message;
}

uint64_t hx_record_number(const hx_etcd_entry *entry)
{
    uint64_t number = 0;
    if (entry && entry->value.size == sizeof number)
        memcpy(&number, entry->value.bytes, sizeof number);
    return number;
}

uint64_t hx_record_count(const hx_etcd_entry *entry)
{
    return entry ? (uint64_t)entry->version + hx_record_number(entry) : 0;
}

uint64_t hx_record_list_digest(const hx_etcd_list *list)
{
    uint64_t digest = 1;
    for (size_t i = 0; i < list->count; i++)
        digest = hx_mix(digest + (uint64_t)list->entries[i].revision);
    return digest | 1;
}

uint64_t hx_record_draw_id(void)
{
    uint64_t id;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        id = hx_mix((uint64_t)hx_now_ns());
    return id ? id : 1;
}

static hx_status explain(hx_status status, const char *change)
{
    if (status != HX_UNAVAILABLE && status != HX_TIMEOUT)
        return status;
    return HX_FAIL(HX_UNAVAILABLE, "cannot %s while etcd is out of reach; reads go on, so try again later: %s", change,
                   hx_last_error());
}

hx_status hx_record_commit(hx_cluster *cluster, const char *change, const hx_etcd_condition *conditions,
                           size_t condition_count, hx_etcd_change *changes, size_t change_count)
{
    assert(condition_count <= MAX_STEPS && change_count <= MAX_STEPS);
    hx_epoch epoch = hx_epoch_now(cluster);
    hx_etcd_change all[3 * MAX_STEPS];
    hx_etcd_key marks[2 * MAX_STEPS];
    size_t mark_count = 0;
    memcpy(all, changes, change_count * sizeof *changes);
    /* A key that the change relies on is marked too, such as the namespace of a new context. */
    for (size_t i = 0; epoch.is_open && i < change_count + condition_count; i++) {
        const hx_etcd_condition *condition = i < change_count ? NULL : &conditions[i - change_count];
        const char *key = condition ? condition->key : changes[i].key;
        bool is_new = hx_epoch_merges(key);
        for (size_t earlier = 0; condition && earlier < change_count; earlier++)
            is_new = is_new && strcmp(changes[earlier].key, key) != 0;
        if (!is_new)
            continue;
        marks[mark_count] = hx_epoch_mark_of(epoch, key);
        all[change_count + mark_count] = (hx_etcd_change){.key = marks[mark_count].text};
        mark_count++;
    }
    HX_TRY(explain(hx_etcd_commit(cluster->etcd, conditions, condition_count, all, change_count + mark_count), change));
    memcpy(changes, all, change_count * sizeof *changes);
    return HX_OK;
}

hx_status hx_record_remove_all(hx_cluster *cluster, const hx_etcd_list *keys)
{
    for (size_t next = 0; next < keys->count;) {
        hx_etcd_change removals[HX_ETCD_MAX_STEPS];
        size_t count = 0;
        while (count < HX_COUNT(removals) && next < keys->count)
            removals[count++] = (hx_etcd_change){keys->entries[next++].key, .removes = true};
        HX_TRY(hx_canceller_pause(&cluster->leaving, 0));
        HX_TRY(hx_etcd_commit(cluster->etcd, NULL, 0, removals, count));
    }
    return HX_OK;
}

hx_status hx_record_read(hx_cluster *cluster, const char *change, const char *key, hx_etcd_list *list_out)
{
    return explain(hx_etcd_read(cluster->etcd, &(hx_etcd_query){key, .freshness = HX_FRESH}, list_out), change);
}
