"""A Python that keeps its variables. driver.py is the other side, and says what the two exchange."""

import os

from agentcelld.cell.monitor.interpreters.interpreter import INTERRUPT, Interpreter
from agentcelld.cell.monitor.interpreters.process import FIRST_FD, InterpreterProcess
from agentcelld.cell.monitor.interpreters.steps import RunningStep
from agentcelld.kernel import procfs
from agentcelld.protocol.messages import Result, encode_data
from agentcelld.protocol.params import as_bytes
from agentcelld.protocol.sessions import PythonResult

with open(os.path.join(os.path.dirname(__file__), "driver.py"), "rb") as _file:
    _DRIVER = _file.read()

# With these, a reply fits in a line however its text is escaped.
_MOST_TEXT, _MOST_IMAGES = 2**18, 3 * 2**20
_LONGEST_HEAD = 1024
_LOST = "Its variables are lost, and the next step starts a new one."


class Python(Interpreter):
    programs = ("python3", "python")
    result_type = PythonResult
    file_count = 0
    lanes = 1

    _parts: list[bytearray]
    _flags = 0

    def _arguments(self, program: bytes) -> list[str]:
        source = f"__import__('sys').stdin.buffer.read({len(_DRIVER)})"
        return ["-u", "-c", f"exec(compile({source}, '<agentcell>', 'exec'), {{'__name__': 'agentcell'}})"]

    def _greet(self, process: InterpreterProcess) -> None:
        process.send(_DRIVER + b"%d %d %d\n" % (FIRST_FD, INTERRUPT, _MOST_IMAGES))

    def _send(self, process: InterpreterProcess, step: RunningStep) -> None:
        code = as_bytes(step.params.code)
        process.send(b"%d %d\n%b" % (len(code), min(step.params.max_output, _MOST_TEXT), code))

    def _read_reports(self) -> None:
        reports = self._reports
        if self._process and not self._process.offspring:  # A sitecustomize may have printed before.
            del reports[:-_LONGEST_HEAD]
            if reports.endswith(b"\0ready\n"):
                reports.clear()
                self._on_ready()
            return None
        if (start := reports.find(b"\n", 0, _LONGEST_HEAD) + 1) == 0:
            return self._distrust() if len(reports) >= _LONGEST_HEAD else None
        try:
            status, flags, value, error, *images = map(int, reports[:start].split())
        except ValueError:
            return self._distrust()
        sizes = value, error, *images
        if min(sizes) < 0 or max(value, error) > _MOST_TEXT or sum(images) > _MOST_IMAGES:
            return self._distrust()
        if len(reports) < start + sum(sizes):
            return None
        self._parts, self._flags = [], flags
        for size in sizes:
            self._parts.append(reports[start : (start := start + size)])
        reports.clear()
        return self._finish(status & 255)

    def _distrust(self) -> None:
        self._reports.clear()
        self._kill()

    def _signal(self, process: InterpreterProcess) -> None:
        procfs.send_signal(process.tree.pid, INTERRUPT)

    def _complete(self, result: Result, step: RunningStep, has_died: bool) -> None:
        assert isinstance(result, PythonResult)
        if has_died:
            how = f"was killed by signal {result.signal}" if result.signal else f"exited with {result.exit_code}"
            how = "did not heed the interrupt, and was killed" if step.interrupted_at else how
            result.error = f"Python {'ran out of memory' if result.oom_killed else how}. {_LOST}"
            return
        (value, error, *images), flags, self._parts = self._parts, self._flags, []
        result.value = value.decode(errors="replace") if flags & 1 else None
        result.error = error.decode(errors="replace") if flags & 2 else None
        result.truncated |= bool(flags & 4)
        if images:
            result.images = tuple(encode_data(bytes(image), "base64") for image in images)
        if flags & 8:
            self.noted(f"Some images are left out: a step returns at most 64, of {_MOST_IMAGES >> 20} MiB in all.")
        if step.interrupted_at and result.error is None:
            result.error = "KeyboardInterrupt"

    def _on_idle_death(self) -> str:
        return "Python ended after the last step, and its variables are lost. This step ran in a new one."
