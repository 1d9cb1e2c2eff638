/* One JSON-RPC connection, to the daemon or to a cell's monitor. Shutting it down kills the command that it runs. */
#pragma once

#include <poll.h>

#include "error.h"
#include "text.h"
#include "watchdog.h"

enum { MAX_LINE = 8 << 20, MAX_ID = 512 };

/* A handshake is answered before the next request is read, so the two can have the same id. */
#define REQUEST_ID "1"
#define REQUEST(method) "{\"jsonrpc\":\"2.0\",\"id\":" REQUEST_ID ",\"method\":\"" method "\",\"params\":{"
#define NOTIFICATION(method) "{\"jsonrpc\":\"2.0\",\"method\":\"" method "\",\"params\":{"

struct link {
    int fd;
    bool ended;
    struct watchdog watchdog;
    struct text inbox;
    size_t consumed, searched;
    char answer[MAX_ID + 128]; /* to a question, until the socket has room for it */
};

enum progress { WAITING, ANSWERED, FAILED };

/* Blocks until the line is sent. `fds` is NULL, or three descriptors. */
bool ac_link_send(struct link *link, const char *line, const int *fds, struct failure *failure);
/* Never blocks. The kernel queues a short line whole or not at all, so threads need no lock for this. */
bool ac_link_post(const struct link *link, const char *line, const int *fds);
struct pollfd ac_link_interest(const struct link *link);
/* Does what needs no waiting. `result` lasts until the next call. */
enum progress ac_link_advance(struct link *link, struct json *result, struct failure *failure);
/* For a request that the daemon answers at once. */
bool ac_link_await(struct link *link, struct json *result, struct failure *failure);
void ac_link_close(struct link *link);
