"""The process that keeps a command's pty while no terminal does.

It leads the pty's session, and the body is its foreground job. So ^Z stops the body as it would under a shell, and the
holder passes that on to its client.
"""

import _socket
import fcntl
import json
import os
import signal
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from agentcell._rpc.waiting import READ, WRITE, poll
from agentcell.cli.detach import sockets
from agentcell.cli.detach.channel import SIZE, Channel, Kind
from agentcell.cli.detach.screen import Screen
from agentcell.cli.output import FAILED, exit_with

_KEPT_SECONDS = 24 * 3600  # for the last screen of a command that ends while it is detached
_GRACE = 1.0  # for a body whose cell was removed to tell its client so
_QUIET = 0.02  # seconds without traffic, after which the emulator may work
_MOST_UNSENT, _MOST_TYPED = 2**16, 2**20


def open_pty() -> tuple[int, int]:
    """Make a pty like the user's terminal. It must come before the client makes that raw."""
    master, slave = os.openpty()
    termios.tcsetattr(slave, termios.TCSANOW, termios.tcgetattr(0))
    fcntl.ioctl(slave, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(SIZE.size)))
    os.set_blocking(master, False)
    return master, slave


def main(
    name: str,
    open_cell: str | None,
    listener: _socket.socket,
    first: _socket.socket,
    pty: tuple[int, int],
    body: Callable[[str], int],
) -> NoReturn:
    """Run in a fork of the first client, whose terminal is still on the standard streams."""

    def hold() -> int:
        try:
            os.setsid()
            master, slave = pty
            fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
            if (pid := os.fork()) == 0:
                listener.close()
                first.close()
                os.close(master)
                _become_job(slave)
                _finish(partial(body, name))
            _let_go(keep={master, slave, listener.fileno(), first.fileno()})
            listener.listen(_socket.SOMAXCONN)  # Clients check the process that listened last.
            holder = Holder(name, open_cell, listener, master, pid, Channel(first))
            holder.serve()
        finally:
            with suppress(OSError):
                os.unlink(sockets.path_of(name))
        holder.say_goodbye()
        return 0

    _finish(hold)


def _finish(work: Callable[[], int]) -> NoReturn:
    """A fork must not unwind into the code of the process that it was copied from."""
    try:
        exit_with(work)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(FAILED)


def _become_job(slave: int) -> None:
    os.setpgid(0, 0)
    handler = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(slave, os.getpid())
    signal.signal(signal.SIGTTOU, handler)
    for fd in filter(os.isatty, (0, 1, 2)):
        os.dup2(slave, fd)
    os.close(slave)


def _let_go(keep: set[int]) -> None:
    """Hold neither the user's terminal, nor a pipe whose reader waits for its end, nor a folder."""
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - keep - {null}:
        os.dup2(null, fd)  # Python's objects may still own these numbers, so they must not be reused.


