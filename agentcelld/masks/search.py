"""Finding the files that `hide` matches, and the places where those appear in a cell.

Patterns follow .gitignore, and apply from the top of each grant. A pattern is anchored if it depends on the folders
above a file. A cell could defeat that for later runs by renaming one of those folders, so they are pinned: each is made
a mount point, which cannot be renamed.
"""

import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from stat import S_ISDIR

from msgspec.structs import replace

from agentcelld.common.paths import parents, rebase, within
from agentcelld.git.folders import common_folder
from agentcelld.git.ignore import BadPattern, Matcher, Pattern, parse
from agentcelld.masks.git import GitView
from agentcelld.plan.layout import Layout
from agentcelld.plan.spec import Grant, Mask
from agentcelld.protocol.caller.gitfiles import git_folder, read_small_file
from agentcelld.protocol.errors import InvalidPolicy, printable

MAX_MATCHES = 10_000
_LONGEST_PATH = 4095 - 2 * 256
_LONGEST_ROUTE = 16


class _Patterns:
    """The `hide` patterns as they apply under one grant."""

    def __init__(self, globs: tuple[str, ...], grant: Grant, pinned: Container[str]) -> None:
        # Only a pinned .git is skipped, since a cell could move a hidden file into any other.
        self._git_folders = [".git"] if f"{grant.dst}/.git" in pinned else []
        patterns = [_parse(glob, grant) for glob in globs if glob.strip()]
        if not any(one.negated for one in patterns):  # Then `name/**` costs one mount, and covers later files too.
            patterns += [parse(f"/{one.glob[:-2]}") for one in patterns if _is_all_of_a_folder(one)]
        self._all = Matcher(patterns)
        self._anchored = Matcher(filter(_is_anchored, patterns))
        wanted = [one for one in patterns if not one.negated]
        self._enters_git = any(".git" in one.glob.split("/")[:-1] for one in wanted)
        self._anywhere = not all(map(_is_anchored, wanted))
        self._routes = [] if self._anywhere else [_route(one.glob) for one in wanted]

    def matches(self, path: str, is_folder: bool) -> bool:
        return bool(self._all.verdict(path, is_folder))

    def covers(self, path: str, is_folder: bool) -> bool:
        """Whether a path, or any folder above it, matches."""
        return self.matches(path, is_folder) or any(self.matches(parent, True) for parent in parents(path))

    def matches_anchored(self, path: str, is_folder: bool) -> bool:
        return bool(self._anchored.verdict(path, is_folder))

    def may_match_under(self, folder: str) -> bool:
        if folder in self._git_folders and not self._enters_git:
            return False
        parts = folder.split("/")
        return self._anywhere or any(_leads_through(route, parts) for route in self._routes)


def _parse(glob: str, grant: Grant) -> Pattern:
    try:
        return parse(_from_top(glob.rstrip("\t\r\n"), grant))
    except BadPattern as error:
        cause = f"`hide`: the pattern {printable(glob)} can match nothing: {error}"
        raise InvalidPolicy(cause, "Write it as you would in .gitignore.") from None


def _is_anchored(pattern: Pattern) -> bool:
    return pattern.anchored and not (pattern.glob.startswith("**/") and pattern.glob.count("/") == 1)


def _is_all_of_a_folder(pattern: Pattern) -> bool:
    return pattern.glob.endswith("/**") and not pattern.glob.endswith("\\/**") and not pattern.folders_only


def _route(glob: str) -> list[Matcher | None]:
    """Return a matcher for each folder on the way to what `glob` matches.

    A final None means that any folder may follow.
    """
    route: list[Matcher | None] = []
    *folders, name = glob.split("/")
    for part in folders:
        if not part or any(mark in part for mark in ("**", "[", "\\")) or len(route) == _LONGEST_ROUTE:
            return [*route, None]
        route.append(Matcher([parse(f"/{part}/")]))
    return [*route, None] if "**" in name else route


def _leads_through(route: list[Matcher | None], parts: list[str]) -> bool:
    for matcher, part in zip(route, parts, strict=False):
        if matcher is None:
            return True
        if not matcher.verdict(part, is_folder=True):
            return False
    return len(route) >= len(parts)


def _from_top(glob: str, grant: Grant) -> str:
    """Rewrite `./name` and absolute paths, which people also write, as patterns from the top of the grant."""
    sign, glob = ("!", glob[1:]) if glob.startswith("!") else ("", glob)
    glob = re.sub(r"/(\.?/)+", "/", glob)
    if glob.startswith("/"):
        folder, name = os.path.split(glob)
        for form in (glob, f"{os.path.realpath(folder)}/{name}"):
            for top in (grant.src, grant.dst):
                if within(form, top) and top != "/":
                    return sign + (form[len(top) :].rstrip("/") or "/*")
    return sign + (glob[1:] if glob.startswith("./") else glob)


