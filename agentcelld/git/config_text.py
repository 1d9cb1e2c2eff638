"""The text of a git config file: where each setting stands in it, and editing it in place.

dulwich decodes the values. It keeps neither comments nor positions, and it ends some statements elsewhere than git
does, so the text is first cut into statements by git's grammar. What is written has one canonical form, which every
parser reads alike.
"""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from agentcelld.git.settings import Setting

Key = tuple[str, str, str]  # section, subsection and key

_BOM = b"\xef\xbb\xbf"
# Groups are atomic and not possessive, because Python before 3.11.5 matches possessive groups wrongly.
_STATEMENT = re.compile(
    rb"""[ \t\r\n]++ | [#;][^\n]*+
    | \[ (?P<section>[A-Za-z0-9.-]++) (?:[ \t\r]++ "(?P<subsection>(?>(?:[^"\\\n]|\\[^\n])*))")? \]
    | (?P<key>[A-Za-z][A-Za-z0-9-]*+)
      (?: [ \t]*+ = (?P<value>(?>(?: [ \t\r]*+ (?: [^"\\#; \t\r\n]++ | \\(?:[ntb"\\]|\r?\n|\Z)
                                                 | "(?>(?:[^"\\\n]|\\(?:[ntb"\\]|\r?\n))*)" ) )*))
          [ \t\r]*+ (?:[#;][^\n]*+)? (?:\n|\Z)
        | [ \t]*+ (?:\r?\n|\Z) )
    | (?P<fault>(?>(?:[^\n]*\\\r?\n)*) [^\n]*+)""",
    re.VERBOSE,
)
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\b": "\\b"})


class _Line(NamedTuple):
    setting: Setting
    start: int
    end: int  # of the value
    next_line: int
    header: tuple[int, int]  # where its section's header starts and ends


class ConfigText:
    def __init__(self, content: bytes) -> None:
        self.content = content
        self.is_sound = b"\0" not in content  # Git would cut a name or a value short there.
        found = list(self._statements())
        values = _decode([raw for _, raw in found])
        self._lines = [
            line._replace(setting=line.setting._replace(value=value))
            for (line, _), value in zip(found, values, strict=True)
        ]

    def _statements(self) -> Iterator[tuple[_Line, bytes]]:
        section, subsection, header = "", "", (0, 0)
        for found in _STATEMENT.finditer(self.content, len(_BOM) if self.content.startswith(_BOM) else 0):
            if found["section"]:
                (section, subsection), header = _section(found["section"], found["subsection"]), found.span()
            elif found["key"]:
                setting = Setting(section, subsection, found["key"].decode().lower(), "")
                stands_alone = found["value"] is None
                end = found.end("key" if stands_alone else "value")
                line = _Line(setting, found.start(), end, found.end(), header)
                yield line, b"true" if stands_alone else found["value"]
            elif found["fault"]:
                self.is_sound = False

    def settings(self) -> list[Setting]:
        return [line.setting for line in self._lines]

    def values(self) -> dict[Key, list[str]]:
        values: dict[Key, list[str]] = {}
        for line in self._lines:
            values.setdefault(line.setting[:3], []).append(line.setting.value)
        return values

    def edited(self, changes: Mapping[Key, list[str]]) -> bytes | None:
        """The text in which these keys have these values, or None if git would not read it so."""
        text = self if self.content.endswith(b"\n") or not self.content else ConfigText(self.content + b"\n")
        if text.content.endswith((b"\\\n", b"\\\r\n")):  # The last value would run on into what is added.
            text = ConfigText(text.content + b"\n")
        pieces, position = [], 0
        for start, end, new in sorted(text._edits(changes), key=lambda edit: edit[:2]):
            pieces += [text.content[position:start], new]
            position = end
        result = ConfigText(b"".join([*pieces, text.content[position:]]))
        wanted = {key: values for key, values in {**self.values(), **changes}.items() if values}
        return result.content if result.is_sound and result.values() == wanted else None

    def _edits(self, changes: Mapping[Key, list[str]]) -> Iterator[tuple[int, int, bytes]]:
        """Yield each range of the text that has to change, with what takes its place."""
        pending = {key: values[::-1] for key, values in changes.items()}
        last_of_section: dict[tuple[str, str], _Line] = {}
        headers_in_use = set()
        for line in self._lines:
            last_of_section[line.setting[:2]] = line
            if (values := pending.get(line.setting[:3])) == []:
                yield self._removal(line.start, line.end)
                continue
            headers_in_use.add(line.header)
            if values and (value := values.pop()) != line.setting.value:
                yield line.start, line.end, _assignment(line.setting.key, value)
        added: dict[tuple[str, str], list[bytes]] = {}
        for key, values in pending.items():
            for value in reversed(values):
                added.setdefault(key[:2], []).append(b"\t%b\n" % _assignment(key[2], value))
        for section in sorted(added, key=lambda section: section not in last_of_section):
            if last := last_of_section.get(section):
                headers_in_use.add(last.header)
                yield last.next_line, last.next_line, b"".join(added[section])
            else:
                yield len(self.content), len(self.content), b"".join([_header(*section), *added[section]])
        for start, end in {line.header for line in self._lines} - headers_in_use - {(0, 0)}:
            yield self._removal(start, end)

    def _removal(self, start: int, end: int) -> tuple[int, int, bytes]:
        """The edit that removes a statement, and its whole line unless something else stands there."""
        first, beyond = self.content.rfind(b"\n", 0, start) + 1, self.content.find(b"\n", end) + 1 or end
        alone = not self.content[first:start].strip() and not self.content[end:beyond].strip()
        return (first, beyond, b"") if alone else (start, end, b"")


def render(settings: Iterable[Setting]) -> bytes:
    """The text of a file that has these settings, in this order."""
    return b"".join(
        _header(*section) + b"".join(b"\t%b\n" % _assignment(one.key, one.value) for one in group)
        for section, group in groupby(settings, key=lambda one: (one.section, one.subsection))
    )


def _section(name: bytes, quoted: bytes | None) -> tuple[str, str]:
    whole = name.lower() + (b"" if quoted is None else b"." + re.sub(rb"\\(.)", rb"\1", quoted).replace(b"\0", b""))
    section, dot, subsection = os.fsdecode(whole).partition(".")
    return (section if subsection else section + dot), subsection  # `[core ""]` is not `[core]`.


def _decode(raw_values: list[bytes]) -> list[str]:
    if not raw_values:
        return []
    from dulwich.config import ConfigFile

    joined = (re.sub(rb"(\\[^\r\n])|\\(?:\r?\n|\Z)", rb"\1", raw) if b"\\" in raw else raw for raw in raw_values)
    text = b"[a]\n" + b"".join(b"b=%b\n" % raw for raw in joined)
    values = ConfigFile.from_file(io.BytesIO(text), expand_includes=False).get_multivar((b"a",), b"b")
    return [os.fsdecode(value.partition(b"\0")[0]) for value in values]


def _header(section: str, subsection: str) -> bytes:
    quoted = subsection.replace("\\", "\\\\").replace('"', '\\"')
    return os.fsencode(f'[{section} "{quoted}"]\n' if subsection else f"[{section}]\n")


def _assignment(key: str, value: str) -> bytes:
    is_plain = re.fullmatch(r"[\w@%+=:,./*^~-]+( [\w@%+=:,./*^~-]+)*", value, re.ASCII)
    return os.fsencode(f"{key} = {value}" if is_plain else f'{key} = "{value.translate(_ESCAPES)}"')
