"""The relay between the user's terminal and a holder."""

import fcntl
import os
import select
import signal
import termios
from contextlib import suppress
from typing import Any

from agentcell._rpc.waiting import READ, poll
from agentcell.cli.detach.channel import SIZE, Channel, Kind
from agentcell.cli.detach.keys import DetachKey
from agentcell.cli.detach.modes import Modes
from agentcell.cli.output import FAILED, say
from agentcell.cli.terminal import RECHECK_SECONDS, is_in_foreground, make_raw, write_all

_FORWARDED = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
_MOST_UNSENT = 2**20
_CLOSING_SECONDS = 0.5  # Some terminals send SIGHUP just before they close.
# It ends any unfinished sequence, and resets the attributes and the character set.
_PLAIN = b"\x18\x1b[0m\x0f\x1b(B"


class Client:
    def __init__(self, name: str, channel: Channel, key: DetachKey, forwards_hangup: bool = False) -> None:
        self._name, self._channel, self._key = name, channel, key
        self._forwards_hangup = forwards_hangup  # a SIGHUP that is sent while the terminal is still there
        self._modes = Modes()
        self._saved: list[Any] | None = None
        self._size = bytes(SIZE.size)
        self._had_job_control = _has_job_control()
        self._status: int | None = None
        self._parting = ""

    def run(self, draw: bool = False) -> int:
        """Relay until the command ends or this terminal leaves it, and return the exit status."""
        signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        caught = (*_FORWARDED, signal.SIGHUP, signal.SIGWINCH, signal.SIGCONT)
        handlers = {n: signal.signal(n, lambda *_: None) for n in caught if signal.getsignal(n) != signal.SIG_IGN}
        try:
            self._refresh(draw)
            while self._status is None:
                self._step(signals)
        finally:
            self._release_terminal()
            self._channel.close()
            signal.set_wakeup_fd(-1)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            os.close(signals)
            os.close(writer)
        if self._parting:
            say(self._parting)
        return self._status

    def _step(self, signals: int) -> None:
        may_read = self._saved is not None and len(self._channel.unsent) < _MOST_UNSENT
        interest = {0: READ * may_read, signals: READ, self._channel.fd: self._channel.events()}
        ready = poll(interest, RECHECK_SECONDS if self._saved is None else None)
        if 0 in ready:
            self._read_keys()
        for number in os.read(signals, 64) if signals in ready else b"":
            self._on_signal(number)
        if self._channel.fd in ready and self._status is None:
            self._read_holder()
        if self._saved is None and self._status is None:
            self._refresh()

    def _refresh(self, draw: bool = False) -> None:
        """Catch up with a new size, or with a move to the foreground."""
        if self._saved is None and is_in_foreground(0):
            self._saved = make_raw(0)
        known = self._size
        with suppress(OSError):
            self._size = fcntl.ioctl(0, termios.TIOCGWINSZ, known)
        if draw or self._size != known:
            self._channel.send(Kind.ATTACH if draw else Kind.RESIZE, self._size)

    def _read_keys(self) -> None:
        try:
            typed = os.read(0, 2**16)
        except BlockingIOError:
            return
        except OSError:
            typed = b""
        end = self._key.find(typed)
        self._channel.send(Kind.INPUT, typed[:end])
        if end is not None or not typed:
            self._detach()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP and not (self._forwards_hangup and self._is_terminal_there()):
            self._detach()
        elif number in (*_FORWARDED, signal.SIGHUP):
            self._channel.send(Kind.SIGNAL, bytes([number]))
        else:
            self._refresh()

    def _is_terminal_there(self) -> bool:
        return not poll({0: select.POLLHUP}, _CLOSING_SECONDS) and _has_job_control() == self._had_job_control

    def _read_holder(self) -> None:
        self._channel.flush()
        for kind, data in self._channel.receive():
            if kind == Kind.OUTPUT:
                write_all(1, data)
                self._modes.feed(data)
            elif kind == Kind.STOPPED:
                self._suspend()
            elif kind == Kind.EXITED:
                self._status = data[0]
            elif kind == Kind.REPLACED:
                self._leave(0, f"{self._name} is now attached elsewhere. Take it back with: {self._way_back}")
        if self._channel.ended and self._status is None:
            self._leave(FAILED, f"the process that held {self._name}'s terminal has ended. See `agentcell ls`.")

    @property
    def _way_back(self) -> str:
        return f"agentcell attach {self._name}"

    def _detach(self) -> None:
        self._channel.send(Kind.DETACH)
        self._channel.drain(_CLOSING_SECONDS)
        self._leave(0, f"{self._name} is detached, and goes on running. Return with: {self._way_back}")

    def _leave(self, status: int, message: str) -> None:
        self._status, self._parting = status, message

    def _suspend(self) -> None:
        """Stop this process, as the body has stopped, until the user's shell continues it."""
        has_undone = self._release_terminal()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if self._is_replaced():
            return
        self._refresh(draw=has_undone)
        self._channel.send(Kind.SIGNAL, bytes([signal.SIGCONT]))

    def _is_replaced(self) -> bool:
        """A stopped body prints nothing, so a message means that it has ended or has another client."""
        return bool(poll({self._channel.fd: READ}, 0))

    def _release_terminal(self) -> bool:
        """Put the terminal back as it was found, and return whether the command had left a mode set."""
        undo, self._modes = self._modes.undo(), Modes()
        if undo or self._parting:
            write_all(1, _PLAIN + undo + b"\r\n\x1b[J" * bool(self._parting))
        if self._saved is not None:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._saved)
            self._saved = None
        return bool(undo)


def _has_job_control() -> bool:
    """It is lost when the terminal closes, and when its shell exits."""
    try:
        os.tcgetpgrp(0)
    except OSError:
        return False
    return True
