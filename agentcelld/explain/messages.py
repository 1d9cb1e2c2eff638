"""Finding the paths and hosts that a failed command complains of.

Watching every path is slow, but most programs name the one that they could not have. Such a name is only a lead, and
becomes a denial only if the plan really refuses it.
"""

import os
import re
from collections.abc import Iterator

from agentcelld.common.paths import normalise
from agentcelld.protocol.messages import Attempt, AttemptKind
from agentcelld.protocol.symptoms import MISSING, NO_SERVER, NOT_PERMITTED, READ_ONLY, UNRESOLVED
from agentcelld.supervisor.attempts.network import with_port
from agentcelld.supervisor.attempts.probes import is_noise

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_QUOTED = re.compile(r"""(?<!\w)[`']([^']+)'|"([^"]+)"|\u2018([^\u2019]+)\u2019""")
_BARE = re.compile(r"(?<![\w./:~-])(?:~|\.{1,2})?/[^\s'\"`:,;()<>\u2019]+")
_BEFORE_COLON = re.compile(r"(?:^|: |(?:open|create|to) )(/[^:]+|[^\s:]+)(?=: )")
_NO_PROGRAM = re.compile(r"(?:^|: )([\w.+-]+): (?:command )?not found")
_HOST = re.compile(
    r"(?:resolve host(?:name)?:?|ENOTFOUND|EAI_AGAIN|host=|host address) ?['\u2018]?([\w-]+(?:\.[\w-]+)+)"
)
_LOCAL_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|::1)[\]'\")]*(?::|,? port[ =]|, )(\d{1,5})\b")
_WRITING = re.compile(r"(?i)creat|writ|touch|mkdir|remov|sav(e|ing)|nonexistent")
_REMOVING = re.compile(r"(?i)remov|unlink|renam|move|delet")
_WORD, _CALLED = re.compile(r"(?<![\w.-])\w+(?![\w-]|\.\w)"), re.compile(r"(\w+)\(")
_WRAPPERS = {"umount": "umount2", "dmesg": "syslog", "klogctl": "syslog", "nsenter": "setns"}
_MOST_LINES = 32


def _last_lines(output: Attempt) -> list[str]:
    return _COLOURS.sub("", output.target).splitlines()[-_MOST_LINES:]


def calls_in_output(output: Attempt, denied: list[str]) -> Iterator[Attempt]:
    """Yield those of the `denied` calls that a complaint of EPERM names.

    A traceback has the call some lines before, and that of a script on the command line does not have it at all.
    """
    lines = _last_lines(output)
    for at, line in enumerate(lines):
        if any(symptom in line.lower() for symptom in NOT_PERMITTED):
            names = _WORD.findall(_BARE.sub("", _QUOTED.sub("", line)))
            names.append(os.path.basename(line.partition(": ")[0]))  # the program
            if line.startswith("PermissionError"):
                names += _CALLED.findall(" ".join([*lines[max(at - 2, 0) : at], output.command]))
            calls = {"io_uring_setup" if name.startswith("io_uring") else _WRAPPERS.get(name, name) for name in names}
            yield from (Attempt("call", name) for name in denied if name in calls)


def leads_in_output(output: Attempt, home: str) -> Iterator[Attempt]:
    cwd, context = output.cwd, output.command.replace("\0", " ") + "\n" + output.target  # It tells a name's port.
    for line in _last_lines(output):
        words = line.lower()
        if any(symptom in words for symptom in UNRESOLVED):
            yield from (Attempt("connect", with_port(host.lower(), context)) for host in _HOST.findall(line))
        if any(symptom in words for symptom in NO_SERVER):
            ports = _LOCAL_PORT.findall(line) or _LOCAL_PORT.findall(context)[:_MOST_LINES]
            yield from (Attempt("connect", f"127.0.0.1:{port}") for port in ports)
        yield from (Attempt("program", name) for name in _NO_PROGRAM.findall(line))
        is_read_only = any(symptom in words for symptom in READ_ONLY)
        if not (is_read_only or any(symptom in words for symptom in MISSING)):
            continue
        names = ["".join(groups) for groups in _QUOTED.findall(line)]
        names = names + _BEFORE_COLON.findall(line)[-1:] + _BARE.findall(_QUOTED.sub("", line))
        prose = _BARE.sub("", _QUOTED.sub("", line))
        kind: AttemptKind = "write" if is_read_only or _WRITING.search(prose) else "read"
        kind = "create" if kind == "write" and _REMOVING.search(prose) else kind
        if is_read_only and not line.startswith(tuple(names)):  # A relative name counts only where nothing else does.
            names = [name for name in names if "/" in name] or names[:1]
        else:
            names = [name for name in names if "/" in name or "denied" in words]
        yield from _attempts(
            kind, [name for name in names if not line.startswith(f"{name}: ") or line.count(": ") < 2], cwd, home
        )


def leads_in_argv(argv: list[str], cwd: str, home: str) -> Iterator[Attempt]:
    """For a command whose output went where nobody could read it. Only whole arguments count."""
    names = [word.partition("=")[2] if word.startswith("-") else word for word in argv]
    return _attempts("read", [name for name in names if name.startswith("/")], cwd, home)


def _attempts(kind: AttemptKind, names: list[str], cwd: str, home: str) -> Iterator[Attempt]:
    for name in dict.fromkeys(names):
        path = normalise(home + name[1:] if name.startswith("~/") else os.path.join(cwd, name))
        if "\0" not in path and not is_noise(path):
            yield Attempt(kind, path)
