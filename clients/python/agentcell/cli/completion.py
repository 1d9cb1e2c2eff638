"""Tab completion. `agentcell completion SHELL` prints a stub, which calls `agentcell __complete WORD...` at each Tab.

The words run from the subcommand to the cursor. The answer's first line says what the shell should add by its own
means: `nothing`, `files`, `folders`, `programs`, or `command N` when a command line of its own begins after N words.
Each further line is a candidate, with a description after a tab if it has one. The shell picks those that match.
"""

import os
import re
from importlib.resources import files

from agentcell.cli.commands import COMMANDS, Command, find_command
from agentcell.cli.daemon import call, running_daemon
from agentcelld.protocol.caller import flags
from agentcelld.protocol.caller.key_table import CHOICES, KEYS
from agentcelld.protocol.errors import Error, InvalidRequest, printable, suggest

Answer = tuple[str, list[str]]

_SHELLS = ["bash", "zsh", "fish"]
_NOTHING: Answer = ("nothing", [])
_CURSOR = "\0"  # It stands for the word at the cursor, since no real argument can contain it.
_BY_PLACEHOLDER: dict[str, Answer] = {
    "DIR": ("folders", []),
    "PROGRAM": ("programs", []),
    "SHELL": ("nothing", _SHELLS),
    "VERB": ("nothing", ["ls", "diff", "commit", "undo", "abort", "export", "import"]),
    "TASK": ("nothing", ["pull", "import", "build", "export", "ls", "tag", "rm", "prune"]),
    "ACTION": ("nothing", ["ls", "deny", "allow", "reset"]),
    **dict.fromkeys(("PATH", "FILE", "GLOB", "ARCHIVE", "SRC", "DST"), ("files", [])),
}


def completion(parsed: flags.Arguments) -> int:
    if (shell := parsed.words[0]) not in _SHELLS:
        remedy = suggest(shell, _SHELLS, "Name bash, zsh or fish.")
        raise InvalidRequest(f"there is no completion for {shell!r}", remedy)
    print(files(__package__).joinpath(f"stubs/agentcell.{shell}").read_text(), end="")
    return 0


def complete(words: list[str]) -> int:
    *before, current = words or [""]
    try:
        action, candidates = _answer(before, current)
    except Error:  # The line is already wrong, or the daemon did not answer. A message would garble the prompt.
        action, candidates = _NOTHING
    print(action, *("\t".join(map(printable, line.split("\t"))) for line in candidates), sep="\n")
    return 0


def _answer(before: list[str], current: str) -> Answer:
    if not before and current.startswith("-"):
        return "nothing", ["--help\tlist the commands", "--version\tprint the version"]
    if before in ([], ["help"]):
        commands = [f"{name}\t{command.headline}" for name, command in COMMANDS.items()]
        return "nothing", commands if before else [*commands, "help\tShow a command's help"]
    name, *rest = before
    if name not in COMMANDS:
        return _NOTHING
    name, command, rest = find_command(name, rest)
    options = {**KEYS, **command.options} if command.policy else command.options
    flag, equals, value = current.partition("=")
    is_joined = flag.startswith("--") and bool(equals)
    # The real parser says what a word at the cursor would be: a flag's value, an argument, or part of a command.
    words = [*rest, f"{flag}={_CURSOR}" if is_joined else _CURSOR]
    parsed = flags.parse(words, command.options, policy=command.policy, most_words=command.words[1])
    for option, given in (parsed.options | parsed.policy).items():
        if _CURSOR in (given if isinstance(given, list) else [given]):
            return _flag_value(option, options[option][1], value if is_joined else current)
    if current.startswith("-") and "--" not in rest and len(parsed.command or ()) <= 1:
        return "nothing", _flags(options)
    if parsed.command and "CMD" in command.usage:
        return f"command {len(before) + 1 - len(parsed.command)}", []
    return _argument(command, options, len(parsed.words) + len(parsed.command or ()) - 1, current)


def _flags(options: dict[str, tuple[str, str, str]]) -> list[str]:
    found = ["--help\tshow the help"]
    for option, (form, _, text) in options.items():
        found.append(f"{flags.flag_of(option)}\t{text}")
        if form == "switch" and (opposite := flags.flag_of(f"no_{option}")) in text:
            found.append(f"{opposite}\tthe opposite of {flags.flag_of(option)}")
    return found


def _flag_value(option: str, placeholder: str, current: str) -> Answer:
    if option in CHOICES:
        return "nothing", list(CHOICES[option])
    if option == "profile":
        from agentcelld.protocol.caller.profiles import profile_names

        return ("files", []) if "/" in current else ("nothing", profile_names())
    if option == "image":
        return ("files", []) if current.startswith((".", "/", "~")) else ("nothing", _image_names())
    if option == "only":
        from agentcelld.protocol.caller.event_format import KINDS

        return "nothing", KINDS
    if option == "env":
        return "nothing", list(os.environ)
    if option == "cwd":  # It is a folder of the cell's, which the shell cannot list.
        return _NOTHING
    if placeholder == "PROGRAM" and "/" in current:
        return "files", []
    return _BY_PLACEHOLDER.get(re.split(r"\W", placeholder)[0], _NOTHING)


def _image_names() -> list[str]:
    connection = running_daemon()
    return [name for image in call(connection, "image.list") for name in image["names"]] if connection else []


def _argument(command: Command, options: dict[str, tuple[str, str, str]], index: int, current: str) -> Answer:
    """The usage line names the arguments: they are its placeholders that follow no flag. The last one may repeat."""
    with_value = {flags.flag_of(name) for name, row in options.items() if row[0] != "switch"}
    words = command.usage.split()
    placeholders = [
        word
        for previous, word in zip(["", *words], words, strict=False)
        if word.isupper() and "CMD" not in word and previous.lstrip("[(") not in with_value
    ]
    if not placeholders or index >= command.words[1]:
        return _NOTHING
    names = re.findall("[A-Z]+", placeholders[min(index, len(placeholders) - 1)])
    action, candidates = next((_BY_PLACEHOLDER[name] for name in names if name in _BY_PLACEHOLDER), _NOTHING)
    if "IMAGE" in names:
        return action, _image_names()
    if "NAME" in names and ":" not in current and (connection := running_daemon()):
        return action, [cell["name"] + ":" * (action == "files") for cell in call(connection, "cell.list")]
    return action, candidates
