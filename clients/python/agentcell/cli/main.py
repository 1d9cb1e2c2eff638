"""Choosing a command. Each lives in a module that is imported only when it is needed."""

from __future__ import annotations

import os
import sys

from agentcell.cli.commands import COMMANDS, find_command
from agentcell.cli.output import exit_with
from agentcelld.protocol.caller import flags
from agentcelld.protocol.errors import InvalidRequest, suggest


def main() -> None:
    _fill_closed_stdio()
    exit_with(lambda: _dispatch(sys.argv[1:]))


def _fill_closed_stdio() -> None:
    """Open /dev/null on any of 0, 1 and 2 that is closed. Otherwise a socket could get it, and reach the command."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _dispatch(argv: list[str]) -> int:
    name, *rest = argv or ["--help"]
    if name == "help" and rest:
        name, rest = rest[0], [*rest[1:2], "--help"]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        from agentcelld.protocol.version import VERSION

        print(f"agentcell {VERSION}")
        return 0
    if name == "__complete":
        from agentcell.cli.completion import complete

        return complete(rest)
    if name not in COMMANDS:
        raise InvalidRequest(f"unknown command {name!r}", suggest(name, list(COMMANDS), "--help lists them."))
    name, command, rest = find_command(name, rest)
    parsed = flags.parse(rest, command.options, policy=command.policy, most_words=command.words[1])
    if parsed.wants_help:
        usage = f"agentcell {name} {command.usage}"
        print(flags.help_text(usage, command.summary, command.options, command.policy, command.examples))
        return 0
    if "[-- " not in command.usage and "CMD" not in command.usage:
        parsed.words += parsed.command or []
        if not command.words[0] <= len(parsed.words) <= command.words[1]:
            raise InvalidRequest(f"wrong arguments for {name}", f"Usage: agentcell {name} {command.usage}")
    module, function = command.handler.split(".")
    return int(getattr(__import__(f"agentcell.cli.{module}", fromlist=["_"]), function)(parsed))


def _overview() -> str:
    rows = "\n".join(f"  {name:<12}{command.headline}" for name, command in COMMANDS.items())
    return f"""\
usage: agentcell COMMAND [--help]

Run commands in cells: sandboxes that need no root, no image and no container runtime.

commands:
{rows}

exit status: the command's own; 128+N for signal N; 124 timeout; 125 AgentCell failed or refused;
126 not executable; 127 not found

examples:
  agentcell run --workspace . -- make test
  agentcell help run"""
