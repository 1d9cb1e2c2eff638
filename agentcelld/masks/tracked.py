"""Which of the paths in an index the user has really had git track.

A cell can write the index, so a name there proves nothing: it could stage that of a file in order to read it. The paths
that were there before any cell was given a part of this work tree are recorded in the state folder. A later one is
believed once its file has had the staged content, which a cell could stage only if it knew that already.

Submodules are recorded together with the outer tree. A cell may have written the whole index of one that appears later.
"""

import hashlib
import os
import tempfile
from contextlib import suppress

from agentcelld.git import index
from agentcelld.plan import shortage
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.gitfiles import git_folder, read_small_file


def tracked_paths(work_tree: str, git: str, may_be_first: bool) -> set[str]:
    record = f"{places.state_folder()}/tracked/{hashlib.sha256(os.fsencode(work_tree)).hexdigest()[:32]}"
    is_first, entries = may_be_first and not os.path.exists(record), index.entries(git)
    for inner in (f"{work_tree}/{one.path}" for one in entries if is_first and one.mode == index.GITLINK):
        folder = os.path.realpath(inner) == inner and git_folder(inner)
        if folder and not os.path.exists(f"{folder}/commondir"):  # A linked worktree is no submodule.
            tracked_paths(inner, folder, may_be_first=True)
    known = set(os.fsdecode(read_small_file(record, index.MOST_BYTES) or b"").split("\0")) - {""}
    paths = {one.path for one in entries if is_first or one.path in known or _is_as_staged(work_tree, one)}
    if is_first or paths != known:
        _save(record, os.fsencode("\0".join(paths)))
    return paths


def _is_as_staged(work_tree: str, entry: index.Entry) -> bool:
    path = f"{work_tree}/{entry.path}"
    if entry.mode == index.GITLINK:
        return os.path.isdir(path)
    if os.path.islink(path) or not os.path.isfile(path):
        return os.path.islink(path)  # What it leads to is judged by itself.
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        start = hashlib.new("sha1" if len(entry.object_id) == 40 else "sha256")
        start.update(b"blob %d\0" % os.fstat(file.fileno()).st_size)
        return hashlib.file_digest(file, lambda: start).hexdigest() == entry.object_id
    return False


def _save(record: str, content: bytes) -> None:
    try:
        os.makedirs(places.state_folder(), 0o700, exist_ok=True)
        os.makedirs(folder := os.path.dirname(record), 0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(content)
        os.replace(file.name, record)
    except OSError as error:
        raise shortage.full_disk(f"cannot record what git tracks in {record}: {error.strerror}") from None
