/* A launcher: the parent of one command at a time. It adopts the command's orphans, so everything below it belongs to
 * that command, and a timeout can kill exactly that. It is used again if the command leaves nothing behind.
 *
 * It starts its child ahead of time, and the child takes the request from the monitor itself. A command then waits for
 * nothing but its `execve`. Until that, the two share their memory, so the launcher can see what was received. */
#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_FDS = 5 + MOST_PASSED, MOST_FILTERS = 3 * 4096 * 8, MOST_IN_A_PACKET = 1 << 16, USUAL_WORDS = 512, USUAL_UMASK = 022 };

/* What a command can change in its parent, and the next command would inherit. */
struct inheritance {
    struct rlimit limits[RLIM_NLIMITS];
    cpu_set_t cpus;
    long priority, policy, io_priority;
};

static struct command command;
static struct launch launch; /* Its size is zero until the child has received one. */
static bool has_mapped;      /* memory for a large command's words, which only the launcher's end frees */

/* Returns how many descriptors came, or -1 if some were lost or the monitor has hung up. */
static int receive(void *head, size_t head_size, void *rest, size_t rest_size, int *fds)
{
    _Alignas(struct cmsghdr) char room[CMSG_SPACE(MOST_FDS * sizeof *fds)];
    struct iovec parts[] = {{head, head_size}, {rest, rest_size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2, .msg_control = room, .msg_controllen = sizeof room};
    if (CALL(recvmsg, MONITOR, &message, MSG_CMSG_CLOEXEC) <= 0)
        return -1;
    if (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC))
        return errno = message.msg_flags & MSG_TRUNC ? EMSGSIZE : EMFILE, failed_call = SYS_recvmsg, -1;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    size_t size = rights ? rights->cmsg_len - CMSG_LEN(0) : 0;
    if (rights)
        memcpy(fds, CMSG_DATA(rights), size);
    return size / sizeof *fds;
}

static void set_limits(const struct setup *setup)
{
    struct rlimit limit;
    /* The OOM killer is to take a command first. The monitor's own procfs is still the working folder. */
    int score = must(CALL(openat, AT_FDCWD, "self/oom_score_adj", O_WRONLY));
    must(CALL(write, score, "1000", 4)), CALL(close, score);
    must(CALL(prlimit64, 0, RLIMIT_NPROC, NULL, &limit));
    if (setup->tasks && setup->tasks < limit.rlim_max)
        must(CALL(prlimit64, 0, RLIMIT_NPROC, &(struct rlimit){setup->tasks, setup->tasks}));
    must(CALL(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit));
    must(CALL(prlimit64, 0, RLIMIT_NOFILE, &(struct rlimit){setup->open_files, limit.rlim_max}));
}

/* The monitor's namespaces, Landlock domain and filter are inherited. This adds what the monitor could not work under. */
static void seal(void)
{
    static char filters[MOST_FILTERS];
    struct setup setup;
    int fds[MOST_FDS];
    int count = must(receive(&setup, sizeof setup, filters, sizeof filters, fds));
    command.terminal = setup.flags & HAS_TERMINAL ? fds[--count] : -1;
    command.in_landlock_tier = count;
    CALL(umask, USUAL_UMASK); /* Later it may be a trapped call. */
    set_limits(&setup);
    if (setup.flags & OWN_CGROUP_NAMESPACE)
        must(CALL(unshare, CLONE_NEWCGROUP));
    drop_privileges(command.capabilities = setup.capabilities);
    must(CALL(prctl, PR_SET_CHILD_SUBREAPER, 1));
    if (command.in_landlock_tier)
        must(CALL(landlock_restrict_self, fds[0], 0)), CALL(close, fds[0]);
    load_filter(filters, setup.launcher_filter, SECCOMP_FILTER_FLAG_LOG);
    command.notify = (struct filter){filters + setup.launcher_filter, setup.notify_filter};
    command.denied = (struct filter){command.notify.program + setup.notify_filter, setup.command_filter};
    if (setup.flags & TRAPS_EARLY) {
        start_trapping(command.notify, "");
        command.notify.size = 0;
    }
}

static void look_at(struct inheritance *found)
{
    memset(found, 0, sizeof *found);
    for (int resource = 0; resource < RLIM_NLIMITS; resource++)
        CALL(prlimit64, 0, resource, NULL, found->limits + resource);
    CALL(sched_getaffinity, 0, sizeof found->cpus, &found->cpus);
    found->priority = CALL(getpriority, PRIO_PROCESS, 0);
    found->policy = CALL(sched_getscheduler, 0);
    found->io_priority = CALL(ioprio_get, 1, 0);
}

/* Returns whether any child is left. */
static bool reap(int options, struct report *report)
{
    struct rusage usage;
    int pid;
    while ((pid = CALL(wait4, -1, NULL, options, &usage)) > 0)
        add_usage(report, &usage), report->pid++;
    return pid == 0;
}