class Holder:
    def __init__(
        self, name: str, open_cell: str | None, listener: _socket.socket, master: int, pid: int, first: Channel
    ) -> None:
        self._name, self._cell = name, open_cell or name
        self._listener, self._master, self._pid = listener, master, pid
        self._client: Channel | None = first
        self._owner = first if open_cell else None  # If it vanishes without detaching, the body is killed.
        self._channels = [first]
        self._screen = Screen(*termios.tcgetwinsize(master))
        self._typed = bytearray()
        self._status: int | None = None
        self._began, self._deadline = time.monotonic(), float("inf")
        self._is_ending = False
        self._signals, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        self._reap()
        is_quiet = False
        while not self._is_over():
            seconds = (0 if is_quiet else _QUIET) if self._screen.backlog.is_long else self._deadline - time.monotonic()
            ready = poll(self._interest(), seconds)
            if (is_quiet := not ready) and self._screen.backlog.is_long:
                self._screen.work()
            self._step(ready)
            if self._is_ending and time.monotonic() > self._deadline:
                self._signal(signal.SIGKILL)

    def _is_over(self) -> bool:
        """The body is gone, and a client has all its output or nobody will come for it."""
        is_delivered = self._client is not None and not self._client.unsent
        return self._status is not None and (is_delivered or self._is_ending or time.monotonic() > self._deadline)

    def say_goodbye(self) -> None:
        if self._client and self._status is not None:
            self._client.send(Kind.EXITED, bytes([self._status]))
            self._listener.close()
            self._client.drain(_GRACE if self._is_ending else _KEPT_SECONDS)

    def _interest(self) -> dict[int, int]:
        has_room = not self._client or len(self._client.unsent) < _MOST_UNSENT
        interest = {self._master: READ * has_room | WRITE * bool(self._typed)}
        for channel in self._channels:
            interest[channel.fd] = channel.events(channel is not self._client or len(self._typed) < _MOST_TYPED)
        return interest | {self._listener.fileno(): READ, self._signals: READ}

    def _step(self, ready: dict[int, int]) -> None:
        for channel in [channel for channel in self._channels if channel.fd in ready]:
            channel.flush()
            for kind, data in channel.receive():
                self._handle(channel, kind, data)
            if channel.ended:
                self._drop(channel)
        if self._typed:
            with suppress(BlockingIOError):
                del self._typed[: os.write(self._master, self._typed)]
        if ready.get(self._master, 0) & READ:
            self._read_output()
        if self._signals in ready:
            if signal.SIGTERM in os.read(self._signals, 256):
                self._signal(signal.SIGTERM)
                self._end(_GRACE)
            self._reap()
        if self._listener.fileno() in ready:
            self._accept()

    def _accept(self) -> None:
        with suppress(OSError):
            sock = _socket.socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
            if sockets.is_trusted(sock):
                self._channels.append(Channel(sock))
            else:
                sock.close()

    def _read_output(self) -> bool:
        output = b""
        with suppress(OSError):
            while len(output) < _MOST_UNSENT and (piece := os.read(self._master, _MOST_UNSENT)):
                output += piece  # A pty gives 4 KiB at a time, and each message has a cost.
        if not output:
            return False
        if self._client:
            self._client.send(Kind.OUTPUT, output)
        self._screen.record(output)
        if not self._client and len(self._typed) < _MOST_UNSENT:
            self._typed += self._screen.answer(output)
        return True

    def _read_rest(self) -> None:
        for _ in range(4):  # It is more than a pty holds, and a limit in case a child of the body's still writes.
            if not self._read_output():
                return

    def _handle(self, channel: Channel, kind: int, data: bytes) -> None:
        if kind == Kind.DESCRIBE:
            channel.send(Kind.DESCRIPTION, json.dumps(self._description()).encode())
        elif kind == Kind.END:
            self._end(_GRACE if self._client else 0)
        elif kind == Kind.ATTACH:
            self._attach(channel, data)
        elif channel is not self._client:
            return
        elif kind == Kind.INPUT:
            self._typed += data
        elif kind == Kind.RESIZE:
            self._resize(data)
        elif kind == Kind.SIGNAL:
            self._signal(data[0])
        elif kind == Kind.DETACH:
            self._client = self._owner = None
            self._signal(signal.SIGCONT)

    def _description(self) -> sockets.Description:
        state = "ended" if self._status is not None else "attached" if self._client else "detached"
        age = round(time.monotonic() - self._began, 3)
        return {"name": self._name, "cell": self._cell, "state": state, "exit_code": self._status, "age_s": age}

    def _attach(self, channel: Channel, size: bytes) -> None:
        if self._client and self._client is not channel:
            self._client.send(Kind.REPLACED)
            self._owner = None
        self._client = channel
        self._resize(size)
        channel.send(Kind.OUTPUT, self._screen.drawing() if self._status is None else self._screen.last_words())
        self._signal(signal.SIGCONT)

    def _resize(self, size: bytes) -> None:
        self._screen.resize(*SIZE.unpack(size)[:2])
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)

    def _drop(self, channel: Channel) -> None:
        self._channels.remove(channel)
        channel.close()
        if channel is self._client:
            self._client = None
            self._signal(signal.SIGCONT)
        if channel is self._owner:
            self._end(0)

    def _end(self, grace: float) -> None:
        self._is_ending, self._deadline = True, time.monotonic() + grace

    def _signal(self, number: int) -> None:
        if self._status is None:
            try:
                os.killpg(self._pid, number)
            except ProcessLookupError:  # It has yet to make its group.
                os.kill(self._pid, number)

    def _reap(self) -> None:
        pid, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED) if self._status is None else (0, 0)
        if not pid:
            return
        self._read_rest()
        if not os.WIFSTOPPED(status):
            code = os.waitstatus_to_exitcode(status)
            self._status, self._deadline = code if code >= 0 else 128 - code, time.monotonic() + _KEPT_SECONDS
        elif self._client:
            self._client.send(Kind.STOPPED)
        else:
            self._signal(signal.SIGCONT)
