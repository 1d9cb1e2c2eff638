"""One step of a session: its request, and the output that it has had so far."""

from collections.abc import Callable

from agentcelld.cell.monitor.streaming import OutputSender
from agentcelld.common.capture import Capture
from agentcelld.common.stream import MAX_LINE
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.sessions import Step


class RunningStep:
    began = 0.0
    interrupted_at = 0.0
    is_sent = timed_out = False

    def __init__(self, call: jsonrpc.Call, params: Step, post: Callable[[bytes], None]) -> None:
        self.call, self.params = call, params
        self._captures: dict[int, Capture] = {}  # They are made when needed, since many steps print nothing.
        self._sender = OutputSender(call, params.encoding, post)

    def output(self) -> tuple[bytes, bytes, bool]:
        """Return stdout and stderr, and whether either was cut."""
        if not self._captures:
            return b"", b"", False
        stdout, stderr = (self._captures[index].value() if index in self._captures else b"" for index in (0, 1))
        return stdout, stderr, any(capture.truncated for capture in self._captures.values())

    def add(self, index: int, chunk: bytes) -> None:
        """Take a chunk of stdout or stderr. An empty one ends the stream."""
        if self.params.stream:
            return self._sender.send(index, chunk)
        if index not in self._captures:
            self._captures[index] = Capture(min(self.params.max_output, MAX_LINE))
        return self._captures[index].add(chunk)
