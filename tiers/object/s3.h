/* The objects under one prefix of an S3 bucket. Names are relative to the prefix, and have only letters, digits and
 * `/ . _ -`. Any thread that base/thread.h started; a call blocks it, and tries again after a passing failure.
 *
 * HX_UNAVAILABLE or HX_TIMEOUT is a bucket that is away or slow, HX_DENIED or HX_INVALID a wrong setting, and
 * HX_NOT_FOUND a missing object. */
#ifndef HX_TIERS_OBJECT_S3_H
#define HX_TIERS_OBJECT_S3_H

#include "tiers/object/http_client.h"

typedef struct hx_s3 hx_s3;

typedef struct hx_s3_object {
    char name[64], etag[128];
    uint64_t size;
} hx_s3_object;

/* `url` is s3://BUCKET or s3://BUCKET/PREFIX. It reads AWS's settings, and sends nothing yet. A request fails once
 * nothing has moved for `stall_ms`. */
hx_status hx_s3_open(const char *url, int64_t stall_ms, hx_s3 **s3_out);
/* As hx_http_client_cancel. */
void hx_s3_cancel(hx_s3 *s3);
/* Takes NULL. */
void hx_s3_close(hx_s3 *s3);
/* s3://BUCKET/PREFIX/, which lives as long as the client. */
const char *hx_s3_url(const hx_s3 *s3);

/* With `only_if_new`, HX_EXISTS if there is such an object, or another is being written. That may be this call's own,
 * if an answer was lost. */
hx_status hx_s3_put(hx_s3 *s3, const char *name, const void *bytes, size_t size, bool only_if_new);
/* A missing object is no error. */
hx_status hx_s3_delete(hx_s3 *s3, const char *name);
/* Adds the hx_s3_objects that start with `folder` and come after `after`, in order of name, until it has `most` or
 * more. Longer names than it can hold are left out. The caller frees the bytes, after a failure too. */
hx_status hx_s3_list(hx_s3 *s3, const char *folder, const char *after, size_t most, hx_buffer *objects);

typedef struct hx_s3_read {
    const char *name;
    uint64_t offset, size;
    const char *etag;             /* unless NULL, an object that has another is not found */
    const atomic_bool *cancelled; /* or NULL */
    hx_body_sink *sink;           /* gets each byte once, in order */
    void *context;
} hx_s3_read;

/* HX_CORRUPT if the object is too short. */
hx_status hx_s3_get(hx_s3 *s3, const hx_s3_read *read);
/* The same, without the read's sink. The caller frees the bytes. */
hx_status hx_s3_get_bytes(hx_s3 *s3, hx_s3_read read, void **bytes_out);

#endif
