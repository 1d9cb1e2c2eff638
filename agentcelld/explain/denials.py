"""Turning what a cell attempted into one list of denials, with the likeliest cause of a failure first."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from agentcelld.common.paths import normalise, parents, within
from agentcelld.explain.hosts import rule_on_host, stays_in_cell
from agentcelld.explain.messages import calls_in_output, leads_in_argv, leads_in_output
from agentcelld.explain.paths import PathJudge
from agentcelld.explain.syscalls import BY_DEFAULT, KNOWN, rule_on_call
from agentcelld.plan.host import Host
from agentcelld.plan.plan import Plan
from agentcelld.plan.spec import PRIVATE
from agentcelld.plan.unenforceable import FOLDER_PREFIX
from agentcelld.protocol.errors import InvalidRequest, suggest
from agentcelld.protocol.messages import Attempt, Denial, Ruling
from agentcelld.protocol.policy import Policy, as_mount
from agentcelld.supervisor.attempts.probes import is_telemetry

_MOST_DENIALS, _MOST_PATHS = 256, 64
_CELL_FOLDER = re.compile(f"^.*/{FOLDER_PREFIX}[^/]*/c(?=/)")  # of the landlock tier, which the plan has no name for
_USES = {"look": "read", "absent": "read"}
_UNROUTED = Denial("an address", "it has no route; --explain shows which address it was", None)


class Explainer:
    """Its methods read the host's files, so they belong in a thread."""

    def __init__(self, policy: Policy, plan: Plan, host: Host, blind: bool = False) -> None:
        self._policy, self._plan, self._home, self._blind = policy, plan, plan.home, blind
        self._paths = PathJudge(policy, plan, host, self._home, blind)

    def why(self, subject: str) -> list[Ruling]:
        if subject.startswith("/") and "\0" not in subject:
            if not self._policy.is_landlock_tier:
                subject = self._place_of(subject)
            is_socket = os.path.exists(subject) and os.stat(subject).st_mode >> 12 == 0o14
            return [self._paths.rule(use, subject) for use in (["socket"] if is_socket else ["read", "write"])]
        if subject in KNOWN:
            return [rule_on_call(self._policy, self._plan, subject)]
        with suppress(ValueError):
            if "." in subject or ":" in subject:
                return [rule_on_host(self._policy, subject)]
        remedy = suggest(
            subject, sorted(KNOWN), "Give a path such as ./name, HOST:PORT, or a name from `man 2 syscalls`."
        )
        raise InvalidRequest(f"{subject[:200]!r} is no path, host or system call", remedy)

    def _place_of(self, path: str) -> str:
        """A host path that a grant shows elsewhere, as `--ro` does, is asked about at that place."""
        real, layout = os.path.realpath(path), self._plan.layout
        binds = map(as_mount, self._policy.bind + self._policy.bind_ro)
        in_place = {normalise(mount.src) for mount in binds if mount.dst is None}
        holding = [grant for grant in self._plan.requested if within(real, grant.src) and grant.dst not in in_place]
        if not holding or layout.host_path(layout.resolve(path)) == real:
            return path
        grant = max(holding, key=lambda grant: len(grant.src))
        return grant.dst + real[len(grant.src) :]

    def denials(self, attempts: list[Attempt], of_gate: Iterable[tuple[Denial, float]]) -> tuple[Denial, ...]:
        """What a command complained of comes first, then the latest, and last what programs often do without."""
        outputs = [one.target for one in attempts if one.kind == "output"]
        found = [(denial, at, False) for denial, at in of_gate]
        left = _MOST_PATHS
        for attempt in reversed(list(self._with_leads(attempts))):
            if (left or attempt.kind in ("call", "connect")) and (denial := self._denial(attempt)):
                found.append((denial, attempt.time, attempt.kind == "look"))
                left -= attempt.kind not in ("call", "connect")

        # A program that looks at each folder on its way to a file needs only the file.
        on_the_way = {folder for denial, _, _ in found if denial.target[:1] == "/" for folder in parents(denial.target)}
        found = [
            (denial, at, is_look) for denial, at, is_look in found if not (is_look and denial.target in on_the_way)
        ]

        def order(entry: tuple[Denial, float, bool]) -> tuple[bool, bool, float]:
            denial, at, is_look = entry
            name = os.path.basename(denial.target) if "/" in denial.target else denial.target.partition(":")[0]
            is_minor = is_look or (denial.kind == "connect" and is_telemetry(denial.target))
            return not any(name in output for output in outputs), is_minor, -at

        distinct: dict[tuple[str, ...], Denial] = {}
        for denial, _, _ in sorted(found, key=order):
            key = (denial.kind, denial.target, denial.reason)
            distinct[key] = (
                replace(first, program=first.program or denial.program) if (first := distinct.get(key)) else denial
            )
        return tuple(distinct.values())[:_MOST_DENIALS]

    def _with_leads(self, attempts: list[Attempt]) -> Iterator[Attempt]:
        """What has been seen is exact, so a lead adds only what nothing else has shown."""
        exact = [one for one in attempts if one.kind not in ("output", "argv")]
        seen = {one.target.rpartition(":")[0] if one.kind == "connect" else one.target for one in exact}
        for attempt in attempts:
            leads: Iterable[Attempt]
            if attempt.kind == "output":
                leads = chain(leads_in_output(attempt, self._home), calls_in_output(attempt, self._unseen_calls()))
            elif attempt.kind == "argv":
                leads = leads_in_argv(attempt.target.split("\0"), attempt.cwd, self._home)
            else:
                yield attempt
                continue
            for lead in leads:
                if lead.kind == "connect" and lead.target.startswith("127.0.0.1:"):
                    is_news = not self._policy.explain
                elif lead.kind == "connect":
                    is_news = self._policy.network == "none" and lead.target.rpartition(":")[0] not in seen
                else:
                    is_news = lead.target not in seen
                if is_news:
                    yield replace(lead, time=attempt.time)

    def _unseen_calls(self) -> list[str]:
        """The denied calls of which the monitor may have no record."""
        seen, policy = self._plan.spec.filters.tripping, self._policy
        names = (name for name in (*BY_DEFAULT, *policy.deny_syscall) if name not in seen)
        return [name for name in names if not rule_on_call(policy, self._plan, name).allowed]

    def _denial(self, attempt: Attempt) -> Denial | None:
        if attempt.kind == "connect" and not attempt.target:
            return _UNROUTED
        try:
            ruling = self._ruling(attempt)
        except (OSError, ValueError):  # The cell chose the text, and the host's files may change meanwhile.
            return None
        if ruling is None or ruling.allowed or not ruling.exists:
            return None
        return Denial(
            ruling.target, ruling.reason, ruling.allow, ruling.kind, ruling.credential, attempt.program or None
        )

    def _ruling(self, attempt: Attempt) -> Ruling | None:
        kind, target = attempt.kind, attempt.target
        if kind == "call":
            return rule_on_call(self._policy, self._plan, target, was_denied=True) if target in KNOWN else None
        if kind == "connect":
            return None if stays_in_cell(target, self._blind) else rule_on_host(self._policy, target)
        if kind == "program":
            return self._on_program(target)
        if self._policy.is_landlock_tier:
            target = _CELL_FOLDER.sub(PRIVATE, target)
        if not target.startswith("/") or (kind in _USES and self._is_walked_through(target)):
            return None
        return self._paths.rule(_USES.get(kind, kind), target)

    def _is_walked_through(self, path: str) -> bool:
        return not self._blind and self._paths.is_shared(self._paths.on_host(path))

    def _on_program(self, name: str) -> Ruling | None:
        if self._blind or self._policy.shows_toolchains or not self._policy.has_host_system:
            return None
        path = shutil.which(name, path=":".join(self._paths.user.folders("PATH")))
        if not path or self._paths.rule("read", path).allowed:
            return None
        return Ruling("read", path, False, "it is on your PATH, and not in the cell", "--toolchains")
