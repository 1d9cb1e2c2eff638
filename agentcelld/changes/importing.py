"""Making a changeset from an exported file, in a worker. All that is in the file is hostile.

Its layers are scanned against this machine's folders, as a cell's would be, so nothing is taken on trust but what the
other machine had at each path. Where this one has something else, a commit is in conflict.
"""

import errno
import json
import os
import shutil
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from agentcelld.changes import archive, stored_policy
from agentcelld.changes.archive import Budget, Description
from agentcelld.changes.fs.tree import Node, Tree, kind_of
from agentcelld.changes.git.ref_files import MOST_BYTES
from agentcelld.changes.snapshots import OF_THE_START, drafting, keep, make_folder, scratch_of
from agentcelld.changes.storage.host_folders import describe_folder
from agentcelld.changes.storage.manifest import Change
from agentcelld.changes.storage.store import Changeset, Header, Root, Store
from agentcelld.common.paths import normalise, rebase, within
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol import image_pins
from agentcelld.protocol.caller.gitfiles import git_folder
from agentcelld.protocol.changes import Import, Snapshot
from agentcelld.protocol.errors import Denied, InvalidPolicy, InvalidRequest, NotFound, Unsupported, printable

_DAMAGE = (
    zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, OverflowError, RuntimeError,
    InvalidPolicy,
)  # fmt: skip
_OF_THE_SYSTEM = ("/dev/shm", "/etc", "/proc", "/run", "/sys", "/var/lib", "/var/log")
_OF_BAD_NAMES = (errno.EEXIST, errno.ENAMETOOLONG, errno.EINVAL, errno.EFBIG, errno.ERANGE, errno.E2BIG, errno.ENOENT)


@contextmanager
def _opened(fd: int) -> Iterator[tuple[zipfile.ZipFile, Description]]:
    try:
        with open(fd, "rb") as file, zipfile.ZipFile(file) as zipped:
            if any(one.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for one in zipped.infolist()):
                raise ValueError("it is compressed in an unknown way")
            found = json.loads(_read(zipped, archive.DESCRIPTION, archive.LARGEST_DESCRIPTION))
            if (version := msgspec.convert(found["format"], int)) != archive.FORMAT:
                raise Unsupported(f"the file is in format {version}", "Upgrade AgentCell.")
            yield zipped, msgspec.convert(found, Description)
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _OF_BAD_NAMES:
            raise
        message = f"the file is damaged, or is no changeset: {printable(str(error)[:300])}"
        raise InvalidRequest(message, "Make it again with `agentcell changes export`.") from None


def _read(zipped: zipfile.ZipFile, name: str, most: int) -> bytes:
    if zipped.getinfo(name).file_size > most:
        raise ValueError(f"{name} is larger than {most} bytes")
    with zipped.open(name) as member:
        return member.read(most)


def unpack_image(params: Import, fd: int) -> str | None:
    """Return the id of the file's image if the store has that, and otherwise the path of its archive."""
    with _opened(fd) as (zipped, described):
        for folder in described.folders:  # A missing one is reported before the slow work.
            _find(folder.src, params)
        if not (image := described.image) or os.path.isdir(image_pins.record_folder(image_pins.store_folder(), image)):
            return image
        Budget(params.work).check(zipped.getinfo(archive.IMAGE).file_size)
        with zipped.open(archive.IMAGE) as source, open(path := f"{params.work}/{archive.IMAGE}", "xb") as target:
            shutil.copyfileobj(source, target, 2**20)
        return path


def import_changeset(store: Store, params: Import, ids: HostIds, fd: int) -> Snapshot:
    with _opened(fd) as (zipped, described):
        header, notes = _header(described, params, ids)
        with drafting(store, header) as changeset:
            budget = Budget(changeset.path)
            budget.check(sum(one.file_size for one in zipped.infolist() if one.filename != archive.IMAGE))
            trees = [(f"folders/{number}", f"{layer}/upper") for number, layer in enumerate(changeset.layers())]
            for name, top in trees:
                with zipped.open(name) as source:
                    archive.unpack_tree(source, make_folder(top), None, budget)
                for saved in (one for one in OF_THE_START if f"{name}.{one}" in zipped.namelist()):
                    with open(f"{os.path.dirname(top)}/{saved}", "xb") as file:
                        budget.spend(file.write(_read(zipped, f"{name}.{saved}", MOST_BYTES)))
            for number, top in enumerate(scratch_of(changeset)):
                with zipped.open(f"scratch/{number}") as source:
                    archive.unpack_tree(source, make_folder(top), lambda *_: ids.root, budget)
            if header.root:
                if header.root.image:
                    image_pins.pin(changeset.path, header.root.image)
                with zipped.open("root") as source:
                    archive.unpack_tree(source, make_folder(f"{changeset.root_layer}/upper"), ids.on_host, budget)
            imported = keep(changeset, partial(_as_exported, changeset, described))
            return msgspec.structs.replace(imported, notes=tuple(map(printable, notes)))


