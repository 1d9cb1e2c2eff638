"""Writing a changeset to a file, in a worker. Its bases are merged into it, so what it has deleted stays behind."""

import json
import os
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from agentcelld.changes import archive
from agentcelld.changes.fs.copying import Owner, copy_tree, same_owner
from agentcelld.changes.fs.tree import Tree
from agentcelld.changes.git.ref_files import MOST_BYTES
from agentcelld.changes.snapshots import make_folder
from agentcelld.changes.storage.manifest import load_manifest
from agentcelld.changes.storage.store import Changeset, Folder, Header
from agentcelld.common.removal import remove_tree


def export(changeset: Changeset, work: str, fd: int) -> None:
    """`work` is a folder for temporary files, in which the daemon has put the image."""
    header, scratch = changeset.header, changeset.scratch()
    with open(fd, "wb") as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
            zipped.writestr(archive.DESCRIPTION, json.dumps(msgspec.to_builtins(_describe(changeset))))
            for number, folder in enumerate(header.folders):
                _add_layers(zipped, f"folders/{number}", uppers := changeset.uppers(folder.src), _nobodys, work)
                for name, content in _of_the_start(folder, os.path.dirname(uppers[-1])).items():
                    zipped.writestr(f"folders/{number}.{name}", content)
            for number, (_, top) in enumerate(scratch):
                _add_layers(zipped, f"scratch/{number}", [top], _nobodys, work)
            if root := header.root:
                uppers = list(changeset.root_uppers()) or [f"{changeset.root_layer}/upper"]
                _add_layers(zipped, "root", uppers, root.ids.in_cell, work)
            if root and root.image:
                with (
                    open(f"{work}/{archive.IMAGE}", "rb") as image,
                    zipped.open(zipfile.ZipInfo(archive.IMAGE), "w", force_zip64=True) as out,  # It is compressed.
                ):
                    shutil.copyfileobj(image, out, 2**20)
        file.flush()
        os.fsync(fd)


def _nobodys(_uid: int, _gid: int) -> tuple[int, int]:
    return 0, 0


def _describe(changeset: Changeset) -> archive.Description:
    header = changeset.header
    return archive.Description(
        snapshot=header.snapshot,
        cell=header.cell,
        command=header.command,
        since_ns=header.imported_since_ns or header.since_ns,
        image=header.root.image if header.root else None,
        rootfs=header.root.rootfs if header.root else None,
        policy=header.policy,
        scratch=[place for place, _ in changeset.scratch()],
        folders=[archive.ExportedFolder(one.src, one.dst, _role(one, header)) for one in header.folders],
        before=[(one.folder, one.path, one.before, one.stale) for one in load_manifest(changeset)],
    )


def _role(folder: Folder, header: Header) -> Literal["project", "overlay", "git"]:
    if folder.src == header.project:
        return "project"
    return "overlay" if any(os.path.realpath(src) == folder.src for src, _ in header.overlay) else "git"


def _of_the_start(folder: Folder, layer: str) -> dict[str, bytes]:
    """git's refs and index as the cell found them. The index was saved only if the host replaced it."""
    with Tree(layer) as saved:
        found = {name: saved.read(name, MOST_BYTES) for name in ("refs", "index")}
    if folder.index and not found["index"]:
        with suppress(OSError), Tree(folder.src) as host:
            found["index"] = host.read(folder.index, MOST_BYTES)
    return {name: content for name, content in found.items() if content}


def _add_layers(zipped: zipfile.ZipFile, name: str, layers: Sequence[str], owner: Owner, work: str) -> None:
    top, merged = layers[0], f"{work}/merged"
    if layers[1:]:
        copy_tree(top, top := make_folder(merged), same_owner)
        for lower in layers[1:]:
            copy_tree(lower, merged, same_owner, "beneath")
    with zipped.open(name, "w", force_zip64=True) as out:
        archive.write_tree(top, owner, out)
    remove_tree(merged)
