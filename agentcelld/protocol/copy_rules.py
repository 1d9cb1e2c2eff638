"""What the sources of a Dockerfile's COPY name, and what its `--chmod` means.

The client applies these rules to a build's context, and the daemon to an image. A path is relative to the top of its
tree, which is "". Links are followed as if that top were the root, so none leads out.
"""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Protocol

from agentcelld.protocol.errors import InvalidRequest, NotFound

_MOST_LINKS = 40
_WILDCARD = re.compile(r"[*?[]")
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=][rwxXst]*)+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


class Tree(Protocol):
    """No path that it is asked about leads through a link."""

    def kind(self, path: str) -> int:
        """As from `stat.S_IFMT`, or zero if nothing is there."""

    def target(self, path: str) -> str: ...

    def names(self, path: str) -> Iterable[str]: ...


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def resolve(tree: Tree, path: str) -> str:
    """Follow every link in a path. It does not have to exist."""
    place, pending, links = "", path.split("/")[::-1], 0
    while pending:
        if (name := pending.pop()) in ("", ".", ".."):
            place = posixpath.dirname(place) if name == ".." else place
        elif tree.kind(inner := join(place, name)) != stat.S_IFLNK:
            place = inner
        elif (links := links + 1) > _MOST_LINKS:
            raise InvalidRequest(f"{path!r}: {os.strerror(errno.ELOOP)}", "Name the file itself.")
        else:
            place = "" if (target := tree.target(inner)).startswith("/") else place
            pending += target.split("/")[::-1]
    return place


def select(tree: Tree, patterns: Iterable[str], where: str, remedy: str) -> list[tuple[str, str]]:
    """Return the name and the real path of each source. Only a pattern with a wildcard may match nothing."""
    selected = []
    for pattern in patterns:
        paths = [""]
        for part in posixpath.normpath(f"/{pattern}").split("/"):
            if _WILDCARD.search(part):
                paths = [join(path, name) for path in paths for name in _matches(tree, resolve(tree, path), part)]
            else:
                paths = [join(path, part) for path in paths]
        found = [(posixpath.basename(path), real) for path in paths if tree.kind(real := resolve(tree, path))]
        if not found and not _WILDCARD.search(pattern):
            raise NotFound(f"{where} has no {pattern!r}", remedy)
        selected += found
    return selected


def _matches(tree: Tree, folder: str, pattern: str) -> list[str]:
    """Go negates a class with ^, and takes ! as itself."""
    pattern = re.sub(r"\[!([^]]+)\]", r"[\1!]", pattern).replace("[^", "[!")
    pattern = re.sub(r"\\([*?[])", r"[\1]", pattern)
    names = tree.names(folder) if tree.kind(folder) == stat.S_IFDIR else ()
    return sorted(name for name in names if fnmatchcase(name, pattern))


def changed_mode(change: str, mode: int, is_folder: bool) -> int:
    """`change` is octal, or symbolic as for chmod."""
    if re.fullmatch(r"0*[0-7]{1,4}", change):
        return int(change, 8)
    for text in change.split(","):
        if not (clause := _CLAUSE.fullmatch(text)):
            raise InvalidRequest(f"--chmod={change} is no mode", "Write it as 755, +x or u=rwX,go=rX.")
        who = _union(_WHO[letter] for letter in clause[1] or "a")
        for operator, letters in re.findall(r"([-+=])(\w*)", clause[2]):
            rights = _RIGHTS | {"X": 0o111 if is_folder or mode & 0o111 else 0}
            bits = who & _union(rights[letter] for letter in letters)
            mode = mode & ~bits if operator == "-" else (mode & ~who if operator == "=" else mode) | bits
    return mode


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
