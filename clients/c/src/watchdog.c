#include "watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "daemon.h"
#include "fd.h"

enum { TICKS_BEFORE_PROBING = 3, MOST_TICKS = 16, DEFAULT_SECONDS = 8, MOST_SECONDS = 50000 };
enum { NOW, RAN, WAITED };

static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void read_proc(pid_t pid, const char *name, char *text, size_t size)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = ac_keep(open(path, O_RDONLY | O_CLOEXEC));
    ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);
    text[length > 0 ? length : 0] = '\0';
    ac_close(&fd);
}

static bool is_stopped(pid_t pid)
{
    char text[128];
    read_proc(pid, "stat", text, sizeof text);
    const char *end = strrchr(text, ')');
    return end && (!strncmp(end, ") T", 3) || !strncmp(end, ") t", 3));
}

/* In milliseconds: the time, and how long the process has spent on a CPU and waiting for one. */
static void take_sample(pid_t pid, double sample[3])
{
    char text[96], *rest;
    read_proc(pid, "schedstat", text, sizeof text);
    sample[NOW] = (double)now_ms();
    sample[RAN] = (double)strtoull(text, &rest, 10) / 1e6;
    sample[WAITED] = (double)strtoull(rest, NULL, 10) / 1e6;
}

/* On an overloaded machine, a healthy daemon can spend most of its time waiting for a CPU. */
static bool is_starved(const struct watchdog *watchdog)
{
    const double *then = watchdog->sample;
    double now[3];
    take_sample(watchdog->pid, now);
    return now[WAITED] - then[WAITED] > (now[NOW] - then[NOW]) / 2 &&
           now[RAN] - then[RAN] < watchdog->tick_ms * MOST_TICKS / 4;
}

static void send_probe(struct watchdog *watchdog)
{
    static const char line[] = REQUEST("pool.status") "}}\n";
    struct ucred peer;
    socklen_t size = sizeof peer;
    int fd = ac_keep(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (fd >= 0 && ac_dial(fd, watchdog->path) && !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size)) {
        send(fd, line, sizeof line - 1, MSG_NOSIGNAL);
        watchdog->probe = fd;
        watchdog->pid = peer.pid;
        return;
    }
    /* A full queue of new clients counts against the daemon. A socket that has been deleted tells nothing. */
    if (errno != EAGAIN && !is_stopped(watchdog->pid))
        watchdog->silent_ticks = 0;
    ac_close(&fd);
}

void ac_watchdog_start(struct watchdog *watchdog, const char *path)
{
    const char *setting = secure_getenv("AGENTCELL_DAEMON_TIMEOUT");
    double seconds = setting ? strtod(setting, NULL) : 0;
    seconds = !(seconds > 0) ? DEFAULT_SECONDS : seconds < MOST_SECONDS ? seconds : MOST_SECONDS;
    watchdog->tick_ms = (int)(seconds * 1000 / MOST_TICKS) + 1;
    snprintf(watchdog->path, sizeof watchdog->path, "%s", path);
    ac_watchdog_reset(watchdog);
}

void ac_watchdog_stop(struct watchdog *watchdog)
{
    ac_watchdog_reset(watchdog);
    watchdog->tick_ms = 0;
}

void ac_watchdog_reset(struct watchdog *watchdog)
{
    if (watchdog->probe)
        ac_close(&watchdog->probe);
    watchdog->probe = watchdog->silent_ticks = 0;
    watchdog->due_ms = now_ms() + watchdog->tick_ms;
}

int ac_watchdog_timeout(const struct watchdog *watchdog)
{
    int64_t left = watchdog->due_ms - now_ms();
    return !watchdog->tick_ms ? -1 : left > 0 ? (int)left : 0;
}

bool ac_watchdog_check(struct watchdog *watchdog, struct failure *failure)
{
    if (ac_watchdog_timeout(watchdog))
        return true;
    if (watchdog->probe && poll(&(struct pollfd){watchdog->probe, POLLIN, 0}, 1, 0) > 0) {
        ac_watchdog_reset(watchdog);
        return true;
    }
    watchdog->due_ms = now_ms() + watchdog->tick_ms;
    if (++watchdog->silent_ticks >= TICKS_BEFORE_PROBING && !watchdog->probe)
        send_probe(watchdog);
    if (watchdog->silent_ticks == TICKS_BEFORE_PROBING)
        take_sample(watchdog->pid, watchdog->sample);
    if (watchdog->silent_ticks < MOST_TICKS || is_starved(watchdog))
        return true;
    pid_t pid = watchdog->pid;
    char remedy[128] = "End it and its cells with `agentcell stop`; the next command starts a new one.";
    if (!pid)
        return ac_fail(failure, "unresponsive", remedy, "the daemon at %s accepts no client", watchdog->path);
    if (!is_stopped(pid))
        return ac_fail(failure, "unresponsive", remedy, "the daemon (pid %d) does not answer", pid);
    snprintf(remedy, sizeof remedy, "Continue it with `kill -CONT %d`, or end it and its cells with `agentcell stop`.",
             pid);
    return ac_fail(failure, "unresponsive", remedy, "the daemon (pid %d) is stopped", pid);
}
