/* The fast path of the path layer, which agentcelld/supervisor/paths/ describes.
 *
 * The supervisor makes every call that changes a file on the command's behalf. Nearly all of them are on an ordinary
 * name in an ordinary folder, and this serves those without waking Python. It decides nothing: Python admits each
 * folder, and lists the names that it has to see. Whatever is in doubt is handed back, before anything has changed.
 *
 * The working folder is the monitor's own procfs, so a path such as "self/fd" leads there.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/audit.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "tables.h"

/* A handler returns a value or a negated errno for the caller, or one of these. */
#define HAND_BACK LONG_MIN
#define ANSWERED (LONG_MIN + 1)

enum { PAGE = 4096, LINGER_MS = 2, MOST_IN_A_ROW = 64, MOST_LINKS = 8, UMASK_NS = 10000000 };

/* A name in a folder that Python has admitted. */
struct place {
    int folder, rights;
    const char *name;
    char path[PATH_MAX];
};

static int listener, own_descriptors = -1;
static const struct seccomp_notif *call;
static uint64_t root_capabilities; /* in a cell with users */
static struct {
    uint32_t thread, mask;
    int64_t until;
} last_umask;

static long checked(long result)
{
    return result < 0 ? -errno : result;
}

static bool read_string(uint64_t address, char *into)
{
    for (size_t have = 0; have < PATH_MAX;) {
        size_t wanted = PAGE - (address + have) % PAGE, room = have ? PATH_MAX - have : 256;
        struct iovec ours = {into + have, wanted < room ? wanted : room};
        struct iovec theirs = {(void *)(address + have), ours.iov_len};
        if (process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0) != (ssize_t)ours.iov_len)
            return false;
        if (memchr(into + have, 0, ours.iov_len))
            return true;
        have += ours.iov_len;
    }
    return false;
}

static int open_callers(int fd)
{
    char path[48];
    snprintf(path, sizeof path, fd == AT_FDCWD ? "%u/cwd" : "%u/fd/%d", call->pid, fd);
    return open(path, O_PATH | O_CLOEXEC);
}

static const char *number(int fd)
{
    static char text[16];
    snprintf(text, sizeof text, "%d", fd);
    return text;
}

static bool path_of(int fd, char *into)
{
    ssize_t length = readlinkat(own_descriptors, number(fd), into, PATH_MAX);
    if (length <= 0 || length == PATH_MAX)
        return false;
    into[length] = 0;
    return true;
}

/* It may cut `folder` short. */
static int rights_of(char *folder)
{
    int rights = rights_in(folder);
    char *slash = strrchr(folder, '/');
    if (!rights && slash && strlen(slash) == 3 && !is_watched(slash + 1)) {
        *slash = 0;
        rights = rights_in(folder) & OBJECTS ? rights_in(folder) : 0;
    }
    return rights & ~OBJECTS;
}

static bool may_touch(int rights, const char *name)
{
    return rights && (rights & UNGUARDED || !is_watched(name)) && (!(rights & ONLY_DATA) || is_git_data(name));
}

/* Looks up `place->path` from `start`, which it takes over. */
static long look_up(int start, struct place *place)
{
    char real[PATH_MAX], *slash = strrchr(place->path, '/');
    const char *name = place->name = slash ? slash + 1 : place->path;
    place->folder = start;
    if (slash == place->path || !*name || !strcmp(name, ".") || !strcmp(name, ".."))
        return HAND_BACK;
    if (slash) {
        struct open_how how = {O_PATH | O_DIRECTORY | O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS};
        *slash = 0;
        place->folder = checked(syscall(SYS_openat2, start, place->path, &how, sizeof how));
        bool is_absent = place->folder == -ENOENT;
        if (place->folder == -ELOOP) { /* A link may lead through the cell's /proc/self, which only the caller has. */
            how.resolve = RESOLVE_NO_MAGICLINKS;
            place->folder = checked(syscall(SYS_openat2, start, place->path, &how, sizeof how));
        }
        if (start >= 0)
            close(start);
        if (place->folder < 0)
            return is_absent ? -ENOENT : HAND_BACK;
    }
    place->rights = path_of(place->folder, real) ? rights_of(real) : 0;
    if (place->rights & BESIDE_A_GRANT && slash && strstr(place->path, ".."))
        return HAND_BACK;
    return may_touch(place->rights, name) ? 0 : HAND_BACK;
}

static long find(int folder, uint64_t address, struct place *place)
{
    int start = -1;
    if (!read_string(address, place->path) || (place->path[0] != '/' && (start = open_callers(folder)) < 0))
        return HAND_BACK;
    return look_up(start, place);
}

