"""The limits on an image, and the errors for one that is past them or damaged."""

import errno
import os

from agentcelld.protocol.caller.keys import parse_size
from agentcelld.protocol.errors import InvalidRequest, Unsupported

MOST_LAYERS = 128
MOST_ENTRIES = 4_000_000
LARGEST_DOCUMENT = 4 * 2**20  # an index, a manifest or a config
LARGEST_HEADER = 2**20  # the extended headers of one entry in a tar
SIZE_VARIABLE = "AGENTCELL_IMAGE_MAX_SIZE"

_LARGE_FILE = 2**26


class Damaged(InvalidRequest):
    def __init__(self, message: str, remedy: str = "Fetch or build the image again.") -> None:
        super().__init__(message, remedy)


def shown(name: bytes) -> str:
    return repr(name[:200].decode(errors="replace"))


class Budget:
    """What one job may still unpack."""

    def __init__(self) -> None:
        self._limit = os.environ.get(SIZE_VARIABLE) or "64G"
        self._bytes, self._entries = parse_size(SIZE_VARIABLE, self._limit), MOST_ENTRIES

    def check(self, size: int) -> None:
        if size > self._bytes:
            raise Unsupported(f"the image unpacks to more than {self._limit}", f"To allow it, raise {SIZE_VARIABLE}.")

    def check_room(self, size: int, fd: int) -> None:
        """Refuse a file that is past the limit, or that would only fill the disk that `fd` is on."""
        self.check(size)
        if size > _LARGE_FILE and (disk := os.fstatvfs(fd)).f_blocks and size > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def spend(self, size: int) -> None:
        self.check(size)
        self._bytes -= size

    def count_entry(self) -> None:
        self._entries -= 1
        if self._entries < 0:
            raise Unsupported(f"the image has more than {MOST_ENTRIES:,} files", "Use a smaller image.")
