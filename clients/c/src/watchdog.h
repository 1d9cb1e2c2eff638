/* Tells a daemon that is stopped or wedged from one that has nothing to say yet, by probing it on a second connection.
 * Silence is counted in ticks, so time during which this process was suspended does not count against the daemon. */
#pragma once

#include <limits.h>
#include <stdint.h>
#include <sys/types.h>

#include "error.h"

/* All zero, it watches nothing. */
struct watchdog {
    int tick_ms, silent_ticks;
    int probe; /* a socket, or 0, which is never a descriptor of this library's */
    pid_t pid;
    int64_t due_ms;
    double sample[3];
    char path[PATH_MAX];
};

void ac_watchdog_start(struct watchdog *watchdog, const char *path);
void ac_watchdog_stop(struct watchdog *watchdog);
/* The daemon has shown that it lives. */
void ac_watchdog_reset(struct watchdog *watchdog);
/* For poll. */
int ac_watchdog_timeout(const struct watchdog *watchdog);
/* Call this after each wait. False when it is time to give up. */
bool ac_watchdog_check(struct watchdog *watchdog, struct failure *failure);
