"""Recognising a layout or an archive that has been imported, without reading it."""

import os
import stat
from contextlib import suppress

from msgspec import Struct

from agentcelld.protocol.errors import InvalidRequest, NotFound

FORMS = "Give an OCI layout, as a folder or an archive, or an archive from `docker save`."


class Source(Struct, frozen=True):
    path: str
    tag: str
    stamp: str  # It changes when the file does, or the folder's index, which has the digests of all the rest.

    @property
    def key(self) -> str:
        return f"{self.path}\0{self.tag}"


def locate(reference: str) -> Source:
    """Read `PATH[:TAG]`. Both parts may have colons, so the path is the longest that exists."""
    if not reference.startswith("/") or "\0" in reference:
        raise InvalidRequest(f"{reference!r} is not an absolute path", "Start it with /.")
    path = reference
    while path:
        try:
            return Source(path, reference[len(path) + 1 :], _stamp(path))
        except (FileNotFoundError, NotADirectoryError):
            path = path.rpartition(":")[0]
        except OSError as error:
            raise InvalidRequest(f"cannot read {path}: {error.strerror}", "Check the path and its mode.") from None
    raise NotFound(f"{reference} does not exist", FORMS)


def _stamp(path: str) -> str:
    found, files = os.stat(path), []
    if stat.S_ISDIR(found.st_mode):
        for name in ("index.json", "manifest.json"):
            with suppress(FileNotFoundError):
                files.append(os.stat(f"{path}/{name}"))
    elif stat.S_ISREG(found.st_mode):
        files.append(found)
    if not files:
        raise InvalidRequest(f"{path} is not an image", f"{FORMS} For a plain tree of files, use `rootfs`.")
    return " ".join(f"{one.st_dev}:{one.st_ino}:{one.st_size}:{one.st_mtime_ns}:{one.st_ctime_ns}" for one in files)
