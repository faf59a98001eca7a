/* Child processes that do not outlive this one. Main thread only. */
#ifndef HX_CLI_COMMON_CHILD_H
#define HX_CLI_COMMON_CHILD_H

#include "rpc/transport/address.h"

#include <stdio.h>
#include <sys/types.h>

/* A process of ours, and the pipe that it writes to. Zeroed is none. */
typedef struct hx_child {
    pid_t pid;
    FILE *output;
} hx_child;

/* `body` runs in the child, which exits if it returns. */
hx_status hx_child_start(void (*body)(void *context, int output_fd), void *context, hx_child *child_out);
/* Starts `helixkv serve` on a free loopback port, and waits until it is ready. `flags` ends with NULL. The user's
 * HELIXKV_* variables do not reach it. */
hx_status hx_child_serve(const char *const *flags, hx_child *child_out, hx_address_text *address_out);
/* Sends the signal and waits for the exit. Takes none. */
void hx_child_end(hx_child *child, int signal_number);

#endif
