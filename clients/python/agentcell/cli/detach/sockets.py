"""Naming, finding and ending holders.

A holder's socket lies in the runtime folder, which no grant reveals to a cell. Both ends check their peer as well,
since a daemon that was started with another XDG_RUNTIME_DIR hides another folder.
"""

import _socket
import binascii
import itertools
import json
import os
import re
from contextlib import closing, suppress
from typing import TypedDict

from agentcell._rpc import daemon
from agentcell._rpc.waiting import READ, blocking, poll, run_blocking
from agentcell.cli.detach.channel import PATIENCE, Channel, Kind
from agentcelld.protocol.caller import address, places
from agentcelld.protocol.caller.peer import is_beside_us
from agentcelld.protocol.errors import Conflict, InvalidRequest, NotFound

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class Description(TypedDict):
    name: str
    cell: str
    state: str  # attached, detached, ended or unresponsive
    exit_code: int | None
    age_s: float


def _suffix() -> str:
    """Each daemon has names of its own."""
    return f".{binascii.crc32(os.fsencode(places.socket_path())):08x}.tty"


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        remedy = "Use up to 63 letters, digits, '.', '_' and '-', and start with a letter or a digit."
        raise InvalidRequest(f"{name!r} cannot be a name", remedy)


def path_of(name: str) -> str:
    return os.path.join(places.runtime_folder(), name + _suffix())


def is_trusted(sock: _socket.socket) -> bool:
    pid, uid = address.peer_credentials(sock)
    return uid == os.geteuid() and is_beside_us(sock, pid)


def _has_cell(name: str) -> bool:
    if not (connection := run_blocking(daemon.reach(blocking, places.socket_path()))):
        return False
    with closing(connection), suppress(NotFound):
        return bool(run_blocking(connection.call(blocking, "cell.inspect", {"cell": name})))
    return False


def check_unused(name: str) -> None:
    check_name(name)
    if describe(name):
        remedy = f"Return to it with `agentcell attach {name}`, end it with `agentcell rm {name}`, or choose another."
        raise Conflict(f"a command is already named {name!r}", remedy)
    if _has_cell(name):
        raise Conflict(f"a cell is already named {name!r}", "Choose another name.")


def claim(name: str, in_open_cell: bool) -> tuple[str, _socket.socket]:
    """Listen under `name`, or else under the first of `name-2`, `name-3`... that is free."""
    check_name(name)
    for number in itertools.count(1):
        actual = name if number == 1 else f"{name[:57]}-{number}"
        is_free = (in_open_cell and actual == name) or not _has_cell(actual)
        if is_free and (listener := address.claim(path_of(actual), "XDG_RUNTIME_DIR")):
            return actual, listener
    raise AssertionError


def connect(name: str) -> Channel | None:
    if not _NAME.fullmatch(name) or not (sock := address.connect(path_of(name), "XDG_RUNTIME_DIR")):
        return None
    if is_trusted(sock):
        return Channel(sock)
    sock.close()
    return None


def _names() -> list[str]:
    try:
        files, suffix = os.listdir(places.runtime_folder()), _suffix()
    except (FileNotFoundError, PermissionError):
        return []
    return sorted(file.removesuffix(suffix) for file in files if file.endswith(suffix))


def describe(name: str) -> Description | None:
    if not (channel := connect(name)):
        return None
    with closing(channel):
        channel.send(Kind.DESCRIBE)
        while not channel.ended:
            if not poll({channel.fd: READ}, PATIENCE):
                return Description(name=name, cell=name, state="unresponsive", exit_code=None, age_s=0)
            for _, data in channel.receive():
                found: Description = json.loads(data)
                return found
    return None


def describe_all() -> list[Description]:
    return list(filter(None, map(describe, _names())))


def end(name: str | None = None) -> bool:
    """End the holder of that name and those of that cell, or else all. Return whether there was one."""
    doomed = [found["name"] for found in describe_all() if name in (None, found["name"], found["cell"])]
    channels = list(filter(None, map(connect, doomed)))
    for channel in channels:
        channel.send(Kind.END)
    for channel in channels:
        poll({channel.fd: READ}, PATIENCE)
        channel.close()
    for left in _names():  # A holder that was killed leaves its socket, which a claim replaces.
        if name in (None, left) and (listener := address.claim(path_of(left), "XDG_RUNTIME_DIR")):
            with closing(listener), suppress(FileNotFoundError):
                os.unlink(path_of(left))
    return bool(doomed)
