"""The messages about changesets."""

from typing import Any, Literal

from msgspec import Struct, field

from agentcelld.protocol.images import Image
from agentcelld.protocol.params import Params, Word

MOST_LISTED = 1000
RUN_TO_THEIR_END = ("changes.commit", "changes.undo", "changes.abort", "finish")  # though nobody listens any more


class Entry(Struct, kw_only=True):
    """One changed path. It is relative to the project, or is the cell's absolute path where that would not do."""

    path: str
    status: str  # added, modified or deleted
    kind: str  # file, link, folder or special
    old_mode: int | None
    mode: int | None
    size: int
    added: int | None  # lines; null for a binary file, or one that was not compared
    removed: int | None
    group: str | None  # the git folder or ignored path that sums it up
    protected: str | None  # why a commit holds it back
    conflict: bool
    ignored: bool = False  # by the host's .gitignore files


class Commit(Struct):
    id: str
    subject: str  # cut at 200 characters, with control characters spelt out


class RefMove(Struct, kw_only=True):
    """What a commit of the changeset would do to one of git's refs."""

    repository: str  # its git folder, from the project
    name: str
    old: str | None  # an id, or `ref: NAME`; null for a ref that is made
    new: str | None  # null for one that is deleted
    subject: str | None  # of the commit that it would be at, or was at if it is deleted
    gained: int  # commits; for a ref that is made, those that no other ref has
    lost: int  # for a ref that is deleted, those that no other ref keeps
    commits: list[Commit]  # the newest of those gained
    lost_commits: list[Commit]
    complete: bool  # If not, the history was too long to walk, and the counts are lower bounds.


class Outcome(Struct, kw_only=True):
    """What became of a cell's changes, or of a commit or an undo. Lists are cut at 1,000."""

    id: str | None  # null if nothing is left of the changeset; an unchanged one that was to be kept serves as a base
    state: Literal["unchanged", "discarded", "kept", "committed"]
    files: int = 0  # changes that the changeset still holds, or held when it was discarded
    applied: int = 0
    entries: tuple[Entry, ...] = ()  # of a dry run
    held: tuple[str, ...] = ()  # protected paths that a commit left out
    displaced: str | None = None  # where a forced undo put what it overwrote
    overwritten: tuple[str, ...] = ()  # the paths at which `force` overwrote the host's changes
    notes: tuple[str, ...] = ()  # what the user has to know, such as a branch that stayed and how to merge the cell's
    error: str | None = None  # why changes that were to be committed were kept
    committable: bool = True  # If not, it is of none of the host's folders, and only serves as a base.


class Snapshot(Struct):
    """A changeset that was made of an open cell, or from a file. Its id serves as a `base`."""

    id: str
    files: int
    size: int
    notes: tuple[str, ...] = ()  # what it lacks, and what it names on this machine


class Listed(Struct, kw_only=True):
    id: str
    state: Literal["running", "kept", "interrupted", "committed", "snapshot"]
    project: str  # empty if it is of none of the host's folders
    command: str
    cell: str
    age_s: float
    files: int
    size: int
    base: str | None
    undoable: bool  # it has a commit, of all of it or of a part, that `undo` can take back
    root: str | None = None  # the id of the image, or the path of the rootfs, that its root is a layer on


class ChangesList(Params):
    """The changesets, the oldest first. With `all`, also the committed ones that can be undone."""

    all: bool = False
    cwd: Word | None = None  # a place to look for a project that has been renamed


class OnChangeset(Params):
    id: str


class OnPaths(OnChangeset):
    paths: tuple[Word, ...] = ()
    cwd: Word | None = None  # where relative paths start, if it is in the changeset's folders; else at the project


class ChangesDiff(OnPaths):
    """Send `changes.refs`, `changes.entries`, and with `patch` also `changes.patch`. The result counts the entries."""

    patch: bool = False
    all: bool = False  # sum up nothing
    files: bool = True  # If not, only `changes.refs` comes.
    binary: bool = True  # If not, the patch only says that binary files differ.


class ChangesCommit(OnPaths):
    """Apply changes to the host's folders, all or none. `changes.progress` notifications come meanwhile."""

    force: bool = False
    include_protected: bool = False


class ChangesUndo(OnChangeset):
    """Take back the changeset's last commit. Its changes are then kept again."""

    force: bool = False


class ChangesAbort(OnChangeset):
    """Throw away what a changeset has not committed. With `force`, also what `undo` would need."""

    force: bool = False


class ChangesExport(OnChangeset):
    """Write a snapshot or a kept changeset, with its bases and its image, to one file."""

    path: str


class ChangesImport(Params):
    """Make a changeset from such a file. With `keep_policy`, also the keys that grant something are taken."""

    path: str
    folders: dict[str, str] = field(default_factory=dict)  # the place here of each of the other machine's
    keep_policy: bool = False
    env: tuple[tuple[str, str], ...] = ()  # as in a policy's `caller`


class Export(OnChangeset):
    """From the daemon to a worker, with the file. `work` is a folder for temporary files."""

    work: str


class Import(Params):
    """From the daemon to a worker, with the file."""

    work: str
    folders: dict[str, str]
    keep_policy: bool
    variables: dict[str, str]
    image: Image | None = None


class Finish(OnChangeset):
    """From the daemon to a worker: the cell has ended."""

    then: Literal["keep", "commit", "dry-run"]


class ScratchFolder(Struct):
    place: str  # with ~ for home
    skipped: list[str]
    generated: dict[str, bytes]  # the files that the cell was given


class TakeSnapshot(Params):
    """From the daemon to a worker, with a socket to the cell's monitor."""

    cell: str
    source: str | None  # the cell's own changeset
    policy: dict[str, Any]
    scratch: tuple[ScratchFolder, ...]


class Swap(Params):
    """From the daemon to a worker: make the copy of a layer in which `owner` and root have traded places."""

    layer: str
    owner: tuple[int, int]


class Sweep(Params):
    """From the daemon to a worker: remove these, which the daemon may not."""

    trees: tuple[str, ...]


CHANGES: dict[str, tuple[type[Params], object]] = {
    "changes.list": (ChangesList, list[Listed]),
    "changes.diff": (ChangesDiff, int),
    "changes.commit": (ChangesCommit, Outcome),
    "changes.undo": (ChangesUndo, Outcome),
    "changes.abort": (ChangesAbort, None),
    "changes.export": (ChangesExport, None),
    "changes.import": (ChangesImport, Snapshot),
}
