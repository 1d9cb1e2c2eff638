/* The thread behind a process. It has every signal blocked, so a broken pipe is only ever an errno. */
#include <errno.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "fd.h"
#include "process.h"

enum { STALL_MS = 1000 };
enum { WAKEUP, LINK, INPUT, OUTPUTS, WATCHED = OUTPUTS + 2 };

/* One round of waiting and moving data. Returns how many were ready, or -1 if it is time to stop. */
static int relay(agentcell_process *process, struct pollfd watched[WATCHED], int timeout_ms)
{
    struct streams *streams = &process->streams;
    watched[WAKEUP] = (struct pollfd){process->wakeup, POLLIN, 0};
    watched[INPUT] = ac_input_interest(&streams->input);
    for (int i = 0; i < 2; i++)
        watched[OUTPUTS + i] = ac_output_interest(&streams->outputs[i]);
    int ready;
    while ((ready = poll(watched, WATCHED, timeout_ms)) < 0 && errno == EINTR)
        continue;
    if (ready < 0)
        ac_fail_system(&process->failure, "wait for the command");
    if (ready < 0 || watched[WAKEUP].revents)
        return -1;
    if (watched[INPUT].revents)
        ac_input_step(&streams->input);
    for (int i = 0; i < 2; i++)
        if (watched[OUTPUTS + i].revents)
            ac_output_step(&streams->outputs[i]);
    return ready;
}

static bool await_result(agentcell_process *process)
{
    struct pollfd watched[WATCHED];
    struct json reply;
    /* A refusal may have been read along with the handshake. */
    enum progress progress = ac_link_advance(&process->link, &reply, &process->failure);
    while (progress == WAITING) {
        watched[LINK] = ac_link_interest(&process->link);
        if (relay(process, watched, ac_watchdog_timeout(&process->link.watchdog)) < 0)
            return false;
        if (watched[LINK].revents) {
            ac_watchdog_reset(&process->link.watchdog);
            progress = ac_link_advance(&process->link, &reply, &process->failure);
        } else if (!ac_watchdog_check(&process->link.watchdog, &process->failure)) {
            return false;
        }
    }
    return progress == ANSWERED && ac_read_result(&process->result, reply, process->attached, &process->failure);
}

/* Returns false if some is left undelivered. */
static bool flush_output(agentcell_process *process)
{
    struct output *outputs = process->streams.outputs;
    struct pollfd watched[WATCHED] = {[LINK] = {.fd = -1}};
    ac_output_finish(&outputs[0]);
    ac_output_finish(&outputs[1]);
    while (ac_output_interest(&outputs[0]).fd >= 0 || ac_output_interest(&outputs[1]).fd >= 0) {
        int ready = relay(process, watched, STALL_MS);
        if (ready < 0 || (!ready && process->cancelled))
            return false;
    }
    return true;
}

/* The cell takes over the pipes that background jobs hold, or their next write would kill them. */
static void hand_over_pipes(agentcell_process *process)
{
    int held[3], count = 0;
    for (int i = 0; i < 2; i++) {
        struct pollfd pipe = {process->streams.outputs[i].pipe, 0, 0};
        if (pipe.fd >= 0 && poll(&pipe, 1, 0) < 1)
            held[count++] = pipe.fd;
    }
    if (!count)
        return;
    while (count < 3)
        held[count++] = held[0];
    ac_link_post(&process->link, NOTIFICATION("pipes.discard") "\"fds\":true}}\n", held);
}

static void report_lost_output(agentcell_process *process, bool abandoned)
{
    const struct output *outputs = process->streams.outputs;
    errno = outputs[0].error ? outputs[0].error : outputs[1].error ? outputs[1].error : abandoned ? ECANCELED : 0;
    if (errno)
        ac_fail(&process->failure, "internal", "Some of it is lost.", "cannot write the command's output: %m");
}

void *ac_run_worker(void *argument)
{
    agentcell_process *process = argument;
    bool answered = await_result(process);
    bool killed = !answered || process->result.status.signal || process->result.status.timed_out;
    process->ended = true;
    if (killed)
        process->cancelled = true;
    if (!answered)
        shutdown(process->link.fd, SHUT_RDWR);
    if (answered && (errno = process->streams.input.error))
        ac_fail(&process->failure, "internal", "It got only a part.", "cannot read the command's input: %m");
    ac_input_close(&process->streams.input);
    bool flushed = flush_output(process);
    if (answered) {
        report_lost_output(process, !flushed && !killed);
        if (process->attached)
            hand_over_pipes(process);
    }
    /* Unlike closing, this works though a forked child holds a copy, and frees no number that agentcell_signal uses. */
    shutdown(process->link.fd, SHUT_RDWR);
    ac_streams_close(&process->streams);
    process->published = true;
    eventfd_write(process->wakeup, 1);
    return NULL;
}