static long follow(struct place *place)
{
    char target[PATH_MAX];
    ssize_t length = readlinkat(place->folder, place->name, target, sizeof target - 1);
    if (length <= 0)
        return HAND_BACK;
    memcpy(place->path, target, length);
    place->path[length] = 0;
    return look_up(place->folder, place);
}

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void read_callers_status(char *text, size_t size)
{
    snprintf(text, size, "%u/status", call->pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);
    if (fd >= 0)
        close(fd);
    text[length < 0 ? 0 : length] = 0;
}

/* Whether the caller has the monitor's own rights over files. */
static bool is_callers_equal(void)
{
    char text[PAGE];
    if (!root_capabilities)
        return true;
    read_callers_status(text, sizeof text);
    const char *effective = strstr(text, "\nCapEff:\t");
    return strstr(text, "\nUid:\t0\t0\t0\t0\nGid:\t0\t0\t0\t0\n") && effective &&
           strtoull(effective + 9, NULL, 16) == root_capabilities;
}

/* In a cell with users, no filter denies these bits, and Python knows where they are allowed. */
static bool has_set_id(int mode)
{
    return root_capabilities && mode & (S_ISUID | S_ISGID);
}

/* Reading it takes as long as making the file. What was read holds until any `umask` call, and for a moment at most,
 * since such a call takes effect only after it has been let through. */
static bool take_callers_umask(void)
{
    char text[128];
    if (last_umask.thread != call->pid || now() > last_umask.until) {
        read_callers_status(text, sizeof text);
        const char *field = strstr(text, "\nUmask:\t");
        if (!field)
            return false;
        last_umask.thread = call->pid, last_umask.mask = strtol(field + 8, NULL, 8), last_umask.until = now() + UMASK_NS;
    }
    umask(last_umask.mask);
    return true;
}

/* Whether `hide` may match it, though it did not when the cell began. */
static bool is_in_doubt(const struct place *place, int folder, const char *name)
{
    return place->rights & HIDING && paths_is_new(folder, name);
}

static bool may_lose_name(const struct place *place)
{
    if (is_in_doubt(place, place->folder, place->name))
        return false;
    if (place->rights & HIDING)
        paths_disown(place->folder, place->name);
    return true;
}

/* Handing over the descriptor can answer the call too, which spares a switch. But then `fd` is closed only after the
 * caller has gone on, which could find its new program still open for writing. */
static long give(int fd, int flags, int mode)
{
    bool answers = !(flags & O_ACCMODE && mode & 0111);
    struct seccomp_notif_addfd request = {call->id, answers ? SECCOMP_ADDFD_FLAG_SEND : 0, fd, 0, flags & O_CLOEXEC};
    if (!(flags & O_NONBLOCK))
        fcntl(fd, F_SETFL, flags);
    long given = checked(ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request));
    close(fd);
    return answers && given >= 0 ? ANSWERED : given;
}

static long create(const struct place *place, int flags, int mode)
{
    if (has_set_id(mode) || !take_callers_umask())
        return HAND_BACK;
    int fd = checked(openat(place->folder, place->name, flags | O_EXCL | O_CLOEXEC, mode));
    if (fd < 0)
        return fd == -EEXIST && !(flags & O_EXCL) ? HAND_BACK : fd;
    if (place->rights & HIDING)
        paths_note_own(fd, "");
    return give(fd, flags | O_NONBLOCK, mode);
}

/* Through a descriptor that has been looked at: the host may replace the name at any moment. */
static long reopen(const struct place *place, int file, const struct statx *found, int flags)
{
    bool is_memory_device = S_ISCHR(found->stx_mode) && found->stx_rdev_major == 1; /* such as /dev/null */
    if (!(S_ISREG(found->stx_mode) || S_ISDIR(found->stx_mode) || is_memory_device) || is_in_doubt(place, file, ""))
        return HAND_BACK;
    flags &= ~O_NOFOLLOW;
    int fd = checked(openat(own_descriptors, number(file), flags | O_NONBLOCK | O_CLOEXEC, 0));
    return fd == -EAGAIN ? HAND_BACK : fd < 0 ? fd : give(fd, flags, S_ISREG(found->stx_mode) ? found->stx_mode : 0);
}

