"""The `agentcelld` command, with its subcommands `pool`, `lsm` and `install`.

Slow imports are put off until they are needed, so that the daemon's socket is listening as early as possible.
"""

import logging
import os
import signal
import socket
import sys

from agentcelld.protocol.caller import address, flags, places
from agentcelld.protocol.caller.resolve import policy_params
from agentcelld.protocol.caller.values import absolute
from agentcelld.protocol.errors import Conflict, Error, InvalidRequest, printable, suggest
from agentcelld.protocol.version import VERSION
from agentcelld.service import apparmor, logs, systemd

_FAILED = 125
_USAGE = """\
usage: agentcelld COMMAND [--help]

commands:
  pool      keep warm cells, and serve clients
  lsm       run the optional root helper
  install   run the pool as a systemd user service

examples:
  agentcelld pool --size 4 &
  agentcelld install"""
_POOL_OPTIONS = {
    "size": ("word", "N", "warm cells to keep (4)"),
    "socket": ("word", "PATH", "where to listen (AGENTCELL_SOCKET, or $XDG_RUNTIME_DIR/agentcell/pool.sock)"),
    "max_cells": ("word", "N", "cells in use at once (512)"),
    "max_queue": ("word", "N", "requests that may wait for a cell (4096)"),
    "max_wait": ("word", "S", "seconds that they wait while no cell comes free (30)"),
    "audit_file": ("word", "FILE", "append the events of every cell to it, as JSON Lines"),
    "idle_exit": ("word", "S", "leave after this long with no cell in use (never)"),
}
# How a client starts a daemon: on a listening socket that it has claimed, or on its own connection.
_INTERNAL_OPTIONS = {"listener_fd": ("word", "FD", ""), "connection_fd": ("word", "FD", "")}
_POOL_EXAMPLES = """
    agentcelld pool --size 8 --max-cells 64
    agentcelld pool --workspace ./work --net host    # the policy of `agentcell exec -- CMD`
"""

log = logging.getLogger(__name__)


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    try:
        if command in ("-h", "--help", "help"):
            print(_USAGE)
        elif command == "--version":
            print(f"agentcelld {VERSION}")
        elif command in _COMMANDS:
            _COMMANDS[command](arguments)
        else:
            remedy = suggest(command, list(_COMMANDS), "--help lists the commands.")
            raise InvalidRequest(f"unknown command {command!r}", remedy)
    except* Error as failures:
        logs.to_stderr()
        log.error("%s", printable(str(_first(failures))))
        os._exit(_FAILED)


def _first(failures: BaseExceptionGroup[Error]) -> Error:
    error = failures.exceptions[0]
    return _first(error) if isinstance(error, BaseExceptionGroup) else error


def _install(argv: list[str]) -> None:
    from agentcelld.service import install

    install.main(argv)


def _lsm(argv: list[str]) -> None:
    from agentcelld.lsm import main

    logs.to_stderr()
    notifier = systemd.Notifier()
    main.main(argv, lambda: notifier.send("READY=1"))


def _pool(argv: list[str]) -> None:
    apparmor.enter()
    activated = systemd.activated_listener()
    try:
        _open_pool(argv, activated)
    except* Error as failures:
        if activated:
            systemd.turn_away(activated, _first(failures))
        raise


def _open_pool(argv: list[str], activated: socket.socket | None) -> None:
    parsed = flags.parse(argv, _POOL_OPTIONS | _INTERNAL_OPTIONS, policy=True, most_words=0)
    if parsed.wants_help:
        summary = "Keep warm cells, and serve clients. Policy flags set the pool's own policy."
        print(flags.help_text("agentcelld pool [options] [policy]", summary, _POOL_OPTIONS, True, _POOL_EXAMPLES))
        return None
    if parsed.command:
        raise InvalidRequest(f"unexpected argument {parsed.command[0]!r}", "--help lists the flags.")
    if "connection_fd" in parsed.options:
        return _serve(parsed, socket.socket(fileno=int(parsed.options["connection_fd"])), None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if activated:
        if "socket" in parsed.options:
            raise InvalidRequest("--socket cannot move a socket that systemd holds", "Set ListenStream= in its unit.")
        return _serve(parsed, activated, activated.getsockname())
    path = os.path.abspath(parsed.options.get("socket") or places.socket_path())
    # Claimed before the slow imports, so that a client started just after this finds it listening.
    listener = _listen(parsed, path)
    claimed = os.stat(path)
    try:
        return _serve(parsed, listener, path)
    finally:
        if os.path.exists(path) and os.path.samestat(os.stat(path), claimed):
            os.unlink(path)
        listener.close()


def _listen(parsed: flags.Arguments, path: str) -> socket.socket:
    if "listener_fd" in parsed.options:
        if os.fork():  # The client need not wait for this process, nor ever see it end.
            os._exit(0)
        listener = socket.socket(fileno=int(parsed.options["listener_fd"]))
        listener.listen(socket.SOMAXCONN)  # Clients now see this process as their peer.
        return listener
    if claimed := address.claim(path):
        return socket.socket(fileno=claimed.detach())
    raise Conflict(f"a daemon is already listening on {path}", "Use it, or end it with `agentcell stop`.")


def _serve(parsed: flags.Arguments, sock: socket.socket, path: str | None) -> None:
    import trio

    from agentcelld.cell.slots import Capacity
    from agentcelld.protocol.policy import parse_policy
    from agentcelld.server import daemon

    params, audit_file = policy_params(parsed.policy), parsed.options.get("audit_file")
    settings = daemon.Settings(
        size=int(flags.number(parsed, "size", 4)),
        capacity=Capacity(
            max_cells=int(flags.number(parsed, "max_cells", 512, least=1)),
            max_queue=int(flags.number(parsed, "max_queue", 4096)),
            max_wait=flags.number(parsed, "max_wait", 30.0),
        ),
        idle_exit=flags.number(parsed, "idle_exit", 0.0),
        policy=parse_policy(params["policy"]),
        secrets=params.get("secrets", {}),
        audit_file=audit_file and absolute("audit_file", audit_file),
        path=path,
    )

    notifier = systemd.Notifier()

    def ready() -> None:
        if "listener_fd" in parsed.options:
            logs.to_file()
        log.info("version %s is listening on %s (warm cells: %d)", VERSION, path, settings.size)
        notifier.send("READY=1")

    async def run() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(notifier.feed_watchdog)
            await daemon.run(sock, settings, ready)
            nursery.cancel_scope.cancel()

    logs.to_stderr()
    sock.set_inheritable(False)
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        trio.run(run)
    except* SystemExit:
        pass  # a SIGTERM just before or after the server listened for one
    notifier.send("STOPPING=1")
    log.info("stopped, and ended every cell")


_COMMANDS = {"pool": _pool, "lsm": _lsm, "install": _install}
