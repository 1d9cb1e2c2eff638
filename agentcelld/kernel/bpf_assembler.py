"""An assembler from decision trees to the classic BPF that seccomp runs."""

import errno
import struct
from dataclasses import dataclass

from agentcelld.kernel.bpf import ALLOW, ANY_BIT, ARCHITECTURES, AT_LEAST, EQUALS, JUMP, KILL, LOAD, NOTIFY, RETURN
from agentcelld.kernel.compat import COMPAT, X32

__all__ = ["ALLOW", "ANY_BIT", "AT_LEAST", "EQUALS", "KILL", "NOTIFY"]

_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_MOST_IN_A_LIST = 16
_LONGEST_BRANCH = 253  # which leaves room for the jumps that bring its two targets near


@dataclass(frozen=True)
class If:
    """A test of an argument's low 32 bits, which are all that the kernel reads of an int."""

    argument: int
    test: int
    value: int
    then: "Verdict"
    otherwise: "Verdict" = ALLOW


@dataclass(frozen=True)
class Each:
    """Allow if each of these arguments is one of these values."""

    arguments: tuple[int, ...]
    values: tuple[int, ...]
    otherwise: int


Verdict = int | If | Each


def fail_with(code: int) -> int:
    return 0x00050000 | code


_NO_SUCH_CALL = fail_with(errno.ENOSYS)


def one_of(argument: int, values: list[int], then: Verdict, otherwise: Verdict = ALLOW) -> Verdict:
    for value in reversed(values):
        otherwise = If(argument, EQUALS, value, then, otherwise)
    return otherwise


def assemble(
    machine: str,
    verdicts: dict[int, Verdict],
    default: int = _NO_SUCH_CALL,
    compat: dict[int, Verdict] | None = None,
    x32: Verdict | None = None,
) -> bytes:
    """A binary search over call numbers, and another over those of the machine's 32-bit ABI.

    A number with no verdict gets `default`, which also covers calls newer than the table. Without `compat`, a 32-bit
    call kills: its numbers mean other things, so nothing it does could work.
    """
    program, spans = _Program(), _spans(verdicts, default)
    if machine == "x86_64" and x32 is not None and x32 != default:
        spans += [(X32.start, x32), (X32.stop, default)]
    rest = program.decide(KILL)
    if compat:
        # On loading a filter, the kernel follows it for each number until it reads an argument. This ends that early.
        search = program.load(_ARGUMENTS_AT, program.load(_NUMBER_AT, program.search(_spans(compat, default))))
        rest = program.branch(EQUALS, ARCHITECTURES[COMPAT[machine]], search, rest)
    rest = program.branch(EQUALS, ARCHITECTURES[machine], program.load(_NUMBER_AT, program.search(spans)), rest)
    program.load(_ARCHITECTURE_AT, rest)
    return b"".join(struct.pack("<HBBI", *line) for line in reversed(program.lines))


def _spans(verdicts: dict[int, Verdict] | None, default: int) -> list[tuple[int, Verdict]]:
    """Return the first number and the verdict of each run of numbers that have the same verdict."""
    spans: list[tuple[int, Verdict]] = []
    verdicts = verdicts or {}
    for number in sorted({0, *verdicts, *(number + 1 for number in verdicts)}):
        verdict = verdicts.get(number, default)
        if not spans or spans[-1][1] != verdict:
            spans.append((number, verdict))
    return spans


class _Program:
    """It is written from its end, since every jump goes forward. A label is an index into `lines`.

    Loading a filter takes time in proportion to its length, so calls that have the same verdict share its code.
    """

    def __init__(self) -> None:
        self.lines: list[tuple[int, int, int, int]] = []
        self._labels: dict[tuple[Verdict, bool], int] = {}
        self._nearest: dict[int, int] = {}  # for a label, the last line that stands in for it

    def search(self, spans: list[tuple[int, Verdict]]) -> int:
        """A short list is gone through in order. That takes fewer jumps than a tree, and so loads faster."""
        if len(spans) > _MOST_IN_A_LIST:
            middle = len(spans) // 2
            return self.branch(AT_LEAST, spans[middle][0], self.search(spans[middle:]), self.search(spans[:middle]))
        tests, left = [], list(spans)
        while len(left) > 1:
            start, verdict = left.pop()
            if len(left) > 1 and left[-1][0] == start - 1 and left[-2][1] == verdict:  # one exception in a run
                start, verdict = left.pop()
                tests.append((EQUALS, start, self.decide(verdict)))
            else:
                tests.append((AT_LEAST, start, self.decide(verdict)))
        rest = self.decide(left[0][1])
        for test, number, then in reversed(tests):
            rest = self.branch(test, number, then, rest)
        return rest

    def decide(self, verdict: Verdict, loaded: int | None = None) -> int:
        key = (verdict, isinstance(verdict, If) and verdict.argument == loaded)
        if key not in self._labels:
            self._labels[key] = self._write(*key)
        return self._labels[key]

    def load(self, offset: int, then: int) -> int:
        if then != len(self.lines) - 1:
            self._add(JUMP, 0, 0, self._distance(then))
        return self._add(LOAD, 0, 0, offset)

    def branch(self, test: int, value: int, then: int, otherwise: int) -> int:
        then, otherwise = self._near(then), self._near(otherwise)
        return self._add(test, self._distance(then), self._distance(otherwise), value)

    def _write(self, verdict: Verdict, is_loaded: bool) -> int:
        if isinstance(verdict, int):
            return self._add(RETURN, 0, 0, verdict)
        if isinstance(verdict, Each):
            chain: Verdict = ALLOW
            for argument in reversed(verdict.arguments):
                chain = one_of(argument, list(verdict.values), chain, verdict.otherwise)
            return self.decide(chain)
        then, otherwise = (self.decide(part, verdict.argument) for part in (verdict.then, verdict.otherwise))
        test = self.branch(verdict.test, verdict.value, then, otherwise)
        return test if is_loaded else self.load(_ARGUMENTS_AT + 8 * verdict.argument, test)

    def _near(self, label: int) -> int:
        if self._distance(self._nearest.get(label, label)) > _LONGEST_BRANCH:
            line = self.lines[label]
            self._nearest[label] = self._add(*line if line[0] == RETURN else (JUMP, 0, 0, self._distance(label)))
        return self._nearest.get(label, label)

    def _distance(self, label: int) -> int:
        return len(self.lines) - 1 - label

    def _add(self, code: int, then: int, otherwise: int, value: int) -> int:
        self.lines.append((code, then, otherwise, value))
        return len(self.lines) - 1