static long on_open(struct place *place, int folder, uint64_t path, int flags, int mode)
{
    if ((flags & O_TMPFILE) == O_TMPFILE)
        return HAND_BACK;
    long result = find(folder, path, place);
    if (!result && flags & O_CREAT && flags & O_EXCL)
        return create(place, flags, mode);
    for (int links = 0; !result; links++) {
        struct statx found;
        int file = checked(openat(place->folder, place->name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
        if (file < 0)
            return file == -ENOENT && flags & O_CREAT ? create(place, flags, mode) : file;
        bool is_link = !(result = describe(file, "", &found)) && S_ISLNK(found.stx_mode);
        if (!result && !is_link)
            result = reopen(place, file, &found, flags);
        close(file);
        if (!is_link)
            return result;
        result = flags & O_NOFOLLOW || links == MOST_LINKS || is_in_doubt(place, place->folder, place->name)
                     ? HAND_BACK
                     : follow(place);
    }
    return result;
}

static long on_mkdir(struct place *place, int folder, uint64_t path, int mode)
{
    char real[PATH_MAX + NAME_MAX + 2];
    long result = find(folder, path, place);
    if (result || place->rights & ONLY_DATA || !take_callers_umask())
        return result ?: HAND_BACK;
    if ((result = checked(mkdirat(place->folder, place->name, mode))))
        return result;
    if (place->rights & HIDING)
        paths_note_own(place->folder, place->name);
    if (path_of(place->folder, real))
        paths_admit(strcat(strcat(real, "/"), place->name), place->rights);
    return 0;
}

static long on_unlink(struct place *place, int folder, uint64_t path, int flags)
{
    long result = find(folder, path, place);
    if (result || !may_lose_name(place))
        return result ?: HAND_BACK;
    result = checked(unlinkat(place->folder, place->name, flags));
    return result == -ENOTEMPTY ? HAND_BACK : result; /* What is left in it may be held back. */
}

static long on_rename_or_link(struct place *places, bool renames, int from, uint64_t old, int to, uint64_t new, int flags)
{
    struct place *source = places, *target = places + 1;
    struct statx found;
    if (flags & ~(renames ? RENAME_NOREPLACE : 0))
        return HAND_BACK;
    long result = find(from, old, source) ?: find(to, new, target);
    if (result || describe(source->folder, source->name, &found) || !S_ISREG(found.stx_mode))
        return HAND_BACK; /* Python knows which of two errors comes first. */
    if (is_in_doubt(source, source->folder, source->name))
        return HAND_BACK;
    if (renames && target->rights & ~source->rights & UNGUARDED)
        return HAND_BACK; /* The file may be on its way into a scratch folder. */
    if (renames && !may_lose_name(target))
        return HAND_BACK;
    if (renames)
        return checked(renameat2(source->folder, source->name, target->folder, target->name, flags));
    return checked(linkat(source->folder, source->name, target->folder, target->name, 0));
}

static long on_symlink(struct place *place, uint64_t text, int folder, uint64_t path)
{
    char target[PATH_MAX];
    long result = read_string(text, target) ? find(folder, path, place) : HAND_BACK;
    if (result || !(place->rights & LINKS))
        return result ?: HAND_BACK;
    return checked(symlinkat(target, place->folder, place->name));
}

/* It closes `file`. */
static long change_mode(int file, int mode)
{
    struct place place = {.rights = 0};
    struct statx found;
    long result = HAND_BACK;
    if (file < 0)
        return result;
    char *slash = path_of(file, place.path) ? strrchr(place.path, '/') : NULL;
    if (slash && !has_set_id(mode) && !describe(file, "", &found) && !S_ISLNK(found.stx_mode) && found.stx_nlink) {
        *slash = 0;
        if (may_touch(place.rights = rights_of(place.path), slash + 1) && !is_in_doubt(&place, file, ""))
            result = checked(fchmodat(own_descriptors, number(file), mode, 0));
    }
    close(file);
    return result;
}

static long on_chmod(struct place *place, int folder, uint64_t path, int mode)
{
    return find(folder, path, place) ?: change_mode(openat(place->folder, place->name, O_PATH | O_NOFOLLOW), mode);
}

static long dispatch(struct place *places)
{
    const __u64 *a = call->data.args;
    switch (call->data.nr) {
#ifdef SYS_open
    case SYS_open: return on_open(places, AT_FDCWD, a[0], a[1], a[2]);
    case SYS_creat: return on_open(places, AT_FDCWD, a[0], O_CREAT | O_WRONLY | O_TRUNC, a[1]);
    case SYS_mkdir: return on_mkdir(places, AT_FDCWD, a[0], a[1]);
    case SYS_unlink: return on_unlink(places, AT_FDCWD, a[0], 0);
    case SYS_rmdir: return on_unlink(places, AT_FDCWD, a[0], AT_REMOVEDIR);
    case SYS_rename: return on_rename_or_link(places, true, AT_FDCWD, a[0], AT_FDCWD, a[1], 0);
    case SYS_link: return on_rename_or_link(places, false, AT_FDCWD, a[0], AT_FDCWD, a[1], 0);
    case SYS_symlink: return on_symlink(places, a[0], AT_FDCWD, a[1]);
    case SYS_chmod: return on_chmod(places, AT_FDCWD, a[0], a[1]);
#endif
    case SYS_openat: return on_open(places, a[0], a[1], a[2], a[3]);
    case SYS_mkdirat: return on_mkdir(places, a[0], a[1], a[2]);
    case SYS_unlinkat: return on_unlink(places, a[0], a[1], a[2]);
    case SYS_renameat: return on_rename_or_link(places, true, a[0], a[1], a[2], a[3], 0);
    case SYS_renameat2: return on_rename_or_link(places, true, a[0], a[1], a[2], a[3], a[4]);
    case SYS_linkat: return on_rename_or_link(places, false, a[0], a[1], a[2], a[3], a[4]);
    case SYS_symlinkat: return on_symlink(places, a[0], a[1], a[2]);
    case SYS_fchmodat: return on_chmod(places, a[0], a[1], a[2]);
    case SYS_fchmod: return (int)a[0] < 0 ? -EBADF : change_mode(open_callers(a[0]), a[1]);
    }
    return HAND_BACK;
}

/* A handler that makes a call fail with EINTR is Python's to know of. glibc sets dozens of others for each spawn. */
static bool needs_no_tracing(void)
{
    uint64_t action[2]; /* the handler and the flags */
    struct iovec ours = {action, sizeof action}, theirs = {(void *)call->data.args[1], sizeof action};
    return process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0) != sizeof action ||
           action[0] <= (uintptr_t)SIG_IGN || action[1] & SA_RESTART;
}

/* Has the caller run for a moment, to fail at taking a descriptor. From then on it waits for the answer. */
static bool is_waiting_for_good(void)
{
    struct seccomp_notif_addfd request = {call->id, SECCOMP_ADDFD_FLAG_SETFD, .srcfd = 0, .newfd = INT_MAX};
    return ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request) >= 0 || (errno != ENOENT && errno != ESRCH);
}

