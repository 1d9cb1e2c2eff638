#include "daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "fd.h"

/* The oldest daemon that has all that this library asks for. */
#define DAEMON_VERSION "0.1.0"

enum { ATTEMPTS = 4 };

static bool find_socket(const char *given, char path[PATH_MAX], struct failure *failure)
{
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    char here[PATH_MAX];
    struct stat folder;
    int length;
    if (!given || !*given)
        given = secure_getenv("AGENTCELL_SOCKET");
    if (given && *given == '/')
        length = snprintf(path, PATH_MAX, "%s", given);
    else if (given && *given)
        length = getcwd(here, sizeof here) ? snprintf(path, PATH_MAX, "%s/%s", here, given) : -1;
    /* After `su` or `sudo`, XDG_RUNTIME_DIR may be another user's. */
    else if (runtime && *runtime == '/' && !stat(runtime, &folder) && S_ISDIR(folder.st_mode) &&
             folder.st_uid == geteuid())
        length = snprintf(path, PATH_MAX, "%s/agentcell/pool.sock", runtime);
    else
        length = snprintf(path, PATH_MAX, "/tmp/agentcell-%u/pool.sock", geteuid());
    if (length >= 0 && length < PATH_MAX)
        return true;
    return ac_fail(failure, "invalid_request", "Give a short, absolute one.", "cannot resolve the socket's path");
}

/* An address holds 107 bytes, so a longer path is reached through its folder. */
bool ac_dial(int fd, const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int folder = -1, outcome = -1, room = sizeof address.sun_path;
    int length = snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    if (length >= room) {
        const char *name = strrchr(path, '/');
        char parent[PATH_MAX];
        snprintf(parent, sizeof parent, "%.*s/", (int)(name - path), path);
        if ((folder = ac_keep(open(parent, O_PATH | O_CLOEXEC))) < 0)
            return false;
        length = snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d%s", folder, name);
    }
    errno = ENAMETOOLONG;
    while (length < room && (outcome = connect(fd, (struct sockaddr *)&address, sizeof address)) && errno == EINTR)
        continue;
    ac_close(&folder);
    return !outcome;
}

/* Leaves the link closed, which is no failure, if nobody listens. */
static bool open_link(struct link *link, const char *path, struct failure *failure)
{
    static const char remedy[] = "Set AGENTCELL_SOCKET to a path of your own.";
    struct ucred owner;
    socklen_t size = sizeof owner;
    if ((link->fd = ac_keep(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0))) < 0)
        return ac_fail_system(failure, "make a socket");
    ac_watchdog_start(&link->watchdog, path);
    bool connected;
    while (!(connected = ac_dial(link->fd, path)) && errno == EAGAIN) { /* The queue of new clients is full. */
        poll(NULL, 0, ac_watchdog_timeout(&link->watchdog));
        if (!ac_watchdog_check(&link->watchdog, failure))
            return false;
    }
    if (!connected || getsockopt(link->fd, SOL_SOCKET, SO_PEERCRED, &owner, &size)) {
        ac_close(&link->fd);
        return errno == ENOENT || errno == ECONNREFUSED ||
               ac_fail(failure, "denied", remedy, "cannot use the socket %s: %m", path);
    }
    link->watchdog.pid = owner.pid;
    return owner.uid == geteuid() ||
           ac_fail(failure, "denied", remedy, "the daemon at %s belongs to uid %u, not to you", path, owner.uid);
}

static bool open_or_start(struct link *link, const char *path, const char *cell, struct failure *failure)
{
    if (!open_link(link, path, failure))
        return false;
    if (link->fd >= 0)
        return true;
    if (cell)
        return ac_fail(failure, "not_found", "Run `agentcell create`.",
                       "no daemon listens on %s, so there is no open cell", path);
    bool started = ac_start_daemon(path, failure);
    return open_link(link, path, failure) && (started || link->fd >= 0);
}

/* The daemon keeps the folder of this caller's profiles read-only in its cells. */
static void add_config_folder(struct text *line)
{
    const char *config = secure_getenv("XDG_CONFIG_HOME"), *home = secure_getenv("HOME");
    char folder[PATH_MAX] = "";
    if (config && *config == '/')
        snprintf(folder, sizeof folder, "%s/agentcell", config);
    else if (home && *home == '/')
        snprintf(folder, sizeof folder, "%s/.config/agentcell", home);
    if (*folder && ac_is_utf8(folder, strlen(folder))) {
        ac_add(line, ",\"config\":");
        ac_add_word(line, folder);
    }
}

static bool handshake(struct link *link, const char *cell, struct failure *failure)
{
    struct text line = {0};
    if (cell) {
        ac_add(&line, REQUEST("cell.attach") "\"cell\":");
        ac_add_word(&line, cell);
    } else {
        ac_add(&line, REQUEST("hello") "\"version\":\"" DAEMON_VERSION "\"");
        add_config_folder(&line);
    }
    ac_add(&line, "}}\n");
    bool sent = line.failed ? ac_fail_memory(failure) : ac_link_send(link, line.data, NULL, failure);
    free(line.data);
    return sent;
}

/* The command follows the handshake's answer. Sent to a stopped daemon, the caller's pipes would stay open in its
 * socket, and whoever reads them would wait for good. */
static bool converse(struct link *link, const struct order *order, struct json *reply, struct failure *failure)
{
    if (!handshake(link, order->cell, failure) || !ac_link_await(link, reply, failure))
        return false;
    if (order->cell) /* The peer is now a monitor, which the cell's own limits may hold up for any length of time. */
        ac_watchdog_stop(&link->watchdog);
    return ac_link_send(link, order->line, order->fds, failure);
}

bool ac_send_exec(struct link *link, const struct order *order, struct json *reply, struct failure *failure)
{
    char path[PATH_MAX];
    if (!find_socket(order->socket, path, failure))
        return false;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        if (!open_or_start(link, path, order->cell, failure))
            return false;
        if (link->fd < 0)
            continue;
        if (converse(link, order, reply, failure))
            return true;
        if (!link->ended)
            return false;
        ac_link_close(link); /* The daemon was exiting just as this client connected. */
    }
    return ac_fail(failure, "cell_lost", "Run `agentcelld pool` to see why.", "the daemon at %s keeps going away",
                   path);
}