def _mapped(path: str, params: Import) -> str:
    old = max((one for one in params.folders if within(path, one)), key=len, default=None)
    return path if old is None else rebase(path, old, params.folders[old])


def _find(exported: str, params: Import) -> str:
    if not os.path.isdir(path := os.path.realpath(_mapped(normalise(exported), params))):
        remedy = printable(f"Say where you have it: --map {exported}=DIR")
        raise NotFound(f"the changeset is of {printable(path)}, which is no folder here", remedy)
    if within(state := os.path.dirname(image_pins.store_folder()), path) or within(path, state):
        raise Unsupported(f"{printable(path)} cannot be copy-on-write, for the state folder is there", "Use --map.")
    is_named = params.keep_policy or any(within(normalise(exported), old) for old in params.folders)
    if not is_named and _may_be_private(path, dict(params.variables).get("HOME") or os.path.expanduser("~")):
        remedy = printable(f"If cells that start from it are to see that folder, name it: --map {exported}={path}")
        raise Denied(f"the changeset is of {printable(path)}, which may hold private files", remedy)
    return path


def _may_be_private(folder: str, home: str) -> bool:
    """The file chooses the folder, and a cell that starts from it can read all that is there."""
    tops = (os.path.realpath(home), *_OF_THE_SYSTEM)
    is_near_any = any(within(folder, top) or within(top, folder) for top in tops)
    return is_near_any or "/." in folder or os.stat(folder).st_uid != os.geteuid()


def _header(described: Description, params: Import, ids: HostIds) -> tuple[Header, list[str]]:
    named = [one.src for one in described.folders] + ([described.rootfs] if described.rootfs else [])
    for old in params.folders:
        if not any(within(path, old) for path in named) and not params.keep_policy:
            remedy = printable(f"It is of {', '.join(named)}.") if named else "It is of no folder: leave out --map."
            raise NotFound(f"the changeset has no folder at {printable(old)} to map", remedy)
    now = time.time_ns()
    header = Header(keep=False, cell=described.cell, command=described.command, project=None, overlay=[], folders=[],
                    bases=[], started=now / 1e9, since_ns=now, imported_since_ns=described.since_ns)  # fmt: skip
    places, index = [_find(one.src, params) for one in described.folders], ""
    for number, (folder, src) in enumerate(zip(described.folders, places, strict=True)):
        if any(within(src, other) for other in places[:number] + places[number + 1 :]):
            raise Unsupported(f"{printable(src)} would be copy-on-write twice", "Map each folder to its own.")
        if folder.role == "project":
            if number:
                raise ValueError("its project is not its first folder")
            header.project, index = src, f"{git}/index" if (git := git_folder(src)) else ""
        dst = normalise(folder.dst) if folder.role == "overlay" else src
        header.overlay += [(src, dst)] * (folder.role == "overlay")
        header.folders.append(describe_folder(src, dst, index, dict(params.variables)))
    notes = [f"cells that start from it see {src}, and a commit writes there" for src in places]
    if params.image:
        header.root = Root.of_image(params.image, ids)
    elif described.rootfs:
        header.root = Root(None, rootfs := _find(described.rootfs, params), ids)
        notes.append(f"its root is a layer on {rootfs}, which was not in the file")
    if not (header.folders or header.root or described.scratch):
        raise ValueError("it has no files")
    header.scratch = [] if header.root else described.scratch
    header.snapshot = described.snapshot or bool(header.scratch)
    if described.policy is not None or header.snapshot or header.root:
        mapped = partial(_mapped, params=params)
        header.policy, left_out = stored_policy.of_imported(described.policy or {}, params.keep_policy, mapped)
        notes += [f"left out of its policy: {', '.join(left_out)}. To keep those, give --keep-policy"] * bool(left_out)
    return header, notes


def _as_exported(changeset: Changeset, described: Description, changes: list[Change]) -> list[Change]:
    """Give each change the old version that the other machine had. Modes may differ there by no more than a umask."""
    exported, kept = {row[:2]: row[2:] for row in described.before}, []
    for change in changes:
        before, is_stale = exported.get(change[:2], (None, True))
        if change[:2] not in exported and change.before and kind_of(change.before) == kind_of(change.after) == "folder":
            with Tree(f"{changeset.layer(change.folder)}/upper") as upper:
                os.chmod(upper.at(change.path)[1], change.before.mode, dir_fd=upper.at(change.path)[0])
        else:
            kept.append(change._replace(stale=is_stale or _content(before) != _content(change.before), edited=False))
    return kept


def _content(node: Node | None) -> object:
    return node and (node.kind, node.mode & 0o100, node.size, node.content)
