/* Starting a program as a shell would: the PATH search, scripts with no #! line, and statuses 126 and 127.
 * All of this runs in the launcher's child, on the launcher's memory. */
#include "init.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { NOT_EXECUTABLE = 126, NOT_FOUND = 127, MOST_SHOWN = 256, MOST_EXPLAINED = 80 };

/* Once a call has been received from the listener, only a fatal signal ends its wait. Between the filter and the
 * hand-over, a trapped call would wait for ever. */
void start_trapping(struct filter notify, const char *program)
{
    int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    int listener = load_filter(notify.program, notify.size, flags);
    tell(&(struct report){LISTENING}, listener, program);
    if (!*program) /* Otherwise `execve` closes it, and `close` could be a denied call. */
        CALL(close, listener);
}

static const char *describe(int code)
{
    switch (code) {
    case E2BIG: return "Argument list too long";
    case EACCES: return "Permission denied";
    case EAGAIN: return "Resource temporarily unavailable";
    case EINVAL: return "Invalid argument";
    case EIO: return "Input/output error";
    case EISDIR: return "Is a directory";
    case ELIBBAD: return "Accessing a corrupted shared library";
    case ELOOP: return "Too many levels of symbolic links";
    case EMFILE: case ENFILE: return "Too many open files";
    case ENAMETOOLONG: return "File name too long";
    case ENOENT: return "No such file or directory";
    case ENOEXEC: return "Exec format error";
    case ENOMEM: return "Cannot allocate memory";
    case ENOTDIR: return "Not a directory";
    case EPERM: return "Operation not permitted";
    case EROFS: return "Read-only file system";
    case ETXTBSY: return "Text file busy";
    default: return "cannot be executed";
    }
}

static _Noreturn void fail(const char *name, int code, const char *reason)
{
    char line[sizeof "agentcell: " + 4 * MOST_SHOWN + MOST_EXPLAINED], *end = stpcpy(line, "agentcell: ");
    for (int at = 0; name[at] && at < MOST_SHOWN; at++) {
        unsigned char byte = name[at];
        /* Control characters are spelt out, and so are the first bytes of UTF-8's own. */
        if (byte < ' ' || byte == 127 || (byte == 0xC2 && (unsigned char)name[at + 1] < 0xA0))
            *end++ = '\\', *end++ = 'x', *end++ = "0123456789abcdef"[byte >> 4], *end++ = "0123456789abcdef"[byte & 15];
        else
            *end++ = byte;
    }
    end = stpcpy(stpcpy(stpcpy(end, ": "), reason ?: describe(code)), "\n");
    CALL(write, STDERR_FILENO, line, end - line);
    _exit(code == ENOENT || code == ENOTDIR ? NOT_FOUND : NOT_EXECUTABLE);
}

/* The first executable file of that name, or else the first file. `path` has room for PATH_MAX bytes and a slash. */
static char *find_program(char *name, const char *search_path, char *path)
{
    if (*strchrnul(name, '/'))
        return name;
    for (int wanted = X_OK; wanted >= F_OK; wanted--) {
        for (const char *folder = search_path, *end = NULL; !end || *end; folder = end + 1) {
            size_t length = (end = strchrnul(folder, ':')) - folder;
            if (length + strlen(name) + 3 > PATH_MAX)
                continue;
            char *last = stpcpy(stpcpy(mempcpy(path, length ? folder : ".", length ?: 1), "/"), name);
            if (CALL(faccessat, AT_FDCWD, path, wanted))
                continue;
            stpcpy(last, "/");
            bool is_folder = !CALL(faccessat, AT_FDCWD, path, F_OK);
            *last = 0;
            if (!is_folder)
                return path;
        }
    }
    fail(name, ENOENT, "command not found");
}

/* Whether it is a script with no #! line. */
static bool needs_shell(const char *program)
{
    char head[128 + 1] = {0};
    int fd = CALL(faccessat, AT_FDCWD, program, X_OK) ? -1 : CALL(openat, AT_FDCWD, program, O_RDONLY | O_NONBLOCK);
    long size = CALL(read, fd, head, sizeof head - 1);
    CALL(close, fd);
    return size >= 0 && strlen(head) == size && !(head[0] == '#' && head[1] == '!');
}

