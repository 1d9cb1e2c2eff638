"""One cell's masks, and keeping them in place.

When the host replaces a file, as editors do on saving, the kernel drops every mount on it. The manager hears of that
through inotify and mounts the mask again. In between, the path layer keeps the file closed by its name, and asks
`is_hidden` about files that have appeared since the search. The mount is still needed, since it also hides the file's
size and times.
"""

import errno
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable

import trio
from msgspec.structs import replace

from agentcelld.common.paths import rebase, within
from agentcelld.kernel.files import FILE_CLOCK
from agentcelld.masks.git import GitView
from agentcelld.masks.history import check_history
from agentcelld.masks.search import Search, find_in_layers, masks_for, stat_or_none
from agentcelld.masks.surroundings import Surroundings
from agentcelld.masks.watcher import FolderWatcher
from agentcelld.plan.plan import Plan
from agentcelld.plan.restrictions import STRICTNESS
from agentcelld.plan.spec import GIT_EXCLUDES, File, Filesystem, Grant, Mask, redacted_copy
from agentcelld.protocol.errors import Busy, Denied, InvalidPolicy
from agentcelld.protocol.paths import Reply

Found = list[tuple[Grant, Mask]]

# What editors and `sed -i` call a file while they replace it, or the copy that they keep.
_COPY = re.compile(r"[.#]?(?P<name>.+?)(~|#|\.sw[a-p]|\.(bak|orig|save|new|tmp)\b.*|___jb_\w+___)", re.DOTALL)
_NAMELESS_COPY = re.compile(r"sed\w{6}|\.goutputstream-\w{6}")

_HIDING = ("none", "blank", "stand_in")  # the kinds of mask under which nothing can be read

log = logging.getLogger(__name__)


