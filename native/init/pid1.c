/* A cell's pid 1. It makes the cell's /proc, which only a process in the pid namespace can, and then adopts whatever a
 * killed launcher leaves. When it dies, the kernel kills every process of the cell.
 *
 * It reaps only when the monitor asks. So nothing is reaped while the monitor looks for the processes of a command, and
 * one that forks to dodge that search leaves a zombie in view. */
#include "init.h"

#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/mount.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __x86_64__
#define ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#endif
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
#define KILL BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)

static const struct sock_filter only_reaping[] = {
    LOAD(arch), BPF_JUMP(BPF_JMP | BPF_JEQ, ARCHITECTURE, 1, 0), KILL,
    LOAD(nr), ALLOW(ppoll), ALLOW(read), ALLOW(wait4), ALLOW(sendmsg), ALLOW(exit_group), KILL,
};

static void hand_over_procfs(void)
{
    int mount = -1, context = CALL(fsopen, "proc", 0);
    if (context >= 0 && CALL(fsconfig, context, FSCONFIG_CMD_CREATE, 0, 0, 0) == 0)
        mount = CALL(fsmount, context, 0, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC);
    tell(&(struct report){PROCFS, mount < 0 ? errno : 0}, mount, "");
    must(CALL(close_range, MONITOR + 1, ~0u, 0));
}

static void reap(void)
{
    struct rusage usage;
    int pid, status;
    while ((pid = CALL(wait4, -1, &status, WNOHANG, &usage)) > 0) {
        struct report report = {EXITED, status, pid};
        add_usage(&report, &usage);
        tell(&report, -1, "");
    }
    tell(&(struct report){ALL_REAPED, .flags = pid == 0 ? HAS_CHILDREN : 0}, -1, "");
}

void be_pid1(void)
{
    hand_over_procfs();
    uint64_t child = 1 << (SIGCHLD - 1);
    int deaths = must(CALL(signalfd4, -1, &child, sizeof child, SFD_NONBLOCK));
    drop_privileges(0);
    load_filter(only_reaping, sizeof only_reaping, 0);

    /* After telling of a death, it waits for the monitor alone. A flood of deaths is then one message. */
    struct pollfd waits[] = {{MONITOR, POLLIN}, {deaths, POLLIN}};
    for (int count = 2;;) {
        struct signalfd_siginfo scratch;
        if (CALL(ppoll, waits, count, NULL, NULL) <= 0)
            continue;
        if (!waits[0].revents) {
            tell(&(struct report){ORPHAN_DIED}, -1, "");
            count = 1;
        } else if (CALL(read, MONITOR, &scratch, 1) == 1) {
            CALL(read, deaths, &scratch, sizeof scratch);
            reap();
            count = 2;
        } else {
            _exit(0);
        }
    }
}
