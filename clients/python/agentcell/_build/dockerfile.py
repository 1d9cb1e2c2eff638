"""Reading a Dockerfile into stages, and refusing all in it that a build here would not honour."""

import os
import re
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction as Instruction
from e2b_dockerfile_utils import DockerfileSyntaxError, parse_dockerfile_ast

from agentcell._build.errors import at_line
from agentcelld.protocol.errors import InvalidRequest, NotFound, Unsupported

LARGEST = 2**20

_FLAGS = {"FROM": ("platform",), "COPY": ("from", "chown", "chmod", "link"), "ADD": ("chown", "chmod", "link")}
_REFUSED = {
    "VOLUME": "Remove it. The whole root of a cell is writable.",
    "HEALTHCHECK": "Remove it, and run the check as a command.",
    "STOPSIGNAL": "Remove it. A cell's end kills all its processes.",
    "ONBUILD": "Put the instruction in the Dockerfile that builds on this image.",
}
_INSTEAD = {
    "mount": "Remove it. COPY the files, or grant them to the build with --bind-ro or --secret.",
    "network": "Remove it. The build's policy, such as --egress, holds for every RUN.",
}
_REMOTE = re.compile(r"""["']?(?:(?:https?|git|ssh)://|git@)""")
_SYNTAX = re.compile(r"\s*#\s*syntax\s*=\s*(\S+)", re.IGNORECASE)
_DIRECTIVE = re.compile(r"\s*#\s*(?:syntax|escape|check)\s*=", re.IGNORECASE)
_DOCKERS_SYNTAX = re.compile(r"(?:[^/]+/)?docker/dockerfile(?:-upstream)?(?:[:@].*)?")


@dataclass
class Stage:
    start: Instruction  # its FROM
    name: str
    body: list[Instruction] = field(default_factory=list)


@dataclass
class Dockerfile:
    name: str  # for messages
    escape: str
    arguments: list[Instruction] = field(default_factory=list)  # the ARGs before the first FROM
    stages: list[Stage] = field(default_factory=list)


def read_text(path: str) -> str:
    """Here-documents lose their carriage returns too, which a shell would take for a part of each line."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}", "Check the path. --file names a Dockerfile.") from None
    if len(data) > LARGEST:
        raise InvalidRequest(f"{path} is larger than {LARGEST >> 20} MiB", "Move its data into files, and COPY those.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "surrogateescape")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidRequest(f"{path} is not text", "Save it as UTF-8.")
    return text.replace("\r\n", "\n")


def parse(path: str) -> Dockerfile:
    text, name = read_text(path), os.path.basename(path)
    try:
        tree = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        raise InvalidRequest(f"{name}:{error.line}: {str(error).partition(': ')[2][:200]}", "Correct it.") from None
    except RecursionError:
        raise InvalidRequest(f"{name} has lists or variables that are nested too deeply", "Correct it.") from None
    _check_syntax(name, text)
    file = Dockerfile(name, tree.escape_token)
    for instruction in tree.instructions:
        with at_line(name, instruction.start_line):
            _check(instruction)
            if instruction.name == "FROM":
                file.stages.append(Stage(instruction, _stage_name(instruction, file.stages)))
            elif file.stages:
                file.stages[-1].body.append(instruction)
            elif instruction.name == "ARG":
                file.arguments.append(instruction)
            else:
                raise InvalidRequest(f"{instruction.name} comes before any FROM", "Only ARG may.")
    if not file.stages:
        raise InvalidRequest(f"{name} has no FROM", "Begin it with FROM IMAGE, or FROM scratch.")
    return file


def flags_of(instruction: Instruction) -> dict[str, str]:
    return dict(flag.removeprefix("--").partition("=")[::2] for flag in instruction.flags)


def check_local(source: str) -> None:
    if _REMOTE.match(source):
        remedy = "Fetch it in a RUN, and allow its host with --egress."
        raise Unsupported("ADD of a URL or a git repository is not supported", remedy)


def _check_syntax(name: str, text: str) -> None:
    for number, line in enumerate(text.split("\n", 3)[:3], 1):
        if not _DIRECTIVE.match(line):
            return
        if (syntax := _SYNTAX.match(line)) and not _DOCKERS_SYNTAX.fullmatch(syntax[1]):
            raise Unsupported(f"{name}:{number}: the syntax {syntax[1]} is not supported", "Use Docker's own.")


def _check(instruction: Instruction) -> None:
    name, flags = instruction.name, flags_of(instruction)
    if name in _REFUSED:
        raise Unsupported(f"{name} is not supported", _REFUSED[name])
    for flag, value in flags.items():
        if flag not in _FLAGS.get(name, ()):
            raise Unsupported(f"{name} --{flag} is not supported", _INSTEAD.get(flag, "Remove it."))
        if not value and flag != "link":
            raise InvalidRequest(f"{name} --{flag} has no value", f"Write --{flag}=VALUE.")
    if len(flags) < len(instruction.flags):
        raise InvalidRequest(f"{name} has a flag twice", "Keep one.")
    least = 2 if name in ("COPY", "ADD") else 0 if name in ("CMD", "ENTRYPOINT") else 1
    if len(instruction.args) < least:
        raise InvalidRequest(f"{name} needs {'a source and a destination' if least == 2 else 'an argument'}", "Add it.")
    if name == "SHELL" and not instruction.json:
        raise InvalidRequest("SHELL takes a JSON list", 'Write it as SHELL ["/bin/bash", "-c"].')
    for source in instruction.args[:-1] if name == "ADD" else ():
        check_local(source)


def _stage_name(instruction: Instruction, earlier: list[Stage]) -> str:
    _, *rest = (word.lower() for word in instruction.args)
    if not rest:
        return ""
    if len(rest) != 2 or rest[0] != "as" or not re.fullmatch(r"[a-z][a-z0-9_.-]*", rest[1]):
        raise InvalidRequest("this FROM is malformed", "Write FROM IMAGE [AS NAME], where NAME starts with a letter.")
    if any(stage.name == rest[1] for stage in earlier):
        raise InvalidRequest(f"two stages are named {rest[1]}", "Rename one.")
    return rest[1]
