/* UCX's functions, from a library that is loaded at first need and never unloaded. Only this folder includes it. Any
 * thread. */
#ifndef HX_RPC_TRANSPORT_UCX_LIBRARY_H
#define HX_RPC_TRANSPORT_UCX_LIBRARY_H

#include "helixkv/status.h"

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#define HX_UCX_FUNCTIONS(EACH)                                                                                         \
    EACH(ucp_get_version);                                                                                             \
    EACH(ucp_config_read);                                                                                             \
    EACH(ucp_config_modify);                                                                                           \
    EACH(ucp_config_release);                                                                                          \
    EACH(ucp_init_version);                                                                                            \
    EACH(ucp_cleanup);                                                                                                 \
    EACH(ucp_worker_create);                                                                                           \
    EACH(ucp_worker_destroy);                                                                                          \
    EACH(ucp_worker_get_address);                                                                                      \
    EACH(ucp_worker_release_address);                                                                                  \
    EACH(ucp_worker_get_efd);                                                                                          \
    EACH(ucp_worker_arm);                                                                                              \
    EACH(ucp_worker_progress);                                                                                         \
    EACH(ucp_ep_create);                                                                                               \
    EACH(ucp_ep_close_nbx);                                                                                            \
    EACH(ucp_tag_send_nbx);                                                                                            \
    EACH(ucp_tag_probe_nb);                                                                                            \
    EACH(ucp_tag_msg_recv_nbx);                                                                                        \
    EACH(ucp_request_free);                                                                                            \
    EACH(ucs_status_string);                                                                                           \
    EACH(ucs_log_push_handler)

#define HX_UCX_MEMBER(name) __typeof__(name) *(name) /* NOLINT(bugprone-macro-parentheses): a declaration */

/* Valid once hx_ucx_library_load has succeeded. */
extern struct hx_ucx_library {
    HX_UCX_FUNCTIONS(HX_UCX_MEMBER);
} hx_libucp;

hx_status hx_ucx_library_load(void);

#endif
