"""What each instruction in a stage means."""

import posixpath
import re
import shlex
from collections.abc import Mapping
from typing import Any

from e2b_dockerfile_utils import DockerfileHeredoc, ShellLex, chomp_heredoc_content, parse_heredoc
from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from agentcell._build.dockerfile import check_local, flags_of
from agentcell._build.steps import Copy, Run, Settings
from agentcelld.protocol.copy_rules import changed_mode
from agentcelld.protocol.errors import InvalidRequest

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LONGEST_VALUE = 2**17  # as for one argument of a program
_PORTS = re.compile(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?")


def expand(word: str, variables: Mapping[str, str], escape: str, *, keep_quotes: bool = False) -> str:
    lexer = ShellLex(escape, skip_process_quotes=keep_quotes, env=variables, skip_unset_env=False)
    if len(expanded := lexer.process_word(word)) > max(len(word), _LONGEST_VALUE) + _LONGEST_VALUE * keep_quotes:
        raise InvalidRequest(f"a value expands to more than {_LONGEST_VALUE >> 10} KiB", "Put it in a file.")
    return expanded


class Scope:
    """A stage's settings and ARGs as its instructions change them. `offered` are values for ARGs with no default."""

    def __init__(
        self,
        config: dict[str, Any],
        arguments: Mapping[str, str],
        escape: str,
        given: Mapping[str, str],
        offered: Mapping[str, str],
    ) -> None:
        self._settings: Settings = dict(config.get("config") or {})
        self._author = {"author": config["author"]} if config.get("author") else {}
        self._env = dict(pair.partition("=")[::2] for pair in self._settings.get("Env") or ())
        self._env.setdefault("PATH", _PATH)
        self.arguments, self._escape, self._given, self._offered = dict(arguments), escape, given, offered
        self._has_own_command = False

    @property
    def config(self) -> dict[str, Any]:
        return self._author | {"config": self._settings | {"Env": [f"{k}={v}" for k, v in self._env.items()]}}

    def expand(self, word: str) -> str:
        return expand(word, self._env | self.arguments, self._escape)

    def apply(self, instruction: Instruction) -> Run | Copy | None:
        """Return what it does to the image's files."""
        words, settings = instruction.args, self._settings
        match instruction.name:
            case "RUN":
                return self._run(instruction)
            case "COPY" | "ADD":
                return self._copy(instruction)
            case "WORKDIR":
                folder = settings["WorkingDir"] = self._absolute(self.expand(words[0]))
                return Copy(folder, chown=settings.get("User") or "", makes_folder=True)
            case "ARG":
                for word in words:
                    self._declare(word)
            case "ENV":
                self._env |= (pairs := self._pairs(words))
                self.arguments = {name: value for name, value in self.arguments.items() if name not in pairs}
            case "LABEL":
                settings["Labels"] = (settings.get("Labels") or {}) | self._pairs(words)
            case "USER":
                settings["User"] = self.expand(words[0])
            case "SHELL":
                settings["Shell"] = words
            case "CMD":
                settings["Cmd"], self._has_own_command = self._argv(instruction), True
            case "ENTRYPOINT":
                settings["Entrypoint"] = self._argv(instruction)
                settings["Cmd"] = settings["Cmd"] if self._has_own_command else None
            case "EXPOSE":
                ports = (port for word in words for one in self.expand(word).split() for port in _ports(one))
                settings["ExposedPorts"] = (settings.get("ExposedPorts") or {}) | {port: {} for port in ports}
            case "MAINTAINER":
                self._author = {"author": words[0]}
            case name:
                raise InvalidRequest(f"{name} is not supported", "Remove it.")
        return None

    def _declare(self, word: str) -> None:
        name, has_default, default = word.partition("=")
        if not (name := self.expand(name)):
            raise InvalidRequest("an ARG has no name", "Write ARG NAME or ARG NAME=DEFAULT.")
        value = self._given.get(name, self.expand(default) if has_default else self._offered.get(name))
        if value is not None:
            self.arguments[name] = value

    def _pairs(self, words: list[str]) -> dict[str, str]:
        """All are expanded before any is set."""
        pairs = {self.expand(name): self.expand(value) for name, value in zip(words[::3], words[1::3], strict=True)}
        if "" in pairs:
            raise InvalidRequest("a name is empty", "Write NAME=VALUE.")
        return pairs

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join("/", self._settings.get("WorkingDir") or "", path)).lstrip("/")

    def _in_shell(self, line: str) -> list[str]:
        return [*(self._settings.get("Shell") or ("/bin/sh", "-c")), line]

    def _argv(self, instruction: Instruction) -> list[str]:
        return instruction.args if instruction.json or not instruction.args else self._in_shell(instruction.args[0])

    def _run(self, instruction: Instruction) -> Run:
        arguments = dict(self.arguments)
        if not (documents := instruction.heredocs):
            return Run(self._argv(instruction), arguments)
        line = instruction.args[0]
        if len(documents) > 1 or not parse_heredoc(line):  # The shell reads them itself.
            return Run(self._in_shell(line + "".join(f"\n{one.content}{one.name}" for one in documents)), arguments)
        if not (text := _text_of(documents[0])).startswith("#!"):
            return Run(self._in_shell(text), arguments)
        if not (interpreter := text[2:].partition("\n")[0].strip().split(None, 1)):
            raise InvalidRequest("the here-document's #! names no program", "Name one, or remove that line.")
        return Run(interpreter, arguments, text)

    def _copy(self, instruction: Instruction) -> Copy:
        *words, last = _joining_markers(instruction.args)
        if not instruction.json and parse_heredoc(last):
            raise InvalidRequest("a here-document cannot be the destination", "End the line with a path.")
        given, flags = self.expand(last), flags_of(instruction)
        is_folder = posixpath.basename(given) in ("", ".")
        copy = Copy(self._absolute(given).rstrip("/") + "/" * is_folder or "/", extracts=instruction.name == "ADD")
        copy.chown, copy.chmod = self.expand(flags.get("chown", "")), self.expand(flags.get("chmod", ""))
        changed_mode(copy.chmod or "0", 0, False)
        copy.sources = [self.expand(word) for word in words if instruction.json or not parse_heredoc(word)]
        for source in copy.sources if copy.extracts else ():
            check_local(source)
        for document in instruction.heredocs:
            text = _text_of(document)
            text = expand(text, self._env | self.arguments, "\\", keep_quotes=True) if document.expand else text
            copy.documents.append((posixpath.basename(document.name), text))
        if copy.documents and "from" in flags:
            raise InvalidRequest("COPY has both --from and a here-document", "Make two steps of it.")
        return copy


def _joining_markers(words: list[str]) -> list[str]:
    """There may be a space between << and a here-document's name."""
    joined: list[str] = []
    for word in words:
        joined.append(joined.pop() + word if joined and joined[-1] in ("<<", "<<-") else word)
    return joined


def _text_of(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content


def _ports(word: str) -> list[str]:
    if not (match := _PORTS.fullmatch(word.lower())) or not int(match[1]) <= (last := int(match[2] or match[1])) < 2**16:
        raise InvalidRequest(f"{shlex.quote(word)} is no port", "Write it as 80, 53/udp or 8000-8010.")
    return [f"{port}/{match[3] or 'tcp'}" for port in range(int(match[1]), last + 1)]
