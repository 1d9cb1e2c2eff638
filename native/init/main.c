/* What pid 1 and a launcher share. */
#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

long must(long result)
{
    if (result >= 0)
        return result;
    /* A launcher stays until the monitor hangs up, so that a request which is on its way gets this as its answer. */
    struct report failure = {FAILED, errno, failed_call};
    if (CALL(getpid) != 1 && tell(&failure, -1, ""))
        while (CALL(read, MONITOR, &failure, 1) > 0)
            continue;
    _exit(125);
}

bool tell(const struct report *report, int fd, const char *text)
{
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec parts[] = {{(void *)report, sizeof *report}, {(void *)text, strlen(text)}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    if (fd >= 0) {
        message.msg_control = room, message.msg_controllen = sizeof room;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_len = CMSG_LEN(sizeof fd), rights->cmsg_level = SOL_SOCKET, rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    long sent = CALL(sendmsg, MONITOR, &message, MSG_NOSIGNAL | UNTRAPPED_SEND);
    if (fd >= 0)
        must(sent);
    return sent >= 0;
}

void set_capabilities(uint32_t effective, uint32_t permitted)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2] = {{effective, permitted}};
    must(CALL(capset, &header, sets));
}

/* The process starts with a capability that no command has, which keeps them from reading or tracing it until it is
 * not dumpable. The monitor has already cut the bounding set down and set `no_new_privs`. */
void drop_privileges(uint32_t kept)
{
    must(CALL(chdir, "/"));
    must(CALL(prctl, PR_SET_DUMPABLE, 0));
    set_capabilities(kept, kept);
}

int load_filter(const void *program, size_t size, unsigned flags)
{
    struct sock_fprog filter = {size / sizeof(struct sock_filter), (struct sock_filter *)program};
    return size ? must(CALL(seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter)) : -1;
}

void add_usage(struct report *report, const struct rusage *usage)
{
    report->cpu_microseconds += (usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) * 1000000 + usage->ru_utime.tv_usec +
                                usage->ru_stime.tv_usec;
    if (usage->ru_maxrss * 1024 > report->peak_bytes)
        report->peak_bytes = usage->ru_maxrss * 1024;
}

/* Every signal is blocked and has its default action, as in the monitor. */
void begin(void)
{
    must(CALL(close_range, MONITOR, ~0u, 0));
    must(CALL(dup3, STDIN_FILENO, MONITOR, O_CLOEXEC));
    must(CALL(dup3, STDOUT_FILENO, STDIN_FILENO));
    CALL(prctl, PR_SET_NAME, "agentcell");
    if (CALL(getpid) == 1)
        be_pid1();
    be_launcher();
}
