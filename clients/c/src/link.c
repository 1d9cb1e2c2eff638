#include "link.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "fd.h"

static ssize_t send_some(int fd, const char *bytes, size_t length, const int *fds)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(3 * sizeof(int))];
    } control;
    struct iovec data = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (fds) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_len = CMSG_LEN(3 * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), fds, 3 * sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static bool await(struct link *link, struct pollfd interest, struct failure *failure)
{
    while (poll(&interest, 1, ac_watchdog_timeout(&link->watchdog)) < 1)
        if (!ac_watchdog_check(&link->watchdog, failure))
            return false;
    ac_watchdog_reset(&link->watchdog);
    return true;
}

bool ac_link_send(struct link *link, const char *line, const int *fds, struct failure *failure)
{
    for (size_t at = 0, length = strlen(line); at < length;) {
        ssize_t sent = send_some(link->fd, line + at, length - at, at ? NULL : fds);
        if (sent >= 0)
            at += (size_t)sent;
        else if (errno == EPIPE || errno == ECONNRESET)
            break; /* Reading will tell, perhaps with the peer's reason. */
        else if (!ac_try_again())
            return ac_fail_system(failure, "send the request");
        else if (!await(link, (struct pollfd){link->fd, POLLOUT, 0}, failure))
            return false;
    }
    return true;
}

bool ac_link_post(const struct link *link, const char *line, const int *fds)
{
    return send_some(link->fd, line, strlen(line), fds) >= 0;
}

struct pollfd ac_link_interest(const struct link *link)
{
    return (struct pollfd){link->fd, *link->answer ? POLLOUT : POLLIN, 0};
}

static void fill(struct link *link)
{
    struct text *inbox = &link->inbox;
    if (link->consumed) {
        inbox->length -= link->consumed;
        link->searched -= link->consumed;
        memmove(inbox->data, inbox->data + link->consumed, inbox->length);
        link->consumed = 0;
    }
    char chunk[8192];
    ssize_t count = recv(link->fd, chunk, sizeof chunk, MSG_DONTWAIT);
    if (count > 0)
        ac_add_bytes(inbox, chunk, (size_t)count);
    else if (!count || !ac_try_again())
        link->ended = true;
}

/* False if no whole line has come. */
static bool next_message(struct link *link, struct json *message)
{
    char *data = link->inbox.data;
    char *end = data ? memchr(data + link->searched, '\n', link->inbox.length - link->searched) : NULL;
    if (!end) {
        link->searched = link->inbox.length;
        return false;
    }
    *end = '\0';
    *message = ac_json_parse(data + link->consumed, (size_t)(end - data) - link->consumed);
    link->consumed = link->searched = (size_t)(end - data) + 1;
    return true;
}

static enum progress receive(struct link *link, struct json message, struct json *result, struct failure *failure)
{
    struct json id = ac_json_member(message, "id"), error = ac_json_member(message, "error");
    if (ac_json_member(message, "method").start && id.length <= MAX_ID) {
        if (id.start)
            snprintf(link->answer, sizeof link->answer,
                     "{\"jsonrpc\":\"2.0\",\"id\":%.*s,\"result\":{\"verdict\":\"deny\"}}\n", (int)id.length, id.start);
        return WAITING;
    }
    *result = ac_json_member(message, "result");
    if (error.start)
        ac_fail_remote(failure, error);
    else if (result->start && ac_json_is(id, REQUEST_ID))
        return ANSWERED;
    else
        ac_fail_malformed(failure);
    return FAILED;
}

enum progress ac_link_advance(struct link *link, struct json *result, struct failure *failure)
{
    /* One read a call, so that a peer that never stops talking holds nothing else up. */
    for (bool filled = false;;) {
        if (*link->answer && !ac_link_post(link, link->answer, NULL) && ac_try_again())
            return WAITING;
        *link->answer = '\0';
        struct json message;
        if (next_message(link, &message)) {
            enum progress progress = receive(link, message, result, failure);
            if (progress != WAITING)
                return progress;
        } else if (filled) {
            break;
        } else {
            fill(link);
            filled = true;
        }
    }
    if (link->inbox.failed)
        ac_fail_memory(failure);
    else if (link->inbox.length - link->consumed > MAX_LINE)
        ac_fail_malformed(failure);
    else if (link->ended)
        ac_fail(failure, "cell_lost", "The command may have run.", "the cell or the daemon ended before it answered");
    else
        return WAITING;
    return FAILED;
}

bool ac_link_await(struct link *link, struct json *result, struct failure *failure)
{
    enum progress progress = WAITING;
    while (progress == WAITING && await(link, ac_link_interest(link), failure))
        progress = ac_link_advance(link, result, failure);
    return progress == ANSWERED;
}

void ac_link_close(struct link *link)
{
    ac_watchdog_stop(&link->watchdog);
    ac_close(&link->fd);
    free(link->inbox.data);
    *link = (struct link){.fd = -1};
}
