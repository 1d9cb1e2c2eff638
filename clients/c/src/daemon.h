/* Reaching the daemon, and starting one when none listens. */
#pragma once

#include "link.h"

struct order {
    const char *socket, *cell; /* Either may be NULL. */
    const char *line;
    const int *fds;
};

/* Sends an `exec`. With a `cell`, the link leads to its monitor, and `reply` is the daemon's description of it. */
bool ac_send_exec(struct link *link, const struct order *order, struct json *reply, struct failure *failure);
/* Connects a socket. False, with errno, if that fails. */
bool ac_dial(int fd, const char *path);
/* False, with the reason, if the attempt went wrong. A daemon may listen all the same. */
bool ac_start_daemon(const char *path, struct failure *failure);
