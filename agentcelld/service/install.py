"""`agentcelld install`: the user's systemd units."""

import json
import os
import re
import select
import shlex
import socket
import stat
import subprocess
from pathlib import Path
from typing import Any

from agentcelld.common.paths import parents
from agentcelld.kernel.fds import pidfd_open
from agentcelld.protocol.caller import address, flags, places
from agentcelld.protocol.caller.interpreter import installation
from agentcelld.protocol.errors import Conflict, Denied, Error, InvalidRequest, Unsupported
from agentcelld.service import apparmor, installed

_SOCKET, _SERVICE = _UNITS = ("agentcell.socket", "agentcell.service")
_HELPER = "agentcell-lsm.service"
_SIGNATURE = b"# Written by `agentcelld install`"
# The user manager has not read the shell's profile, and the daemon has to agree with its clients on these.
_PASSED_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "LD_LIBRARY_PATH", "AGENTCELL_LSM_SOCKET")
_TIMEOUT, _ANSWER_TIMEOUT = 30.0, 8.0
_OPTIONS = {
    "remove": ("switch", "", "stop the service, and take its units away"),
    "apparmor": ("switch", "", "only print an AppArmor profile that allows user namespaces (Ubuntu 24.04)"),
    "lsm": ("switch", "", "only print the system unit of the root helper"),
}
_EXAMPLES = f"""
    agentcelld install && systemctl --user enable --now {_SOCKET}
    agentcelld install --remove
    agentcelld install --apparmor | sudo tee {apparmor.PROFILE}
    agentcelld install --lsm | sudo tee /etc/systemd/system/{_HELPER}
"""


def main(argv: list[str]) -> None:
    parsed = flags.parse(argv, _OPTIONS, policy=False, most_words=0)
    if parsed.wants_help:
        summary = "Write systemd user units, so that the first client starts the daemon as a service."
        return print(flags.help_text("agentcelld install [options]", summary, _OPTIONS, False, _EXAMPLES))
    if parsed.command:
        raise InvalidRequest(f"unexpected argument {parsed.command[0]!r}", "--help lists the flags.")
    if parsed.options.get("apparmor"):
        if parsed.options.get("remove"):
            remedy = f"Run `sudo apparmor_parser --remove {apparmor.PROFILE}`, and delete that file."
            raise InvalidRequest("only root can remove the profile", remedy)
        return print(apparmor.profile(installed.script()), end="")
    if parsed.options.get("lsm"):
        return _print_helper_unit(parsed)
    folders = _unit_folders()
    try:
        for unit in (folder / name for folder in folders for name in _UNITS):
            if unit.exists() and not _is_ours(unit):
                remedy = "Move it away; if the unit is masked, run `systemctl --user unmask` on it."
                raise Conflict(f"{unit} was not written by `agentcelld install`", remedy)
        return _remove(folders) if parsed.options.get("remove") else _install(folders)
    except OSError as error:
        raise Denied(f"cannot change {error.filename}: {error.strerror}", "Check that you own its folder.") from None


def _is_ours(unit: Path) -> bool:
    return unit.exists() and unit.read_bytes().startswith(_SIGNATURE)


def _guessed_folders() -> list[Path]:
    """Where a manager looks if it has the shell's XDG_CONFIG_HOME, and where it looks if it does not."""
    tops = Path(places.config_folder()).parent, Path(os.path.expanduser("~/.config"))
    return list(dict.fromkeys(top / "systemd/user" for top in tops))


def _unit_folders() -> list[Path]:
    """The folder that the user manager reads, which follows from its own environment and not from the shell's."""
    if not _has_manager():
        return _guessed_folders()
    shown = _run_systemctl("show", "--property=UnitPath", "--value")
    # systemctl quotes a path as a shell would. The first `user.control` lies beside the folder for the user's units.
    for quoted, plain in re.findall(r'"((?:[^"\\]|\\.)*)"|(\S+)', os.fsdecode(shown.stdout)):
        if (path := plain or re.sub(r"\\(.)", r"\1", quoted)).endswith("/systemd/user.control"):
            return [Path(path).with_name("user")]
    if shown.returncode:  # A manager that has ended leaves its socket behind.
        return _guessed_folders()
    raise Unsupported("the user manager reads no folder of your own", "Start it without SYSTEMD_UNIT_PATH.")


def _print_helper_unit(parsed: flags.Arguments) -> None:
    if parsed.options.get("remove"):
        remedy = f"Run `sudo systemctl disable --now {_HELPER}`, and delete its file."
        raise InvalidRequest("only root can remove the helper's unit", remedy)
    script = installed.script()
    for place in (script, *installation()):
        for path in (place, *parents(os.path.realpath(place))):
            if (found := os.stat(path)).st_uid or (found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX):
                remedy = "Install a copy as root, in a venv under /opt for one, and run its `agentcelld install --lsm`."
                raise Denied(f"root would run code that others can change, in {path}", remedy)
    print(units(script, (_HELPER,))[_HELPER], end="")


