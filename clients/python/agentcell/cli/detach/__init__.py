"""Commands that outlive their terminal.

    the user's terminal ── client ── socket ── holder ── pty ── body

The *body* is the CLI's whole work, with its prompts. It runs on a pty that belongs to a *holder*, which has a session
of its own. The process that the user started is only a *client* of that holder, as `agentcell attach` is later on.
Bytes pass unchanged. The holder also follows them, so that it can draw the screen for the next client.
"""

import importlib.util
import os
import socket
import sys
from collections.abc import Callable

from agentcell.cli.detach import holder, sockets
from agentcell.cli.detach.channel import Channel
from agentcell.cli.detach.client import Client
from agentcell.cli.detach.keys import DetachKey
from agentcelld.protocol.errors import Unsupported


def detachable(name: str, body: Callable[[str], int], *, in_open_cell: bool = False) -> int:
    """Run `body` so that it survives its terminal, and return its exit status, or 0 if the user detaches.

    `body` is given `name`, with a suffix if that is taken. On a terminal it runs in a fork that never returns, so all
    that it needs cleaned up belongs inside it. With `in_open_cell`, `name` is that cell's, and a signal that kills the
    CLI still ends the command.
    """
    if not (os.isatty(0) and os.isatty(1)):
        return body(name)
    if not importlib.util.find_spec("pyte"):  # The holder imports it later, when it could tell nobody.
        raise Unsupported("pyte, which AgentCell depends on, is not installed", "Run: pip install pyte")
    key = DetachKey.from_environment()
    pty = holder.open_pty()
    actual, listener = sockets.claim(name, in_open_cell)
    ours, theirs = socket.socketpair()
    sys.stdout.flush()
    if os.fork() == 0:
        ours.close()
        holder.main(actual, name if in_open_cell else None, listener, theirs, pty, body)
    listener.close()
    theirs.close()
    for fd in pty:
        os.close(fd)
    return Client(actual, Channel(ours), key, forwards_hangup=in_open_cell).run()
