/* The C submissions of verdicts.py: `submission KIND AMOUNT STATUS` does that much of one thing, and then exits. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void spin(long milliseconds)
{
    while (clock() < milliseconds * (CLOCKS_PER_SEC / 1000))
        for (volatile int turn = 0; turn < 10000; turn++)
            continue;
}

static int put(int fd, long size)
{
    static char block[4096];
    for (long count; size > 0; size -= count)
        if ((count = write(fd, block, size < 4096 ? size : 4096)) < 0)
            return 1;
    return 0;
}

static int descend(long kilobytes)
{
    volatile char frame[1000] = {0};
    return kilobytes ? descend(kilobytes - 1) + frame[0] : 0;
}

static void *rest(void *unused)
{
    pause();
    return unused;
}

/* It cleans up after itself and says nothing, so no trace is left of a fork that failed. */
static int crowd(long count)
{
    int children[256], started = 0;
    while (started < count && (children[started] = fork()) >= 0)
        if (!children[started++])
            pause();
    for (int at = 0; at < started; at++)
        kill(children[at], SIGKILL), wait(NULL);
    return started < count;
}

int main(int count, char **words)
{
    const char *kind = words[1];
    long amount = atol(words[2]);
    pthread_t thread;
    if (!strcmp(kind, "spin"))
        spin(amount);
    if (!strcmp(kind, "sleep"))
        sleep(amount);
    if (!strcmp(kind, "hold"))
        for (volatile char *at = malloc(amount << 20), *end = at + (amount << 20); at < end; at += 4096)
            *at = 1;
    if (!strcmp(kind, "print") && put(1, amount))
        return 1;
    if (!strcmp(kind, "quietly-store"))
        signal(SIGXFSZ, SIG_IGN);
    if (strstr(kind, "store") && put(open("out", O_WRONLY | O_CREAT | O_TRUNC, 0600), amount))
        return unlink("out"), 1;
    if (!strcmp(kind, "descend"))
        descend(amount);
    if (!strcmp(kind, "fork") && crowd(amount))
        return 1;
    while (!strcmp(kind, "thread") && amount--)
        if (pthread_create(&thread, NULL, rest, NULL))
            return 1;
    if (!strcmp(kind, "raise"))
        raise(amount);
    return atoi(words[3]);
}
