/* The only program of AgentCell's that runs in a cell. As pid 1 it reaps orphans, and under any other pid it is a
 * launcher. The monitor starts it with a socket as its stdin.
 *
 * agentcelld/cell/monitor/native.py has these layouts and numbers too. Each message is one packet. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* CALL(name, ...) makes a system call, with zero for each argument that is left out. It returns -1 and sets `errno`. */
#define CALL(name, ...) call((long[7]){SYS_##name, __VA_ARGS__})
#pragma clang diagnostic ignored "-Wint-conversion"
long call(const long words[7]);
extern int failed_call; /* the number of the last one that failed */
/* `clone`, with a child that calls `function` on `stack`. Returns its pid, or -errno. */
int clone_on_stack(long flags, void *stack, void (*function)(void));

enum { MONITOR = 3 }; /* where the socket is moved to */
enum { UNTRAPPED_SEND = 0x400 }; /* a flag that the kernel ignores, and that keeps a filter from trapping `sendmsg` */

/* To a launcher, once. Its three filters follow. With it come the landlock tier's ruleset, and then any terminal. */
struct setup {
    enum { OWN_CGROUP_NAMESPACE = 1, TRAPS_EARLY = 2, HAS_TERMINAL = 4 } flags;
    uint32_t capabilities; /* that root's commands have, in a cell with users */
    uint32_t open_files, tasks;
    uint32_t launcher_filter, notify_filter, command_filter; /* their sizes */
};

/* To a launcher, for each command. Strings follow: the folder, the search path, the arguments and the environment.
 * With it come stdin, stdout and stderr, any further pipes, any user namespace to join, and then a file with the
 * strings if they fit in no packet. */
enum { MOST_PASSED = 128, MOST_GROUPS = 256 };
struct launch {
    enum { IS_LAST = 1 /* so start no child ahead */, STRINGS_IN_FILE = 2, CHANGES_IDS = 4, JOINS_NAMESPACE = 8 } flags;
    uint32_t umask, uid, gid, arguments, variables, size, passed, group_count;
    int64_t stack, file_size;     /* its own limits, or -1 */
    uint16_t places[MOST_PASSED]; /* the number that each further pipe is to have */
    uint32_t groups[MOST_GROUPS];
};

struct report {
    enum event {
        STARTED,    /* with the command's pid; the command itself sends this */
        LISTENING,  /* with a seccomp listener, and followed by the path of the program that is about to run */
        STOPPED,    /* by job control */
        EXITED,     /* with a wait status; from a launcher, with the zombies that were left in place of a pid */
        BAD_FOLDER, /* with an errno */
        NO_PROCESS, /* with an errno */
        PROCFS,     /* from pid 1, with a mount of its /proc or an errno */
        ORPHAN_DIED,
        ALL_REAPED,
        FAILED, /* with an errno, and the number of the system call in place of a pid */
    } event;
    int32_t value, pid;
    enum { HAS_CHILDREN = 1, REUSABLE = 2 } flags;
    int64_t cpu_microseconds, peak_bytes;
};

/* If these fail, they tell the monitor and end the process: a cell must never run with a layer missing. */
long must(long result);
void drop_privileges(uint32_t kept);
void set_capabilities(uint32_t effective, uint32_t permitted);
int load_filter(const void *program, size_t size, unsigned flags);

/* Returns whether the monitor still listens. */
bool tell(const struct report *report, int fd, const char *text);
void add_usage(struct report *report, const struct rusage *usage);

_Noreturn void begin(void);
_Noreturn void be_pid1(void);
_Noreturn void be_launcher(void);

struct command {
    char *folder, *search_path, **arguments, **environment;
    int *pipes, terminal, folder_error; /* `pipes` has all the descriptors that came with `launch` */
    const struct launch *launch;
    uint32_t capabilities;
    bool in_landlock_tier, has_started;
    struct filter { const char *program; size_t size; } notify, denied;
};

/* If the folder cannot be entered, it sets `folder_error` and exits. */
_Noreturn void become_command(struct command *command);
/* Loads the filter whose calls wait for the supervisor, and gives the monitor its listener. */
void start_trapping(struct filter notify, const char *program);
