"""What a plan depends on besides its policy: the daemon's machine, and the caller's environment."""

import os
import re
from dataclasses import dataclass

from msgspec import Struct

from agentcelld.common.paths import normalise
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.caller.keys import CALLER_VARIABLES
from agentcelld.protocol.policy import Policy

_MOST_FOLDERS = 256  # of one variable
# WSL puts Windows' folders on PATH. They are slow to read, and their programs cannot run in a cell.
_WINDOWS_DRIVE = re.compile("/mnt/[a-z]/" if "microsoft" in os.uname().release.lower() else "(?!)")


class Host(Struct, frozen=True, cache_hash=True):
    """Facts that stay the same while a daemon runs."""

    machine: str
    landlock_abi: int
    root: bool  # the daemon runs as root
    open_files: int  # the soft limit that commands get
    memory: int  # the machine's, or less in a container
    cpus: int
    controllers: frozenset[str]  # of the daemon's cgroup subtree, if it has one
    machine_memory: int = 0
    installed: tuple[str, ...] = ()  # AgentCell's code and the daemon's audit file: read-only under every grant
    settings: tuple[str, ...] = ()  # its profiles: read-only, and made if missing so that no cell can
    private: tuple[str, ...] = ()  # its state: hidden, and made if missing
    sockets: tuple[str, ...] = ()  # hidden
    ids: HostIds = HostIds((0, 0))  # for the users of a cell with a writable root
    can_supervise: bool = True  # Its cells can have a seccomp listener.


@dataclass(frozen=True)
class User:
    """The caller, whose toolchains and git settings a cell borrows."""

    variables: dict[str, str]
    cell_home: str

    @classmethod
    def of(cls, policy: Policy) -> "User":
        if policy.caller.env:
            return cls(dict(policy.caller.env), policy.cell_home)
        return cls({name: os.environ[name] for name in CALLER_VARIABLES if name in os.environ}, policy.cell_home)

    @property
    def home(self) -> str:
        return normalise(self.variables.get("HOME") or os.path.expanduser("~"))

    def folder(self, variable: str, default: str) -> str:
        """Return the folder that `variable` names, or else `default`, which is relative to the home folder."""
        chosen = self.variables.get(variable, "")
        return normalise(chosen if os.path.isabs(chosen) else os.path.join(self.home, default))

    def folders(self, variable: str) -> list[str]:
        """Return the folders to search of a list such as PATH."""
        named = self.variables.get(variable, "").split(":")[:_MOST_FOLDERS]
        return [normalise(path) for path in named if path.startswith("/") and not _WINDOWS_DRIVE.match(path)]

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~/") else path
