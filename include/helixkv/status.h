/* How every helixkv call reports its result. */
#ifndef HELIXKV_STATUS_H
#define HELIXKV_STATUS_H

#ifdef __cplusplus
extern "C" {
#endif

#define HX_PUBLIC __attribute__((visibility("default")))

/* Values never change; later releases may add more. */
typedef enum hx_status {
    HX_OK = 0,
    HX_INVALID = 1,          /* bad input */
    HX_NOT_FOUND = 2,        /* no such name or file; a cache miss is HX_OK */
    HX_EXISTS = 3,           /* the name or key is taken */
    HX_BUSY = 4,             /* all that could make room is in use; try again */
    HX_NO_SPACE = 5,         /* does not fit the budget, however long the caller waits */
    HX_NO_MEMORY = 6,        /* the host refused memory or a thread */
    HX_TIMEOUT = 7,          /* the deadline passed */
    HX_IO = 8,               /* a drive, a file or a device failed */
    HX_CORRUPT = 9,          /* stored bytes failed their check */
    HX_UNSUPPORTED = 10,     /* valid, but not by this release or machine */
    HX_UNAVAILABLE = 11,     /* the peer cannot be reached or is stopping */
    HX_CANCELLED = 12,       /* by the caller */
    HX_UNAUTHENTICATED = 13, /* no token, or one that the server does not know */
    HX_DENIED = 14           /* the token lacks the right */
} hx_status;

/* One line on why this thread's last failed call failed. Valid until the thread's next helixkv call. */
HX_PUBLIC const char *hx_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
