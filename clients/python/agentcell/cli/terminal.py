"""The relay between the user's terminal and a pty of the cell's own. The cell never holds the user's."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import binascii
import os
import termios

from agentcell._rpc.waiting import READ, WRITE, poll
from agentcell._streams.pumps import Pump
from agentcelld.common.pipes import is_pipe
from agentcelld.protocol.errors import InvalidRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from agentcell._rpc.connection import Connection

_SCREEN_SWITCHES = [b"\x1b[?%d%b" % (mode, state) for mode in (1049, 1047, 47) for state in (b"h", b"l")]
RECHECK_SECONDS = 0.2  # A shell may bring a running job to the foreground without any signal.


def is_in_foreground(tty: int) -> bool:
    try:
        return os.tcgetpgrp(tty) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so job control does not apply.
        return True


def make_raw(tty: int) -> list[Any] | None:
    """Return the modes to restore, or None if the terminal is gone."""
    try:
        saved, modes = termios.tcgetattr(tty), termios.tcgetattr(tty)
        modes[0] &= ~(termios.BRKINT | termios.ICRNL | termios.INLCR | termios.IGNCR | termios.IXON)
        modes[1] &= ~termios.OPOST
        modes[3] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
        modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0
        termios.tcsetattr(tty, termios.TCSANOW, modes)
    except termios.error:
        return None
    return saved


def write_all(tty: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(tty, data) :]
        except BlockingIOError:
            poll({tty: WRITE})
        except OSError:
            return


class Terminal(Pump):
    def __init__(self, connection: Connection, forced: bool) -> None:
        self.streams = [fd for fd in (0, 1, 2) if os.isatty(fd)]
        self.on_stopped: Callable[[], None] = lambda: None  # It is called when job control stops the command.
        self._connection = connection
        self._saved: list[Any] | None = None
        self._size = (0, 0)
        self._tty = self._find(forced)
        self._screen = next((fd for fd in (1, 2) if fd in self.streams), self._tty)
        self._keyboard = self._tty if forced or 0 in self.streams else None
        # In a pipeline, another program may be using this terminal too: a pager, or sudo.
        self._exclusive = forced or (0 in self.streams and not is_pipe(1))
        self._started = self._is_paused = False
        self._switch = self._last_bytes = b""  # the command's last change of screen
        connection.on_notice = self._on_notice

    def _find(self, forced: bool) -> int:
        if self.streams and (0 in self.streams or not forced):
            return self.streams[0]
        try:
            return os.open("/dev/tty", os.O_RDWR)
        except OSError:
            raise InvalidRequest("--tty was given, but there is no terminal here", "Leave it out.") from None

    def request(self) -> dict[str, object]:
        self._size = rows, columns = self._measure()
        wanted = {"rows": rows, "cols": columns, "streams": self.streams, "plain": not self._exclusive}
        name = os.environ.get("TERM", "")
        if name.isascii() and len(name) <= 64 and name.translate(dict.fromkeys(b"_.+-")).isalnum():
            wanted["term"] = name
        return wanted

    def _measure(self) -> tuple[int, int]:
        try:
            return termios.tcgetwinsize(self._tty)
        except termios.error:
            return self._size

    def refresh(self) -> None:
        """Catch up with a new size, or with a move to or from the foreground."""
        if (size := self._measure()) != self._size:
            self._size = size
            self._connection.control("exec.resize", rows=size[0], cols=size[1])
        if self._exclusive and self._saved is None and not self._is_paused and is_in_foreground(self._tty):
            self._saved = make_raw(self._tty)

    def restore(self) -> None:
        if self._saved is not None:
            saved, self._saved = self._saved, None
            try:
                termios.tcsetattr(self._tty, termios.TCSANOW, saved)
            except termios.error:
                pass

    def _may_read(self) -> bool:
        if self._exclusive:
            return self._saved is not None
        try:
            return is_in_foreground(self._tty) and bool(termios.tcgetattr(self._tty)[3] & termios.ICANON)
        except termios.error:
            return False

    def interest(self) -> tuple[int, int] | None:
        if not self._started:
            self._started = True
            self.refresh()
        if self._keyboard is None or self._connection.stream.backlog:
            return None
        if self._may_read():
            return self._keyboard, READ
        _signal.setitimer(_signal.ITIMER_REAL, RECHECK_SECONDS)
        return None

    def step(self) -> None:
        if self._keyboard is None or not self._may_read() or not poll({self._keyboard: READ}, 0):
            return
        try:
            typed = os.read(self._keyboard, 2**16)
        except BlockingIOError:
            return
        except OSError:
            typed = b""
        if not typed and (self._exclusive or not os.isatty(self._keyboard)):
            self._keyboard = None
            self._connection.control("exec.signal", signal=_signal.SIGHUP)
        else:
            self._connection.control(
                "exec.input", data=binascii.b2a_base64(typed, newline=False).decode(), eof=not typed
            )

    def _on_notice(self, method: str, params: Any) -> None:
        if method == "exec.stopped":
            self.on_stopped()
        elif method == "exec.output":
            write_all(self._screen, data := binascii.a2b_base64(params["data"]))
            seen, self._last_bytes = self._last_bytes + data, data[-8:]
            if b"\x1b[?" in seen and (last := max((seen.rfind(code), code) for code in _SCREEN_SWITCHES))[0] >= 0:
                self._switch = last[1]

    def __enter__(self) -> None:
        """Take the terminal back from the command for a prompt. On exit, a full-screen program is made to redraw."""
        self.step()  # What has been typed is the command's.
        self._is_paused = True
        if self._switch.endswith(b"h"):
            write_all(self._screen, self._switch[:-1] + b"l")

    def __exit__(self, *_: object) -> None:
        self._is_paused = False
        if self._switch.endswith(b"h"):
            write_all(self._screen, self._switch)
            self._size = rows, columns = self._size[0], max(self._size[1] - 1, 1)
            self._connection.control("exec.resize", rows=rows, cols=columns)
        _signal.setitimer(_signal.ITIMER_REAL, RECHECK_SECONDS)  # which brings back the true size

    def announce(self, line: str) -> None:
        """Show a line of AgentCell's while the command runs. Over a full-screen program, it takes the top rows."""
        if self._switch.endswith(b"h"):
            write_all(self._screen, b"\x1b7\x1b[H\x1b[0;7m%b\x1b[K\x1b[0m\x1b8\a" % line.encode())
        else:
            write_all(self._screen, b"\r\n%b\r\n" % line.encode())

    def close(self) -> None:
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        self.restore()