/* Python reports a write to a read-only place, and a new file whose folder the cell lacks. Nothing has changed yet. */
static bool is_to_be_explained(long result)
{
    return result == -EROFS || (result == -ENOENT && call->data.nr == SYS_openat && call->data.args[2] & O_CREAT);
}

static bool answer(bool serves_paths, bool loses_answers)
{
    static struct place places[2];
    struct seccomp_notif_resp response = {.id = call->id};
    if (!(call->data.arch & __AUDIT_ARCH_64BIT)) { /* Python knows what its number means, which may be `umask`. */
        last_umask.thread = 0;
        return loses_answers && !is_waiting_for_good();
    }
    if (call->data.nr == SYS_rt_sigaction || (call->data.nr == SYS_umask && serves_paths)) {
        if (call->data.nr == SYS_umask)
            last_umask.thread = 0;
        else if (!needs_no_tracing())
            return false;
        response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    } else if (loses_answers && call->data.nr != SYS_openat && !is_waiting_for_good()) {
        return true; /* It has been killed. */
    } else {
        places[0].folder = places[1].folder = -1;
        long result = serves_paths && is_callers_equal() ? dispatch(places) : HAND_BACK;
        for (int at = 0; at < 2; at++)
            if (places[at].folder >= 0)
                close(places[at].folder);
        if (is_to_be_explained(result))
            return false;
        if (result == HAND_BACK || result == ANSWERED)
            return result == ANSWERED;
        response.val = result < 0 ? 0 : result, response.error = result < 0 ? result : 0;
    }
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response); /* It fails if the caller has been killed. */
    return true;
}

/* For the monitor's next cell. The monitor closes the descriptor, with all others of the last cell's. */
EXPORT void paths_reset(void)
{
    own_descriptors = -1, last_umask.thread = 0, root_capabilities = 0;
    reset_tables();
}

EXPORT void paths_serve_only_root(uint64_t capabilities)
{
    root_capabilities = capabilities;
}

/* Answers calls for as long as they keep coming and the event loop `loop` has nothing else to do.
 * Returns 1 if `received` holds a call that is left to Python. */
EXPORT int paths_serve(int fd, int loop, bool serves_paths, bool loses_answers, struct seccomp_notif *received)
{
    listener = fd, call = received;
    if (serves_paths && own_descriptors < 0)
        own_descriptors = open("self/fd", O_PATH | O_DIRECTORY | O_CLOEXEC);
    for (int served = 0; served < MOST_IN_A_ROW; served++) {
        /* Woken straight by the listener, and not through epoll, this runs on the CPU that the caller has left. */
        struct pollfd waits[] = {{fd, POLLIN}, {loop, POLLIN}};
        if (poll(waits, 2, LINGER_MS) <= 0 || !(waits[0].revents & POLLIN))
            break;
        memset(received, 0, sizeof *received);
        if (ioctl(fd, SECCOMP_IOCTL_NOTIF_RECV, received) == 0 && !answer(serves_paths, loses_answers))
            return 1;
    }
    return 0;
}