class MaskManager:
    """`mount` makes masks in the cell, and takes the fields of a Masking. `end` ends the cell."""

    def __init__(
        self,
        plan: Plan,
        allow_history: bool,
        watcher: FolderWatcher,
        nursery: trio.Nursery,
        mount: Callable[[list[Mask], dict[str, bytes], bool], Awaitable[None]],
        end: Callable[[], None],
    ) -> None:
        self._plan, self._allow_history = plan, allow_history
        self._searches: dict[tuple[str, ...], Search] = {}
        self._hidden: set[str] = set()  # on the host
        self._searched_at = 0
        self._watcher = watcher
        self._nursery = nursery
        self._mount = mount
        self._end = end
        self._masks: dict[bytes, Mask] = {}
        self._names: dict[str, set[str]] = {}  # by folder on the host
        self._globs: list[tuple[str, ...]] = []  # kept apart, so that a later `!` reveals nothing
        self._stale = self._closed = self._busy = False

    async def start(self, hide: tuple[str, ...]) -> None:
        plan, self._busy = self._plan, True
        for watched in plan.watched_mounts:
            self._add(watched.grant, Mask(os.fsencode(watched.dst), watched.how))
        self._globs += [hide] if hide else []
        git = self._git_view()
        found = await self._find(git)
        around = GitView(plan.requested, stand_ins=True)
        found += await self._hide_surroundings(around)
        for one in (one for one in plan.watched_mounts if one.how == "blank"):
            git.exclude(rebase(one.dst, one.grant.dst, one.grant.src))
        self._watch()
        if not plan.snapshot.still_holds():  # A file may have been replaced before the watch began.
            await self._mount(_in_order(self._masks), {}, True)
        excludes = git.excludes() + around.excludes()
        lists = {GIT_EXCLUDES: excludes} if excludes and GIT_EXCLUDES in plan.layout.nodes else {}
        if found or lists:
            await self._mount(_in_order({dst: self._masks[dst] for dst in found}), lists, False)
        self._busy = False
        if self._stale:
            self._on_change()

    async def find_more(self, hide: tuple[str, ...]) -> Found:
        """Find the masks for new patterns in a running cell.

        An absolute path that matches nothing on the host may name a file that the cell has made.
        """
        layout, spec = self._plan.layout, self._plan.spec
        found = await self._search(hide, self._git_view())
        made = await trio.to_thread.run_sync(find_in_layers, hide, spec.grants())
        for path in hide:
            if path.startswith("/") and path.strip("/.") and not await self._search((path,), None):
                dst = layout.resolve(os.path.normpath(path))
                if set(path) & set("*?[") and isinstance(layout.holder(dst), Filesystem):
                    raise InvalidPolicy(
                        f"`hide`: {path} is a pattern outside the grants", "Name each file, or a folder."
                    )
                made.append(dst)
        return found + [(Grant(dst, dst, folder=False, writable=False), Mask(os.fsencode(dst), "none")) for dst in made]

    async def hide_inherited(self, hide: tuple[str, ...]) -> None:
        """Hide what matches in a snapshot's layers, since its cell may have been told to after it had made them."""
        layout = self._plan.layout
        made = await trio.to_thread.run_sync(find_in_layers, hide, self._plan.spec.grants())
        named = (layout.resolve(os.path.normpath(path)) for path in hide if path.startswith("/") and path.strip("/."))
        made += filter(layout.has_below, named)
        if found := [(Grant(dst, dst, folder=False, writable=False), Mask(os.fsencode(dst), "none")) for dst in made]:
            await self.hide_more(hide, found)

    async def hide_more(self, hide: tuple[str, ...], found: Found) -> None:
        before = dict(self._masks)
        self._globs.append(hide)
        for grant, mask in found if not self._closed else ():
            self._add(grant, mask)
        self._watch()
        await self._mount([mask for mask in _in_order(self._masks) if mask != before.get(mask.dst)], {}, False)

    def close(self) -> None:
        self._watcher.forget(self._on_change)
        self._masks, self._names, self._closed = {}, {}, True

    async def _search(self, hide: tuple[str, ...], git: GitView | None) -> Found:
        """Find the masks for these patterns. `git` is None if they have been searched for, and checked, before."""

        def search() -> Found:
            hidden = self._matcher(hide).find()
            if git:
                self._check_history([hide], self._hidden | hidden.keys())
            self._hidden = self._hidden | hidden.keys()
            return masks_for(
                hidden, self._plan.granted + self._other_mounts(), self._plan.layout, git or GitView([], False)
            )

        self._searched_at = self._searched_at or time.clock_gettime_ns(FILE_CLOCK)
        return await trio.to_thread.run_sync(search, abandon_on_cancel=True)

    def _other_mounts(self) -> list[Grant]:
        """The tools and caches that show a grant's files at another path, as a cache that holds the project does."""
        granted = self._plan.granted
        moved = (one for one in self._plan.layout.grants() if one.dst != one.src and one.kind in ("cache", "files"))
        return [
            one
            for one in moved
            if not any(within(one.dst, own.dst) for own in granted)
            and any(within(own.src, one.src) or within(one.src, own.src) for own in granted)
        ]

    async def _hide_surroundings(self, git: GitView) -> list[bytes]:
        plan = self._plan
        if not (work_tree := plan.surroundings):
            return []

        def search() -> Found:
            hidden = dict.fromkeys(Surroundings(work_tree, plan.layout).find(), False)
            return masks_for(hidden, [work_tree], plan.layout, git)

        self._searched_at = self._searched_at or time.clock_gettime_ns(FILE_CLOCK)
        return self._add_all(await trio.to_thread.run_sync(search, abandon_on_cancel=True))

    def _surroundings_of(self, source: str) -> Surroundings | None:
        """The work tree around the project as it is now, if this host path lies there."""
        around = self._plan.surroundings and Surroundings(self._plan.surroundings, self._plan.layout)
        return around if around and around.holds(source) else None

    def _matcher(self, hide: tuple[str, ...]) -> Search:
        if hide not in self._searches:
            paths = self._plan.spec.path_layer
            self._searches[hide] = Search(hide, self._plan.requested, paths.pinned if paths else ())
        return self._searches[hide]

    def _git_view(self) -> GitView:
        return GitView(self._plan.requested, self._allow_history)

    def _check_history(self, globs: list[tuple[str, ...]], hidden: set[str]) -> None:
        for hide in [] if self._allow_history else globs:
            key = (hide, tuple(self._plan.requested), frozenset(hidden))
            check_history(self._plan.granted, hidden, self._matcher(hide), key)

    def describe(self, reply: Reply) -> Reply:
        """Add the masked paths to a reply for the path layer."""
        hidden = [dst for dst, mask in self._masks.items() if mask.how in _HIDING]
        read_only = [dst for dst, mask in self._masks.items() if mask.how == "read"]
        return replace(reply, hidden=hidden, read_only=read_only, searched_at=self._searched_at)

    def is_hidden(self, path: str, is_folder: bool, inode: int) -> bool:
        """Whether to hide a path of the cell's that has appeared since the search. This blocks."""
        if (source := self._plan.layout.host_path(path)) is None:
            return False
        if not inode and (around := self._surroundings_of(source)) and around.hides(source, is_folder):
            return True
        folder, name = os.path.split(source)
        original = f"{folder}/{copy['name']}" if (copy := _COPY.fullmatch(name)) else source
        if {original, f"{folder}/.{os.path.basename(original)}"} & self._hidden:
            return True
        beside = (one for one in self._hidden if os.path.dirname(one) == folder)
        if inode:
            return inode in (found.st_ino for found in map(stat_or_none, beside) if found)
        if _NAMELESS_COPY.fullmatch(name) and any(beside):
            return True
        if "/objects/" in source and not is_folder:  # The host may just have staged a hidden file.
            try:
                self._check_history(self._globs, self._hidden)
            except Denied:
                return True
        return any(self._matcher(hide).matches(source, is_folder) for hide in self._globs)

    def read_staged(self, path: str) -> bytes:
        """Return what git has staged for a hidden file. This blocks."""
        layout = self._plan.layout
        for one in (one for one in self._plan.watched_mounts if (one.dst, one.how) == (path, "blank")):
            if self._masks[os.fsencode(path)].how == "blank":
                shown = copy.content if isinstance(copy := layout.nodes.get(redacted_copy(path)), File) else b""
                source = rebase(path, one.grant.dst, one.grant.src)
                if GitView(self._plan.requested, stand_ins=True).is_staged(source, shown):
                    return shown
                raise OSError(errno.EACCES, "git would take what the cell is shown for an edit")
        source = layout.host_path(path) or ""
        is_around = source not in self._hidden and self._surroundings_of(source) is not None
        return GitView(self._plan.requested, self._allow_history or is_around).read_staged(source)

    async def _find(self, git: GitView | None) -> list[bytes]:
        return self._add_all([one for hide in list(self._globs) for one in await self._search(hide, git)])

    def _add_all(self, found: Found) -> list[bytes]:
        for grant, mask in found if not self._closed else ():
            self._add(grant, mask)
        return [mask.dst for _, mask in found]

    def _add(self, grant: Grant, mask: Mask) -> None:
        known = self._masks.setdefault(mask.dst, mask)
        self._masks[mask.dst] = max(known, mask, key=lambda one: STRICTNESS.index(one.how))
        path = rebase(os.fsdecode(mask.dst), grant.dst, grant.src)
        while path != grant.src:
            path, name = os.path.split(path)
            self._names.setdefault(path, set()).add(name)

    def _watch(self) -> None:
        for folder in sorted(self._names):  # parents first, so that a new folder cannot slip between the two
            try:
                self._watcher.watch(folder, self._names[folder], self._on_change)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    remedy = "Raise fs.inotify.max_user_watches and max_user_instances, or hide fewer folders."
                    raise Busy(f"cannot watch {folder} for replaced files: {error.strerror}", remedy) from None

    def _on_change(self) -> None:
        self._stale = True
        if not self._busy:
            self._busy = True
            self._nursery.start_soon(self._restore)

    async def _restore(self) -> None:
        try:
            while self._stale and self._masks:
                self._stale = False
                self._watch()
                await self._mount(_in_order(self._masks), {}, True)
                # A watch follows its folder when that is renamed, but a mask has to be told the new path.
                if not all(map(os.path.isdir, self._names)) and await self._find(None):
                    self._watch()
                    await self._mount(_in_order(self._masks), {}, True)
        except Exception as error:  # Whatever went wrong, the file must not stay in sight.
            if not self._closed:
                log.warning("ended a cell in which a replaced file could not be covered again: %s", error)
            self._end()
        finally:
            self._busy = False


def _in_order(masks: dict[bytes, Mask]) -> list[Mask]:
    """Return the masks in the order of mounting: parents first, and none that lies within a hidden folder."""
    closed = {dst for dst, mask in masks.items() if mask.how in _HIDING}

    def is_reachable(dst: bytes) -> bool:
        while dst := dst.rpartition(b"/")[0]:
            if dst in closed:
                return False
        return True

    return [masks[dst] for dst in sorted(masks) if is_reachable(dst)]