static void execute_with_shell(const struct command *command, char *program)
{
    command->arguments[-1] = "sh", command->arguments[0] = program;
    CALL(execve, "/bin/sh", command->arguments - 1, command->environment);
}

/* One of the numbers may be that of the monitor's socket, so this comes after the last report. */
static void place_pipes(const struct command *command)
{
    int *pipes = command->pipes + 3, passed = command->launch->passed;
    for (int at = 0; at < passed; at++) {
        int place = command->launch->places[at];
        for (int later = at + 1; later < passed; later++)
            if (pipes[later] == place)
                pipes[later] = CALL(fcntl, place, F_DUPFD_CLOEXEC, 0);
        if ((pipes[at] == place ? CALL(fcntl, place, F_SETFD, 0) : CALL(dup3, pipes[at], place)) < 0)
            fail(command->arguments[0], errno, "a passed descriptor is beyond the cell's limit on open files");
    }
}

/* The capabilities stay permitted until `execve`, so that none of the user's processes can read the launcher's memory.
 * The monitor has set the securebit that keeps them across a change of ids. */
static void become_user(const struct command *command)
{
    const struct launch *launch = command->launch;
    if (launch->flags & CHANGES_IDS) {
        must(CALL(setgroups, launch->group_count, launch->groups));
        must(CALL(setresgid, launch->gid, launch->gid, launch->gid));
        must(CALL(setresuid, launch->uid, launch->uid, launch->uid));
        must(CALL(prctl, PR_SET_DUMPABLE, 0));
    }
    if (launch->flags & JOINS_NAMESPACE)
        must(CALL(setns, command->pipes[3 + launch->passed], CLONE_NEWUSER));
    must(CALL(prctl, PR_SET_SECUREBITS, 0));
    set_capabilities(launch->uid ? 0 : command->capabilities, command->capabilities);
}

/* The hard limit is lowered too, so the command cannot raise it. */
static void limit(int resource, int64_t most)
{
    if (most >= 0)
        must(CALL(prlimit64, 0, resource, &(struct rlimit){most, most}));
}

void become_command(struct command *command)
{
    char path[PATH_MAX + 1], *name = command->arguments[0];
    /* Landlock lets a process enter any folder, but not read it. */
    if (CALL(chdir, command->folder) ||
        (command->in_landlock_tier && CALL(openat, AT_FDCWD, ".", O_RDONLY | O_CLOEXEC) < 0)) {
        command->folder_error = errno;
        _exit(NOT_EXECUTABLE);
    }
    if (command->terminal >= 0)
        CALL(setpgid, 0, 0), CALL(ioctl, command->terminal, TIOCSPGRP, &(int){CALL(getpid)});
    limit(RLIMIT_STACK, command->launch->stack), limit(RLIMIT_FSIZE, command->launch->file_size);
    if (command->capabilities)
        become_user(command);
    command->has_started = true;
    tell(&(struct report){STARTED, .pid = CALL(getpid)}, -1, "");
    for (int stream = 0; stream < 3; stream++)
        must(CALL(dup3, command->pipes[stream], stream));
    char *program = find_program(name, command->search_path, path);

    /* The supervisor takes this process's word for one `execve` only, so under it there is no second try. */
    bool is_script = command->notify.size && needs_shell(program);
    CALL(rt_sigprocmask, SIG_SETMASK, &(uint64_t){0}, NULL, sizeof(uint64_t));
    if (command->notify.size)
        start_trapping(command->notify, program);
    place_pipes(command);
    load_filter(command->denied.program, command->denied.size, SECCOMP_FILTER_FLAG_LOG);
    if (!is_script)
        CALL(execve, program, command->arguments, command->environment);
    int code = errno;
    if (is_script || (code == ENOEXEC && needs_shell(program)))
        execute_with_shell(command, program), code = errno;
    fail(name, code, code == ENOENT && !CALL(faccessat, AT_FDCWD, program, F_OK) ? "its interpreter or loader is not in the cell" : NULL);
}
