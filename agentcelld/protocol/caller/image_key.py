"""Telling whether the value of `image` is a path or a name."""

from __future__ import annotations

import os

_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.zst", ".tar.xz", ".tar.bz2")
_TRANSPORTS = ("oci-archive:", "docker-archive:", "oci:")  # as skopeo and podman write them


def as_path(value: str, folder: str = "") -> str | None:
    """Return `PATH[:TAG]`, or None for a name. A folder that merely has an image's name is not taken for it."""
    path = value.partition(":")[0]
    if f"{path}:" in _TRANSPORTS and (inner := as_path(value[len(path) + 1 :], folder)):
        return inner
    if path.startswith(("/", "./", "../", "~")) or path in (".", "..") or path.endswith((*_ARCHIVES, "/")):
        return value
    place = os.path.join(folder, path)
    return value if path and (os.path.isfile(f"{place}/oci-layout") or _is_tar(place)) else None


def _is_tar(path: str) -> bool:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(262)[257:] == b"ustar"
    except OSError:
        pass
    return False


def beside(value: str, folder: str) -> str:
    """Read a profile's value. A path starts at the profile's folder, if it names something there."""
    if (path := as_path(value, folder)) and os.path.exists(os.path.join(folder, path.partition(":")[0])):
        return os.path.join(folder, path)
    return value
