/* `agentcell exec` for shell loops, with no interpreter to start. */
#include <agentcell.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TIMED_OUT = 124, FAILED = 125 };

static const char usage[] = "usage: agentcell-exec [options] [--] CMD...\n"
                            "\n"
                            "Run a command in a fresh cell, by default with the pool's own policy.\n"
                            "\n"
                            "  --policy JSON     the cell's policy, with absolute paths\n"
                            "  --secret NAME     hand over your variable, for the policy's `secret`\n"
                            "  --cell NAME       use this open cell\n"
                            "  --timeout S       kill the command after this long\n"
                            "  --cwd DIR         where it starts\n"
                            "  --env K[=V]       set a variable; K alone passes your value\n"
                            "\n"
                            "examples:\n"
                            "  agentcell-exec --policy '{\"mem\": \"1G\"}' -- python3 -c 'print(1)'\n"
                            "  for file in *.c; do agentcell-exec --cell build -- cc -c \"$file\"; done\n";

static agentcell_process *_Atomic running;
static volatile sig_atomic_t early[NSIG];

static _Noreturn void refuse(const char *message, const char *remedy)
{
    fprintf(stderr, "agentcell-exec: %s%s%s\n", message, *remedy ? ". " : "", remedy);
    exit(FAILED);
}

static uint64_t milliseconds(const char *text)
{
    char *end;
    double seconds = strtod(text, &end);
    if (*end || !(seconds >= 0.001 && seconds < 1e12))
        refuse("--timeout takes seconds", "Give a number, at least 0.001.");
    return (uint64_t)(seconds * 1000 + 0.5);
}

/* Both lists have room for every argument. */
static void parse(int argc, char **argv, agentcell_options *options, const char **env, const char **secrets)
{
    static const struct option flags[] = {
        {"policy", required_argument, NULL, 'p'}, {"secret", required_argument, NULL, 's'},
        {"cell", required_argument, NULL, 'c'},   {"timeout", required_argument, NULL, 't'},
        {"cwd", required_argument, NULL, 'd'},    {"env", required_argument, NULL, 'e'},
        {"help", no_argument, NULL, 'h'},         {0},
    };
    options->env = env;
    options->secrets = secrets;
    for (int flag; (flag = getopt_long(argc, argv, "+h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'p': options->policy = optarg; break;
        case 's': *secrets++ = optarg; break;
        case 'c': options->cell = optarg; break;
        case 't': options->timeout_ms = milliseconds(optarg); break;
        case 'd': options->cwd = optarg; break;
        case 'e': *env++ = optarg; break;
        case 'h': fputs(usage, stdout); exit(0);
        default: refuse("bad arguments", "--help lists the flags.");
        }
    }
    if (optind >= argc && !options->policy && !options->cell)
        refuse("no command was given", "--help has examples.");
    options->argv = (const char *const *)argv + optind;
}

static void forward(int number)
{
    int code = errno;
    if (!running) {
        /* The command may have started already, so the signal is kept for it, but not for long. */
        early[number] = true;
        alarm(1);
    } else if (number == SIGTSTP) {
        agentcell_signal(running, SIGSTOP);
        raise(SIGSTOP);
        agentcell_signal(running, SIGCONT);
    } else {
        agentcell_signal(running, number);
    }
    errno = code;
}

static void give_up(int alarm_signal)
{
    (void)alarm_signal;
    for (int number = 1; !running && number < NSIG; number++)
        if (early[number] && number != SIGTSTP)
            _exit(128 + number);
}

static void catch_signals(void)
{
    static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP};
    struct sigaction action = {.sa_handler = forward, .sa_flags = SA_RESTART}, before;
    for (size_t i = 0; i < sizeof forwarded / sizeof *forwarded; i++)
        if (!sigaction(forwarded[i], NULL, &before) && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(forwarded[i], &action, NULL);
    signal(SIGALRM, give_up);
    signal(SIGPIPE, SIG_IGN);
}

static int report(const agentcell_status *status, const agentcell_options *options)
{
    if (status->timed_out)
        fprintf(stderr, "agentcell-exec: the command was killed after %g s\n", (double)options->timeout_ms / 1000);
    else if (status->oom_killed)
        fputs("agentcell-exec: the cell ran out of memory, and a process was killed. Raise `mem`.\n", stderr);
    if (status->changeset)
        fprintf(stderr, "agentcell-exec: kept the changes. Next: agentcell changes diff %s\n", status->changeset);
    return status->timed_out ? TIMED_OUT : status->exit_code;
}

int main(int argc, char **argv)
{
    const char **lists = calloc(2 * (size_t)argc + 2, sizeof *lists);
    if (!lists)
        refuse("out of memory", "");
    agentcell_options options = AGENTCELL_OPTIONS_INIT;
    parse(argc, argv, &options, lists, lists + argc + 1);
    options.umask = umask(022);
    for (int fd = 0; fd < 3; fd++) {
        int flags = fcntl(fd, F_GETFL); /* nohup leaves a stdin that cannot be read. */
        if (flags < 0 || (flags & O_ACCMODE) == (fd ? O_RDONLY : O_WRONLY))
            options.stdio[fd] = AGENTCELL_NO_FD;
    }
    catch_signals();

    const agentcell_status *status;
    agentcell_error *error;
    agentcell_process *process = running = agentcell_spawn(&options, &error);
    free(lists);
    for (int number = 1; process && number < NSIG; number++)
        if (early[number])
            forward(number);
    if (!process || agentcell_wait(process, AGENTCELL_FOREVER, &status, &error))
        refuse(error->message, error->remedy);
    return report(status, &options);
}