def _search(grant: Grant, patterns: _Patterns, repositories: set[str]) -> Iterator[tuple[str, bool]]:
    """Yield each match as its path from the grant's top, and whether its pattern is anchored.

    A folder that matches is not searched further. Folders that may be repositories are added to `repositories`.
    """
    folders, room = [""], _LONGEST_PATH - max(len(os.fsencode(top)) for top in (grant.src, grant.dst))
    while folders:
        folder = folders.pop()
        try:
            with os.scandir(f"{grant.src}/{folder}") as listing:
                entries = [(folder + entry.name, entry.is_dir(follow_symlinks=False), entry) for entry in listing]
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:  # The cell owns the folder and could make it readable, so all of it is hidden.
            yield folder.rstrip("/"), False
            continue
        for path, is_folder, entry in entries:
            if entry.name in (".git", "HEAD"):
                repositories.add(os.path.dirname(entry.path))
            as_folder = is_folder or (entry.is_symlink() and os.path.isdir(entry.path))
            if len(os.fsencode(path)) > room:  # Below this, paths could be too long to search or to mount on.
                yield path, False
            elif patterns.matches(path, as_folder):
                yield path, patterns.matches_anchored(path, as_folder)
            elif is_folder and patterns.may_match_under(path):
                folders.append(path + "/")


class Search:
    """One list of patterns, applied under each grant. `pinned` names the git folders that are not searched."""

    def __init__(self, globs: tuple[str, ...], grants: list[Grant], pinned: Container[str]) -> None:
        searched = (grant for grant in grants if grant.kind in ("files", "overlay"))
        self._patterns = [(grant, _Patterns(globs, grant, pinned)) for grant in searched]
        self.repositories: set[str] = set()  # the folders with a `.git` or a HEAD that `find` has come by

    def matches(self, source: str, is_folder: bool) -> bool:
        """Whether a host path matches. It need not exist."""
        return any(
            patterns.covers(source[len(grant.src) :].lstrip("/") or os.path.basename(grant.dst), is_folder)
            for grant, patterns in self._patterns
            if within(source, grant.src) and not (grant.folder and source == grant.src)
        )

    def find(self) -> dict[str, bool]:
        """Map the real host path of each match to whether an anchored pattern matched it."""
        hidden: dict[str, bool] = {}
        for grant, patterns in self._patterns:
            own_name = [("", False)] if not grant.folder and self.matches(grant.src, False) else []
            for path, anchored in _search(grant, patterns, self.repositories) if grant.folder else own_name:
                real = os.path.realpath(f"{grant.src}/{path}")
                hidden[real] = hidden.get(real, False) or anchored
                if path == ".git" and (folder := git_folder(grant.src)):  # A linked worktree's lies elsewhere.
                    hidden.setdefault(common_folder(folder, read_small_file), False)
                if len(hidden) > MAX_MATCHES:
                    raise _too_many()
        return dict.fromkeys(self._hard_links(hidden), False) | hidden

    def _hard_links(self, hidden: Iterable[str]) -> Iterator[str]:
        """Yield the other names of hidden files. The grants are walked only if some file has several."""
        files = (one for one in map(stat_or_none, hidden) if one and not S_ISDIR(one.st_mode))
        if linked := {(one.st_dev, one.st_ino) for one in files if one.st_nlink > 1}:
            for grant, _ in self._patterns:
                inside = (f"{folder}/{name}" for folder, _, names in os.walk(grant.src) for name in names)
                for path in inside if grant.folder else [grant.src]:
                    yield from [path] if (one := stat_or_none(path)) and (one.st_dev, one.st_ino) in linked else []


def stat_or_none(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


def _too_many() -> InvalidPolicy:
    return InvalidPolicy(f"`hide` matches more than {MAX_MATCHES} files", "Hide the folders that hold them.")


def masks_for(hidden: dict[str, bool], grants: list[Grant], layout: Layout, git: GitView) -> list[tuple[Grant, Mask]]:
    """Return the masks that cover these host paths, each with the grant that it lies in."""
    masks: list[tuple[Grant, Mask]] = []
    for source, anchored in hidden.items():
        if places := list(_places(source, grants, layout)):
            mask = git.mask_for(source)
        for grant, dst in places:
            masks.append((grant, replace(mask, dst=os.fsencode(dst))))
            pinned = [parent for parent in parents(dst) if within(parent, grant.dst) and parent not in layout.nodes]
            masks += [(grant, Mask(os.fsencode(parent), "pin")) for parent in pinned if anchored and grant.writable]
    return masks


def find_in_layers(globs: tuple[str, ...], grants: list[Grant]) -> list[str]:
    """Return the cell's paths that match among the files in its overlays' own layers."""
    found: list[str] = []
    for layer in (grant for grant in grants if grant.kind == "layer" and grant.dst != "/"):
        overlay = next(grant for grant in grants if grant.kind == "overlay" and grant.dst == layer.dst)
        upper = replace(overlay, src=f"{layer.src}/upper" if layer.writable else layer.src)
        found += [f"{layer.dst}/{path}" for path, _ in _search(upper, _Patterns(globs, overlay, ()), set())]
        if len(found) > MAX_MATCHES:
            raise _too_many()
    return found


def _places(source: str, grants: list[Grant], layout: Layout) -> Iterator[tuple[Grant, str]]:
    for grant in grants:
        top = layout.resolve(grant.dst)
        if within(source, grant.src) and layout.host_path(dst := rebase(source, grant.src, top)) == source:
            yield replace(grant, dst=top), dst
        elif within(grant.src, source):  # The whole grant lies in a hidden folder.
            yield replace(grant, dst=top), top
