"""The denied calls that a cell traps, because a filter alone can neither judge nor report them.

LeakSanitizer's `ptrace` is harmless, which only the monitor can tell. The other calls stay denied, and the monitor
remembers them, to name the remedy if the command then fails. Ordinary programs seldom make these calls. So a cell that
traps nothing else gets no supervisor until one comes: the listener of its base filter stands by for that.
"""

import errno

from agentcelld.kernel import process, ptrace
from agentcelld.kernel.bpf_assembler import ALLOW, ANY_BIT, NOTIFY, If, Verdict, fail_with, one_of
from agentcelld.plan.compat_calls import Verdicts

NEW_LISTENER = 8  # a flag of `seccomp`


def assisted_calls(ruled: frozenset[str], kills: bool) -> frozenset[str]:
    """Return their names. `ruled` are the calls that the policy itself allows or denies."""
    # With on_trip=kill, only the kernel can send a SIGSYS that no handler catches.
    return frozenset(["ptrace", "x32", *["unshare", "clone"] * (not kills)]) - ruled


def trap(names: frozenset[str], listening: Verdicts, others: list[Verdicts]) -> None:
    """Change a cell's filters so that these calls reach the listener. A denial by any of the `others` would win."""
    for name in names:
        listening[name] = _assisted_forms(name, NOTIFY, listening.get(name, ALLOW))
        for other in others:
            if name in other or name == "x32":
                other[name] = _assisted_forms(name, ALLOW, other.get(name, ALLOW))


def trap_denied(verdicts: Verdicts, base: Verdicts, listening: Verdicts) -> frozenset[str]:
    """Have the listener answer these denied calls, and return their names.

    Of two filters that trap a call, the newer one's listener gets it. So the base filter traps them too. Where it has
    no listener, the monitor's own thread gets ENOSYS, and is denied them as before.
    """
    names = frozenset(name for name in verdicts if base.get(name) != fail_with(errno.ENOSYS))
    for name in names:
        listening[name] = verdicts[name]
        if name in base:
            base[name] = verdicts[name]
    return names


def _assisted_forms(name: str, then: int, otherwise: Verdict) -> Verdict:
    if name == "x32" or then == otherwise:
        return then
    if name == "ptrace":
        return one_of(0, list(ptrace.LEAK_CHECK_REQUESTS), then, otherwise)
    return If(0, ANY_BIT, process.NEWUSER, then, otherwise)  # Without privileges, every sandbox starts with this.
