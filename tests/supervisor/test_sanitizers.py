"""Sanitizer builds run with no flags, and the ptrace that LeakSanitizer needs reaches no other process."""

import errno

import pytest

import agentcell
from agentcell import ALLOW
from support import host

pytestmark = pytest.mark.needs("gcc")

# Its handler has the supervisor trace it. It leaks one block, and keeps another in a second thread alone.
FAULTY = """
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
static pthread_barrier_t met;
static int raced;
static void on_signal(int number) {}
static void *hold(void *none) { void *volatile kept = malloc(55); raced++; pthread_barrier_wait(&met); pause(); }
static void *leak(void *none) { return malloc(77), NULL; }
int main(int count, char **words) {
    pthread_t thread;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    pthread_barrier_init(&met, NULL, 2);
    pthread_create(&thread, NULL, hold, NULL);
    raced++;
    pthread_barrier_wait(&met);
    pthread_create(&thread, NULL, leak, NULL), pthread_join(thread, NULL);
    raced = count + 2147483647;
}
"""
# A child tries to attach to its parent, to read and write a register, and to attach to a sibling.
TRACER = """
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
static char stack[65536], registers[1024];
static int sibling;
static int try(long result) { return result ? errno : 0; }
static int trace(void *none) {
    struct iovec vector = {registers, sizeof registers};
    int parent = getppid(), attached = try(ptrace(PTRACE_ATTACH, parent, 0, 0));
    waitpid(parent, NULL, __WALL);
    int got = try(ptrace(PTRACE_GETREGSET, parent, 1, &vector));
    int set = try(ptrace(PTRACE_SETREGSET, parent, 1, &vector));
    ptrace(PTRACE_DETACH, parent, 0, 0);
    return dprintf(1, "%d %d %d %d", attached, got, set, try(ptrace(PTRACE_ATTACH, sibling, 0, 0))), 0;
}
int main(int count, char **words) {
    if (!(sibling = fork()))
        pause();
    waitpid(clone(trace, stack + sizeof stack, (count > 1 ? CLONE_VM : 0) | CLONE_UNTRACED, NULL), NULL, __WALL);
    kill(sibling, SIGKILL);
}
"""
REPORTS = {
    "address": "77 byte(s) leaked in 1 allocation",
    "leak": "77 byte(s) leaked in 1 allocation",
    "thread": "ThreadSanitizer: data race",
    "undefined": "signed integer overflow",
}
POLICIES = {
    "default": {},
    "project": {"project": True},
    "decide": {"project": True, "decide": lambda _: ALLOW},
    "kill": {"on_trip": "kill"},
    "landlock": {"isolation": "landlock"},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    (folder / "faulty.c").write_text(FAULTY)
    (folder / "tracer.c").write_text(TRACER)
    builds = [f"gcc -w -pthread -fsanitize={kind} faulty.c -o {kind}" for kind in REPORTS]
    host("; ".join([*builds, "gcc tracer.c -o tracer"]), folder)
    return folder


def run(built, argv, policy):
    grant = {"project": built} if policy.get("project") else {"bind_ro": [built]}
    return agentcell.run([str(built / argv[0]), *argv[1:]], text=True, timeout=30, **policy | grant)


@pytest.mark.parametrize(
    ("kind", "policy"), [("address", name) for name in POLICIES] + [(kind, "project") for kind in list(REPORTS)[1:]]
)
def test_the_report_comes(built, kind, policy):
    result = run(built, [kind], POLICIES[policy])
    assert (REPORTS[kind] in result.stderr, result.notes) == (True, []), result


@pytest.mark.parametrize("policy", ["default", "decide", "landlock"])
def test_only_a_parent_with_the_same_memory_can_be_traced_and_only_to_read(built, policy):
    def errors(*argv, **more):
        return list(map(int, run(built, ["tracer", *argv], POLICIES[policy] | more).stdout.split()))

    assert errors("shared") == [0, 0, errno.EPERM, errno.EPERM]
    assert errors() == errors("shared", deny_syscall=["ptrace"]) == [errno.EPERM] * 4
    assert errors(allow_syscall=["ptrace"])[:3] == [0, 0, 0]
