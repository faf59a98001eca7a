/* confine HOW PROGRAM [ARGUMENTS]: runs a program as on a host that allows it less.
 *   no-io-uring   seccomp refuses io_uring, as Docker's default profile does
 *   no-direct     seccomp answers O_DIRECT as a filesystem without it does
 *   ordinary      with 8 MiB of lockable memory, and as `nobody` if started by root */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NOBODY = 65534, MEMLOCK_BYTES = 8 << 20 };

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(test, value, skipped) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, skipped)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define INSTALL(rules) install(&(struct sock_fprog){sizeof(rules) / sizeof *(rules), rules})

static bool install(const struct sock_fprog *filter)
{
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, filter) == 0;
}

static bool refuse_io_uring(void)
{
    struct sock_filter rules[] = {LOAD(nr), UNLESS(BPF_JEQ, SYS_io_uring_setup, 1), RETURN(SECCOMP_RET_ERRNO | EPERM),
                                  RETURN(SECCOMP_RET_ALLOW)};
    return INSTALL(rules);
}

static bool refuse_direct(void)
{
    struct sock_filter on_open[] = {LOAD(nr),
                                    UNLESS(BPF_JEQ, SYS_openat, 3),
                                    LOAD(args[2]),
                                    UNLESS(BPF_JSET, O_DIRECT, 1),
                                    RETURN(SECCOMP_RET_ERRNO | EINVAL),
                                    RETURN(SECCOMP_RET_ALLOW)};
    struct sock_filter later[] = {LOAD(nr),
                                  UNLESS(BPF_JEQ, SYS_fcntl, 5),
                                  LOAD(args[1]),
                                  UNLESS(BPF_JEQ, F_SETFL, 3),
                                  LOAD(args[2]),
                                  UNLESS(BPF_JSET, O_DIRECT, 1),
                                  RETURN(SECCOMP_RET_ERRNO | EINVAL),
                                  RETURN(SECCOMP_RET_ALLOW)};
    return INSTALL(on_open) && INSTALL(later);
}

static bool become_ordinary(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return false;
    limit.rlim_cur = limit.rlim_max = limit.rlim_max < MEMLOCK_BYTES ? limit.rlim_max : MEMLOCK_BYTES;
    return setrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
           (geteuid() != 0 || (setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0));
}

int main(int count, char **arguments)
{
    if (count < 3)
        return 2;
    int program = open(arguments[2], O_RDONLY | O_CLOEXEC); /* while its directory can be reached */
    const char *how = arguments[1];
    errno = EINVAL;
    if ((!strcmp(how, "no-io-uring") && refuse_io_uring()) || (!strcmp(how, "no-direct") && refuse_direct()) ||
        (!strcmp(how, "ordinary") && become_ordinary()))
        fexecve(program, arguments + 2, environ);
    perror("confine");
    return 1;
}
