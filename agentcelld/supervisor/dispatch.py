"""Receiving each trapped call, and passing it through the handlers that apply.

A call goes through up to three stages. If the policy denies it, that is a *trip*: it is reported, and may be put to a
client as a question. Next come the handlers that observe or prepare a call, such as those for auditing and copy-up.
Last, a final handler for paths, sockets or the landlock tier may make the call. If there is none, the kernel makes it.
"""

import errno
import os
import select
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentcelld.common.loop import READ, Loop
from agentcelld.kernel import process, procfs, ptrace, seccomp
from agentcelld.kernel.mount import AT_FDCWD
from agentcelld.plan.spec import FORKS, Filters, Supervision, Users
from agentcelld.protocol.events import Deny, Exec, Open, Trip
from agentcelld.protocol.jsonrpc import encode
from agentcelld.protocol.params import as_word
from agentcelld.protocol.questions import MOST_ARGV, ExecQuestion, SyscallQuestion, Verdict
from agentcelld.supervisor import hints
from agentcelld.supervisor.arguments import describe
from agentcelld.supervisor.attempts.calls import CallReader
from agentcelld.supervisor.callers import Callers
from agentcelld.supervisor.channel import DaemonChannel
from agentcelld.supervisor.copy_up import FolderCopyUp, on_link
from agentcelld.supervisor.nested.openat2 import on_openat2
from agentcelld.supervisor.notification import Handler, Listener, Notification, as_text
from agentcelld.supervisor.paths import native
from agentcelld.supervisor.paths.calls import PathCalls
from agentcelld.supervisor.paths.lookup import Lookup
from agentcelld.supervisor.paths.own_rules import OwnRules
from agentcelld.supervisor.paths.ownership import OwnersLookup
from agentcelld.supervisor.programs import Program, read_program
from agentcelld.supervisor.sockets.calls import SocketCalls, on_ruleset
from agentcelld.supervisor.tracing import exec_check
from agentcelld.supervisor.tracing.leak_checks import LeakChecks
from agentcelld.supervisor.tracing.restarts import SignalDeferrer
from agentcelld.supervisor.tracing.tracees import Tracees

_SIGKILL = 9
_NAMESPACES = 0x7E020000  # every CLONE_NEW flag of `clone`
_MOST_SHOWN = 4096
_MOST_IN_A_ROW = 16
_NOT_TRIPS = {"x32": errno.ENOSYS, "seccomp": errno.EBUSY}