static char *split(char *strings, char **words, uint32_t count)
{
    for (; count--; strings += strlen(strings) + 1)
        *words++ = strings;
    *words = NULL;
    return strings;
}

static void *map(size_t size, int fd)
{
    has_mapped = true;
    return (void *)must(CALL(mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | (fd < 0 ? MAP_ANON : 0), fd, 0));
}

static _Noreturn void be_child(void)
{
    static char packet[MOST_IN_A_PACKET], *usual_words[USUAL_WORDS];
    if (command.terminal < 0)
        CALL(setsid);
    int fds[MOST_FDS], count = must(receive(&launch, sizeof launch, packet, sizeof packet, fds));
    /* A signal that another command sent while it waited was not meant for this one. */
    while (CALL(rt_sigtimedwait, &(uint64_t){~0ull}, NULL, &(struct timespec){0}, sizeof(uint64_t)) > 0)
        continue;
    size_t wanted = launch.arguments + launch.variables + 3; /* with two ends, and a place in front for `sh` */
    char **words = wanted <= USUAL_WORDS ? usual_words : map(wanted * sizeof *words, -1);
    command.folder = launch.flags & STRINGS_IN_FILE ? map(launch.size, fds[count - 1]) : packet;
    command.search_path = command.folder + strlen(command.folder) + 1;
    command.arguments = words + 1, command.environment = command.arguments + launch.arguments + 1;
    char *variables = split(command.search_path + strlen(command.search_path) + 1, command.arguments, launch.arguments);
    split(variables, command.environment, launch.variables);
    command.pipes = fds, command.launch = &launch;
    if (launch.umask != USUAL_UMASK)
        CALL(umask, launch.umask);
    become_command(&command);
}

/* Returns its pid, or -errno. */
static int start_child(void)
{
    static _Alignas(16) char stack[1 << 15];
    /* The launcher leads a terminal's session. Were it the command, job control could not stop it. */
    if (command.terminal >= 0 && CALL(ioctl, command.terminal, TIOCSCTTY, 0))
        return -errno;
    return clone_on_stack(CLONE_VM | SIGCHLD, stack + sizeof stack, be_child);
}

static struct report wait_for(int child)
{
    for (struct report report = {EXITED};;) {
        struct rusage usage;
        siginfo_t found;
        /* Looking first means that a launcher which has been killed dies before it takes the status along. */
        CALL(waitid, P_ALL, 0, &found, WEXITED | WNOWAIT | WUNTRACED);
        int pid = must(CALL(wait4, -1, &report.value, WUNTRACED, &usage));
        if (!WIFSTOPPED(report.value)) {
            add_usage(&report, &usage);
            if (pid == child)
                return report;
        } else if (!command.has_started) {
            CALL(kill, child, SIGCONT);
        } else if (pid == child && command.terminal >= 0 && WSTOPSIG(report.value) != SIGSTOP) {
            tell(&(struct report){STOPPED}, -1, "");
        }
    }
}

/* Returns false once the monitor has hung up. */
static bool await_request(void)
{
    struct pollfd monitor = {MONITOR, POLLIN};
    while (CALL(ppoll, &monitor, 1, NULL, NULL) <= 0)
        continue;
    return monitor.revents == POLLIN;
}

/* A child that was started ahead may be killed, or there may be no room for one. Then it is started on request. */
static struct report run(bool starts_ahead)
{
    struct report report;
    launch.size = command.folder_error = command.has_started = 0;
    for (; !launch.size; starts_ahead = false) {
        if (!starts_ahead && !await_request())
            _exit(0);
        int child = start_child();
        if (child > 0)
            report = wait_for(child);
        else if (!starts_ahead)
            return CALL(read, MONITOR, &launch, sizeof launch), (struct report){NO_PROCESS, -child};
    }
    if (command.terminal >= 0) /* As a shell does after a command, so that the jobs that it left get no hang-up. */
        CALL(ioctl, command.terminal, TIOCSPGRP, &(int){CALL(getpid)}), CALL(close, command.terminal);
    report.flags = reap(WNOHANG, &report) ? HAS_CHILDREN : 0;
    return command.folder_error ? (struct report){BAD_FOLDER, command.folder_error} : report;
}

void be_launcher(void)
{
    struct inheritance pristine, now;
    struct report report;
    seal();
    look_at(&pristine);
    do {
        report = run(!(launch.flags & IS_LAST));
        look_at(&now);
        if (!report.flags && command.terminal < 0 && !has_mapped && !memcmp(&now, &pristine, sizeof now))
            report.flags = REUSABLE;
    } while (tell(&report, -1, "") && report.flags == REUSABLE);
    CALL(close, MONITOR);
    reap(0, &report);
    _exit(0);
}
