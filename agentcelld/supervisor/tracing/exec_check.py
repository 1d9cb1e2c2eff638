"""Making sure that the program and the arguments which were judged are the ones that run.

The kernel copies them only after the verdict. So the thread is traced through its `execve`, and the
new program is compared before its first instruction, when no other thread is left to change it.
"""

from _thread import get_native_id
from collections.abc import Callable

from agentcelld.kernel import procfs, ptrace
from agentcelld.kernel.procfs import status_field
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.programs import Program

# These make a thread stop at `execve` and die with the monitor. All tracing in a cell that judges programs needs them.
OPTIONS = ptrace.TRACEEXEC | ptrace.EXITKILL
_SIGKILL = 9


class ExecChecker:
    """Follows allowed `execve` calls. `refused` is called with each program that may not run, and the reason."""

    def __init__(self, refused: Callable[[Notification, Program, str], None]) -> None:
        self._refused = refused
        self._expected: dict[int, tuple[Notification, Program]] = {}
        self._trusted: set[int] = set()

    def continue_trusted(self, call: Notification) -> None:
        """Let a command's first `execve` continue, which needs no check. It stops only if it is traced already."""
        if status_field(call.thread, b"TracerPid") == b"%d" % get_native_id():
            self._trusted.add(call.thread)
        call.answer(None)

    def continue_traced(self, call: Notification, program: Program) -> None:
        """Let an `execve` continue under ptrace, so that `check` sees its outcome."""
        self._trusted.discard(call.thread)
        try:
            if status_field(call.thread, b"TracerPid") != b"%d" % get_native_id():
                ptrace.seize(call.thread, OPTIONS)
        except OSError as error:
            self._refused(call, program, "its arguments cannot be checked, since the process cannot be traced")
            return call.answer(error.errno)
        self._expected[call.thread] = (call, program)
        call.answer(None)
        try:
            return ptrace.interrupt(call.thread)  # so that it stops even if the call fails
        except OSError:
            return None

    def forget(self, thread: int) -> bool:
        """Forget a thread that has ended, or has stopped without a new program.

        Returns whether it was being followed.
        """
        self._trusted.discard(thread)
        return self._expected.pop(thread, None) is not None

    def check(self, pid: int) -> bool:
        """At an exec stop: kill the process unless it runs what was judged, and say whether it may go on."""
        try:
            expected = self._expected.pop(ptrace.former_id(pid), None)
            self._expected.pop(pid, None)
            is_trusted = pid in self._trusted and not expected
            self._trusted.discard(pid)
            if is_trusted or (expected and expected[1].is_running_in(pid)):
                return True
            if expected:
                self._refused(*expected, "the program or its arguments changed after the verdict")
        except OSError:
            pass
        procfs.send_signal(pid, _SIGKILL)
        return False
