"""The requests that a cell's path layer makes of the daemon, which holdback/ answers.

Paths are as the cell sees them. They are bytes, since a file name need not be UTF-8.
"""

from typing import Literal

from msgspec import Struct

MOST_CHECKED_BYTES = 2**22


class Request(Struct, tag=True):
    path: bytes


class GetGuarded(Request):
    """Ask which paths git's settings protect, in the repository at `path`, or in the whole cell if that is empty."""


class IsHidden(Request):
    """Ask whether `hide` covers a file that has appeared since the cell began."""

    is_folder: bool
    inode: int = 0  # to compare with those of the hidden files beside it


class ReadStaged(Request):
    """Ask for the content that git's index has for a hidden file. It comes as a descriptor."""


class MayRemove(Request):
    """Ask whether the host no longer uses this lock file, or this entry of `worktrees`."""


class IsWorking(Request):
    """Ask whether this process of the host's works in a grant that is written in place. `path` is empty."""

    pid: int


class Adopt(Request):
    """Ask whether creating this HEAD or `.git` is safe, given what its folder holds already."""

    has_index: bool = False  # one that has been checked


class Hold(Request):
    """Give the cell its own version of a path.

    Like Land and Remove, this comes with descriptors of the cell's user and mount namespaces.
    """

    make: Literal["", "file", "folder", "link"] = ""  # a new one, in place of what is there
    mode: int = 0
    target: bytes = b""
    checked: bool = False  # its harmless part will go to the host, and the rest is not kept
    inner_mounts: list[bytes] = []  # in a folder, which have to stay on top


class Land(Request):
    """Put the harmless part of a checked file on the host."""

    content: bytes | None  # None: what the cell has written to its own version
    mode: int = 0o644


class Remove(Request):
    """Make a path look absent in the cell.

    `really` removes the host's file too, `view` only covers an emptied folder, and `restore` undoes that.
    """

    how: Literal["hold", "really", "view", "restore"]


Requests = GetGuarded | IsHidden | ReadStaged | MayRemove | IsWorking | Adopt | Hold | Land | Remove


class Reply(Struct, omit_defaults=True):
    errno: int = 0
    yes: bool = False
    # For `GetGuarded`:
    held: list[bytes] = []
    routes: list[bytes] = []  # folders that must not become links
    agents: list[tuple[bytes, str]] = []  # the places of agents' settings, by their paths on the host
    names: list[str] = []  # of further files that are protected at any depth, in lower case
    hash_size: int = 20
    hidden: list[bytes] = []
    read_only: list[bytes] = []
    searched_at: int = 0
    # For `Hold`, `Land` and `Remove`, the checked files of which the cell has its own version:
    private: list[bytes] = []


class HeldBack(Struct):
    """What a cell that worked in place did, and the host did not get. Lists are cut at 1,000."""

    changeset: str | None  # which keeps `paths` for review
    paths: tuple[str, ...]
    settings: tuple[str, ...]  # git's, which held in the cell only