class Supervisor:
    """Answers the trapped calls of one cell.

    `kill` ends a process tree that was given to `listen`. Each of the `final_handlers` answers its call, or raises an
    OSError with the errno for it. `hint` takes advice that is due only if the command fails. `lookup` and
    `own_rules` are for a cell with `nested`, and `users` for one with a writable root.
    """

    def __init__(
        self,
        loop: Loop,
        spec: Supervision,
        filters: Filters,
        kill: Callable[[object], None],
        final_handlers: dict[str, Handler],
        cgroup: int,
        hint: Callable[[str], None],
        attempts: CallReader,
        lookup: Lookup | None = None,
        own_rules: OwnRules | None = None,
        users: Users | None = None,
    ) -> None:
        self._callers = Callers(users) if users else None
        self._hint, self._leak_checks, self._attempts = hint, LeakChecks(), attempts
        self._final_handlers = dict(final_handlers)
        self.channel = DaemonChannel(loop)
        self._loop, self._spec, self._filters, self._kill = loop, spec, filters, kill
        self._exec_checker = exec_check.ExecChecker(self._tell_refusal)
        self._listeners = select.poll()
        self.restarts = restarts = SignalDeferrer(loop, filters.notify, lambda: bool(self._listeners.poll(0)))
        self.tracees = Tracees(loop, restarts, exec_check.OPTIONS if "exec" in spec.decide else 0)
        self._copy_up = FolderCopyUp(spec.overlays, self._finish, cgroup)
        finder = OwnersLookup(spec.paths, self._callers) if spec.paths and self._callers else lookup
        self.paths = PathCalls(loop, spec.paths, self.tracees, finder, own_rules or OwnRules()) if spec.paths else None
        if users and spec.paths:
            native.serve_only_root(process.ROOT_CAPABILITIES)
        self._final_handlers |= self.paths.handlers() if self.paths else {}
        self._final_handlers |= SocketCalls(loop, spec.sockets, self.tracees, lookup).handlers() if spec.sockets else {}
        if own_rules and self.paths:
            self._final_handlers |= own_rules.handlers() | {"openat2": partial(on_openat2, self.tracees, self._finish)}
        # What is audited or asked about has to come to Python.
        self._is_native = "rt_sigaction" not in filters.tripping
        self._serves_paths = (
            bool(spec.paths and not spec.paths.nests)
            and "open" not in spec.audit
            and not spec.explains
            and not (users and users.owner != (0, 0))
            and filters.tripping.isdisjoint(self._final_handlers)
        )
        self._always: set[object] = set()
        self.screen: Callable[[Notification], bool] = lambda _: False  # It says whether it has answered the call.
        self._handlers: dict[str, Handler] = {
            **dict.fromkeys(["execve", "execveat"], self._on_exec),
            **dict.fromkeys(["open", "openat", "openat2", "creat"], self._on_open),
            **dict.fromkeys(["rename", "renameat", "renameat2"] * bool(spec.overlays), self._copy_up.on_rename),
            **dict.fromkeys(
                ["link", "linkat"] * bool(spec.overlays), partial(on_link, self._copy_up.devices, self._finish)
            ),
            **dict.fromkeys(["landlock_create_ruleset"] * bool(spec.sockets), partial(on_ruleset, self._finish)),
            "rt_sigaction": self.tracees.on_sigaction,
        }

    def listen(self, fd: int, tree: object, program: bytes, argv: list[bytes]) -> None:
        """Serve a seccomp listener until the last process under its filter has ended.

        If it were closed earlier, those processes could install a listener of their own.
        """
        seccomp.set_sync_wake_up(fd)
        self._listeners.register(fd, select.POLLIN)
        listener = Listener(fd, tree, (program, argv), 1 + bool(self._filters.command), self._callers)
        self._loop.watch(fd, READ, partial(self._on_event, listener))

    @property
    def is_copying_up(self) -> bool:
        return self._copy_up.is_at_work

    def on_status(self, pid: int, status: int) -> None:
        """Handle a status from the monitor's `wait`. Every status has to be passed here, ptrace stops included."""
        self._copy_up.on_status(pid, status)
        if status >> 16 == ptrace.EVENT_EXEC:
            if self.tracees.resume_launcher(pid):
                return
            if "exec" not in self._spec.decide or self._exec_checker.check(pid):
                self.tracees.on_exec(pid)
        else:
            self.tracees.on_status(pid, status, self._exec_checker.forget(pid))

    def _serve_one(self, listener: Listener) -> None:
        with suppress(FileNotFoundError):  # A signal has just interrupted it.
            self.on_call(Notification(listener, seccomp.receive(listener.fd)))

    def _on_event(self, listener: Listener, events: int) -> None:
        if not events & READ:
            self._loop.forget(listener.fd)
            self._listeners.unregister(listener.fd)
            os.close(listener.fd)
            listener.fd = -1
            return
        if not self._is_native:
            self._serve_one(listener)
            return
        for _ in range(_MOST_IN_A_ROW):
            if not (received := native.serve(listener.fd, self._loop.fileno(), self._serves_paths)):
                break
            self.on_call(Notification(listener, received))

    def on_call(self, call: Notification) -> None:
        name, filters = call.name, self._filters
        if name == "socketcall":
            self._on_socketcall(call)
        elif self._spec.counts_forks and name in FORKS and not (name == "clone" and call.args[0] & _NAMESPACES):
            self._finish(call)
        elif name == "ptrace" and name in filters.assisted and (target := self._leak_checks.target_of(call)):
            self.tracees.detach_for_debugger(call, self._finish, target)
        elif name in filters.assisted and name not in filters.tripping:
            self._deny(call)
        elif name == "ptrace" and (name not in filters.tripping or name in filters.askable):
            self.tracees.detach_for_debugger(call, self._dispatch)
        else:
            self._dispatch(call)

    def _on_socketcall(self, call: Notification) -> None:
        try:
            self.tracees.reissue_socketcall(call)
        except OSError as error:
            if error.errno == errno.EPERM:
                self._hint(hints.UNTRACEABLE)
            call.answer(error.errno or errno.EINVAL)

    def _deny(self, call: Notification, code: int = errno.EPERM) -> None:
        self._attempts.on_denied(call)
        if call.name == "x32":
            self._hint(hints.X32)
        if call.name in _NOT_TRIPS and call.name not in self._filters.tripping:
            call.answer(_NOT_TRIPS[call.name])
        elif self._filters.kills:
            procfs.send_signal(call.thread, _SIGKILL)
        else:
            call.answer(code)

    def _dispatch(self, call: Notification) -> None:
        (self._on_trip if call.name in self._filters.tripping else self._proceed)(call)

    def _proceed(self, call: Notification) -> None:
        self._attempts.on_call(call)
        with call.as_caller():
            if not self.screen(call):
                self._handlers.get(call.name, self._finish)(call)

    def _finish(self, call: Notification) -> None:
        try:
            if call.name not in self._final_handlers:
                return call.answer(None)
            with call.as_caller():
                return self._final_handlers[call.name](call)
        except OSError as error:
            return call.answer(error.errno or errno.EINVAL)
        except (ValueError, OverflowError):
            return call.answer(errno.EINVAL)

    def _end(self, call: Notification) -> None:
        self._kill(call.listener.tree)
        procfs.send_signal(call.thread, _SIGKILL)

    def _on_trip(self, call: Notification) -> None:
        askable = call.name in self._filters.askable
        if _subject(call) in self._always:
            self._proceed(call)
        elif askable or "syscall" in self._spec.decide:
            question = SyscallQuestion(call.name, tuple(call.args), describe(call), rule="ask" if askable else "deny")
            self.channel.ask(call, question, partial(self._after_trip, call, askable))
        else:
            self._after_trip(call, False, Verdict())

    def _after_trip(self, call: Notification, askable: bool, verdict: Verdict) -> None:
        lifted = askable and verdict.is_yes
        if not lifted or verdict.verdict == "audit":
            self.channel.tell(call, Trip(call.name))
        if lifted:
            self._always.update([_subject(call)] if verdict.verdict == "always" else ())
            self._proceed(call)
        elif verdict.verdict == "kill":
            self._end(call)
        else:
            self._deny(call, verdict.errno)

    def _on_exec(self, call: Notification) -> None:
        # A command's first `execve` is made by a child of its launcher, whose memory nothing else can read or change.
        first, call.listener.first = call.listener.first, None
        judged = "exec" in self._spec.decide
        try:
            program = _own_program(*first) if first else read_program(call)
        except OSError as error:
            return call.answer(error.errno if judged else None)
        if not judged:
            return self._after_exec(call, program, False, Verdict(verdict="allow"))
        question = ExecQuestion(as_word(program.path), as_word(program.real_path), list(map(as_word, program.argv)))
        if len(encode(question.argv)) > MOST_ARGV:
            return call.answer(errno.E2BIG)
        return self.channel.ask(call, question, partial(self._after_exec, call, program, not first))

    def _after_exec(self, call: Notification, program: Program, checked: bool, verdict: Verdict) -> None:
        if not verdict.is_yes:
            self._tell_refusal(call, program, "denied by the client")
            return self._end(call) if verdict.verdict == "kill" else call.answer(verdict.errno)
        if verdict.verdict == "audit" or "exec" in self._spec.audit:
            whole = b"\0".join(program.argv)
            argv = as_text(whole[:_MOST_SHOWN]).split("\0")
            self.channel.tell(call, Exec(as_text(program.path), argv, len(whole) > _MOST_SHOWN))
        if checked:
            return self._exec_checker.continue_traced(call, program)
        return self._exec_checker.continue_trusted(call) if "exec" in self._spec.decide else call.answer(None)

    def _tell_refusal(self, call: Notification, program: Program, reason: str) -> None:
        self.channel.tell(call, Deny("exec", as_text(b" ".join([program.path, *program.argv[1:]])[:300]), reason))

    def _on_open(self, call: Notification) -> None:
        folder, path_at, flags = call.args[:3] if call.name.startswith("openat") else (AT_FDCWD, *call.args[:2])
        try:
            if "open" in self._spec.audit:
                if call.name == "openat2":
                    flags = int.from_bytes(call.read(flags, 8), "little")
                writes = call.name == "creat" or bool(flags & (os.O_ACCMODE | os.O_TRUNC))
                self.channel.tell(call, Open(as_text(call.absolute_path(folder, call.string(path_at))), writes))
        except OSError:
            pass
        self._finish(call)


def _subject(call: Notification) -> object:
    """Return what a verdict of `always` covers. Allowing one family of sockets does not allow the others."""
    return (call.name, call.args[0] % 2**32) if call.name in ("socket", "socketpair") else call.name


def _own_program(path: bytes, argv: list[bytes]) -> Program:
    return Program(path, os.path.realpath(path, strict=True), argv, b"", [], (0, 0))
