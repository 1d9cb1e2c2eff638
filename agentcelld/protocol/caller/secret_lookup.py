"""Getting a secret's value from a command or from the desktop keyring. No message here quotes a value."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from agentcelld.common.paths import within
from agentcelld.protocol.caller.flags import flag_of
from agentcelld.protocol.caller.host_programs import HostPrograms, holds_home, work_trees, working_folder
from agentcelld.protocol.caller.places import config_folder
from agentcelld.protocol.caller.secret_sources import Source
from agentcelld.protocol.errors import InvalidPolicy, printable

_MOST_BYTES = 2**16
_SHELL_OPERATORS = {"|", "||", "&&", ";", "<", ">", "2>/dev/null", "2>&1"}
_ACCOUNT_ATTRIBUTES = ("username", "account")  # of Python's and Go's keyring libraries, and of Node's
_MOVE_IT = "Keep it outside the project and every writable grant."


class _Outcome(NamedTuple):
    status: int
    output: bytes
    complaint: str


def look_up(source: Source, policy: Mapping[str, Any]) -> str:
    programs = HostPrograms(policy)
    for profile in source.profiles:
        if top := programs.writable_top(profile) or project_of(profile):
            remedy = f"Give {flag_of(source.key)} yourself, or name a profile in {config_folder()} that has it."
            raise _error(source, f"it comes through {profile}, which a cell could have written in {top}", remedy)
    output = _from_command(source, programs) if source.key == "secret_command" else _from_keyring(source, programs)
    with suppress(UnicodeDecodeError):
        # `pass` and its like keep notes on the lines after the first.
        if (value := output.partition(b"\n")[0].decode("utf-8-sig").strip()) and value.isprintable():
            return value
    raise _error(source, "the first line is empty, or is not text", "Have it give the value on its first line.")


def project_of(profile: str) -> str | None:
    """A cell that rewrote a profile could have taken the grant out of it, so the policy alone does not tell."""
    real, here = os.path.realpath(profile), working_folder()
    if within(profile, config_folder()) or within(real, os.path.realpath(f"{__file__}/../../..")):
        return None
    return here if within(real, here) and not holds_home(here) else next(work_trees(real), None)


def _from_command(source: Source, programs: HostPrograms) -> bytes:
    try:
        words = [os.path.expanduser(word) for word in shlex.split(source.text)]
    except ValueError:
        raise _error(source, "the command has a quote that is not closed", "Close it.") from None
    if _SHELL_OPERATORS.intersection(words):
        raise _error(source, "no shell reads the command", "For a pipeline, write sh -c '...'.")
    program = _find(source, words[0], programs, "Install it, or give its whole path.")
    for path in filter(None, map(programs.named_in, words[1:])):
        raise _error(source, f"a cell could have written {path}", _MOVE_IT)
    status, output, complaint = _run(source, [program, *words[1:]], programs, may_prompt=True)
    if status:
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        remedy = "Run the command yourself from /, to see what it needs."
        raise _error(source, f"{printable(words[0])} {how}{complaint}", remedy)
    return output


def _from_keyring(source: Source, programs: HostPrograms) -> bytes:
    program = _find(source, "secret-tool", programs, "Install libsecret-tools or libsecret, or use `secret_command`.")
    service, _, account = source.text.rpartition("/")
    for attribute in _ACCOUNT_ATTRIBUTES:
        argv = [program, "lookup", "--", "service", service, attribute, account]
        status, output, complaint = _run(source, argv, programs, may_prompt=False)
        if not status:
            return output
        if complaint:
            remedy = "Run this in a desktop session whose keyring is unlocked, or use `secret_command`."
            raise _error(source, f"the keyring cannot be read{complaint}", remedy)
    store = shlex.join(["secret-tool", "store", "--label", source.name, "service", service, "username", account])
    raise _error(source, "the keyring has no such item, or stayed locked", f"Unlock it, or add the item: {store}")


def _find(source: Source, name: str, programs: HostPrograms, if_missing: str) -> str:
    found = [os.path.join(working_folder(), name)] if "/" in name else list(programs.candidates(name))
    if not found:
        raise _error(source, "its program is not on PATH", if_missing)
    if not (program := next(filter(programs.is_trusted, found), None)):
        raise _error(source, f"a cell could have written {found[0]}, or its interpreter", _MOVE_IT)
    return program


def _run(source: Source, argv: list[str], programs: HostPrograms, may_prompt: bool) -> _Outcome:
    """Run a program in /, where it finds no project's files. It gets the terminal, and never the cell's input."""
    with ExitStack() as stack:
        errors, terminal = stack.enter_context(open(os.memfd_create("errors"), "w+b")), None
        with suppress(OSError):
            terminal = stack.enter_context(open("/dev/tty", "r+b", buffering=0)) if may_prompt else None
        try:
            child = subprocess.Popen(
                argv,
                stdin=terminal or subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=terminal or errors,
                cwd="/",
                env=programs.environment(),
            )
        except OSError as error:
            raise _error(source, f"cannot run {argv[0]}: {error.strerror}", "Check its path and its mode.") from None
        with child:
            assert child.stdout
            if len(output := child.stdout.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                child.kill()
                raise _error(source, "the command printed more than 64 KiB", "Have it print only the value.")
        errors.seek(0)
        # A program that got as far as printing the value may have repeated it among its errors.
        lines = [] if output.strip() else errors.read(_MOST_BYTES).decode(errors="replace").strip().splitlines()
        return _Outcome(child.returncode, output, f": {printable(lines[-1][:200])}" if lines else "")


def _error(source: Source, cause: str, remedy: str) -> InvalidPolicy:
    return InvalidPolicy(f"`{source.key}` for {source.name}: {cause}", remedy)
