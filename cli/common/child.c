#include "cli/common/child.h"

#include "base/arith.h"
#include "base/file.h"

#include <assert.h>
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 128 };

hx_status hx_child_start(void (*body)(void *context, int output_fd), void *context, hx_child *child_out)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return hx_file_fail("create", "a pipe");
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(context, ends[1]);
        _exit(1);
    }
    close(ends[1]);
    FILE *output = pid > 0 ? fdopen(ends[0], "r") : NULL;
    if (!output) {
        close(ends[0]);
        return hx_file_fail("start", "a second process");
    }
    *child_out = (hx_child){pid, output};
    return HX_OK;
}

void hx_child_end(hx_child *child, int signal_number)
{
    if (!child->output)
        return;
    kill(child->pid, signal_number);
    waitpid(child->pid, NULL, 0);
    fclose(child->output);
    *child = (hx_child){0};
}

/* The parent may have threads, so this allocates nothing. */
static void become_server(void *arguments, int output_fd)
{
    for (char **variable = environ; *variable; variable++)
        if (!strncmp(*variable, "HELIXKV_", strlen("HELIXKV_")))
            **variable = '_';
    if (dup2(output_fd, STDOUT_FILENO) >= 0)
        execv("/proc/self/exe", arguments);
}

hx_status hx_child_serve(const char *const *flags, hx_child *child_out, hx_address_text *address_out)
{
    const char *arguments[MAX_ARGUMENTS] = {"helixkv", "serve", "--json", "--listen=127.0.0.1:0",
                                            "--log-level=warning"};
    for (size_t i = 0; *flags; i++) {
        assert(i + 1 < HX_COUNT(arguments));
        if (!arguments[i])
            arguments[i] = *flags++;
    }
    hx_child server;
    HX_TRY(hx_child_start(become_server, (void *)arguments, &server));
    json_t *ready = json_loadf(server.output, JSON_DISABLE_EOF_CHECK, NULL);
    const char *address = json_string_value(json_object_get(ready, "listen"));
    if (address) {
        snprintf(address_out->text, sizeof address_out->text, "%s", address);
        *child_out = server;
    } else {
        hx_child_end(&server, SIGKILL);
    }
    json_decref(ready);
    return address ? HX_OK : HX_FAIL(HX_UNAVAILABLE, "helixkv serve did not start");
}