def units(script: str, names: tuple[str, ...] = _UNITS) -> dict[str, str]:
    if not script.isprintable() or set(script) & set("\"'\\"):
        remedy = "Install AgentCell at a path with no quote, backslash or control character."
        raise Unsupported(f"systemd refuses to run {script}", remedy)
    environment = "".join(
        " " + _quoted(f"{name}={os.environ[name]}") for name in _PASSED_VARIABLES if os.environ.get(name)
    )
    return {name: installed.template(name, AGENTCELLD=_quoted(script), ENVIRONMENT=environment) for name in names}


def _quoted(word: str) -> str:
    escaped = (
        c if c.isprintable() and c not in '"\\' else "".join(f"\\x{b:02x}" for b in os.fsencode(c)) for c in word
    )
    return '"' + "".join(escaped).replace("%", "%%") + '"'


def _install(folders: list[Path]) -> None:
    texts = units(installed.script())
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
            print(f"Wrote {folder / name}")
    path = os.path.join(places.runtime_folder(), "pool.sock")
    steps = ["systemctl --user daemon-reload", f"systemctl --user enable --now {_SOCKET}"]
    if _systemctl("is-active", _SOCKET):
        steps.append(f"systemctl --user try-restart {_SERVICE}    # ends the open cells")
    elif not _stop_idle_daemon(path):
        steps.insert(0, f"AGENTCELL_SOCKET={shlex.quote(path)} agentcell stop    # ends the open cells")
    if not _has_manager():
        print("No systemd user manager runs in this session. `loginctl enable-linger` starts one at boot.")
    elif places.socket_path() != path:
        print(f"Unset AGENTCELL_SOCKET to use the service, which listens on {path}.")
    print("\nNext:", *steps, sep="\n  ")


def _stop_idle_daemon(path: str) -> bool:
    """Stop an idle daemon that a client started on `path`, and return whether the address is now free.

    Otherwise systemd would take the address from that daemon, and nobody could reach it to stop it.
    """
    try:
        if (found := address.connect(path)) is None:
            return True
        with socket.socket(fileno=found.detach()) as link:
            link.settimeout(_ANSWER_TIMEOUT)
            pid = address.peer_credentials(link)[0]
            status = _call(link, "pool.status")
            pid, busy = status["pid"], status["busy"]
            if busy or b"\0--listener-fd\0" not in Path(f"/proc/{pid}/cmdline").read_bytes():
                print(f"A daemon (pid {pid}, cells in use: {busy}) listens on {path}, and has to end first.")
                return False
            with open(pidfd_open(pid), "rb") as daemon:
                _call(link, "pool.stop")
                if not select.select([daemon], [], [], _TIMEOUT)[0]:
                    return False
    except TimeoutError:
        print(f"A daemon (pid {pid}) listens on {path} but does not answer, and has to end first.")
        return False
    except (OSError, ValueError, KeyError, Error):
        print(f"Something listens on {path}, and has to end first.")
        return False
    print(f"Stopped the idle daemon that a client had started (pid {pid}).")
    return True


def _call(link: socket.socket, method: str) -> Any:
    link.sendall(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method}).encode() + b"\n")
    with link.makefile("rb") as lines:
        return json.loads(lines.readline(2**16))["result"]


def _remove(folders: list[Path]) -> None:
    everywhere = dict.fromkeys(folders + _guessed_folders())  # It may have been installed while no manager ran.
    present = [folder / name for folder in everywhere for name in _UNITS if _is_ours(folder / name)]
    if not present:
        return print(f"Nothing to remove in {folders[0]}")
    _systemctl("stop", *_UNITS)
    if _systemctl("is-active", *_UNITS):
        raise Error("the service did not stop", f"See `systemctl --user status {_SERVICE}`.")
    # What `systemctl disable` does, but with no need for a running manager.
    links = [link for unit in present for link in unit.parent.glob(f"*.wants/{unit.name}")]
    for path in links + present:
        path.unlink()
        print(f"Removed {path}")
    _systemctl("daemon-reload")
    _systemctl("reset-failed", *_UNITS)
    return None


def _has_manager() -> bool:
    return Path(places.runtime_folder()).with_name("systemd").joinpath("private").is_socket()


def _systemctl(*arguments: str) -> bool:
    return _has_manager() and _run_systemctl(*arguments).returncode == 0


def _run_systemctl(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["systemctl", "--user", *arguments], capture_output=True, check=False)
