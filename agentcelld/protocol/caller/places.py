"""Where AgentCell keeps its socket, settings and state."""

from __future__ import annotations

import os
import stat

from agentcelld.protocol.errors import Denied

# A daemon that a client starts gets these, and nothing else, of the client's environment.
LOCATION_VARIABLES = (
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
    "XDG_RUNTIME_DIR",
    "LD_LIBRARY_PATH",
    "AGENTCELL_LSM_SOCKET",
)
AGENTS = "agents"  # in the settings folder, their profiles. In the state folder, the one part that a cell can be given.
HELPER_SOCKET = "/run/agentcell/lsm.sock"


def config_folder() -> str:
    return _xdg("XDG_CONFIG_HOME", "~/.config")


def state_folder() -> str:
    return _xdg("XDG_STATE_HOME", "~/.local/state")


def changes_folder() -> str:
    return os.path.join(os.path.realpath(state_folder()), "changes")


def is_agent_state(real_path: str) -> bool:
    """Whether this is in the home that an agent keeps for a project. Only cells use it, so nothing is held back."""
    _, found, rest = real_path.partition(f"/agentcell/{AGENTS}/")
    return bool(found) and rest.split("/")[2:3] == ["home"]


def _xdg(variable: str, default: str) -> str:
    folder = os.environ.get(variable, "")
    return os.path.join(folder if os.path.isabs(folder) else os.path.expanduser(default), "agentcell")


def runtime_folder() -> str:
    """After `su` or `sudo`, XDG_RUNTIME_DIR may be another user's."""
    folder = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.path.isabs(folder) and os.path.isdir(folder) and os.stat(folder).st_uid == os.geteuid():
        return os.path.join(folder, "agentcell")
    return f"/tmp/agentcell-{os.geteuid()}"


def socket_path() -> str:
    return os.path.abspath(os.environ.get("AGENTCELL_SOCKET") or os.path.join(runtime_folder(), "pool.sock"))


def helper_socket_path() -> str:
    return os.path.abspath(os.environ.get("AGENTCELL_LSM_SOCKET") or HELPER_SOCKET)


def make_socket_folder(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    if folder != runtime_folder():
        return
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        remedy = "Remove it, or set XDG_RUNTIME_DIR or AGENTCELL_SOCKET to a place of your own."
        raise Denied(f"{folder} is not a folder that only you can write to", remedy)
