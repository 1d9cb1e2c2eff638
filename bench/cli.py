"""What the CLI costs to start, when it has been installed as a user of Debian would install it."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from measure import BIN, TOP, Row, launch, medians, private_daemon

SYSTEM_PYTHON = "/usr/bin/python3"
SETTLE = 0.03  # It lets the pool refill between samples.


def install(scratch: Path) -> Path:
    """Install the wheel into a new venv with the pip that the system's Python bundles, and return its bin folder.

    The client needs none of the dependencies, and the daemon that it talks to is already running.
    """
    wheels, programs = scratch / "wheels", scratch / "installed/bin"
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*build, "-w", wheels, TOP], check=True)
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "-q", "--no-index", "--no-deps", *wheels.glob("*.whl")], check=True)
    return programs


def installed_cli(scratch: Path) -> Iterator[Row]:
    programs = install(scratch)
    pip = subprocess.check_output([programs / "pip", "--version"], text=True).split()[1]
    cli, python = launch(programs / "agentcell", "run", "--", "true"), launch(programs / "python", "-c", "pass")
    ours, theirs = medians(cli, python, rounds=100, pause=SETTLE)
    yield Row(f"agentcell run -- true, from pip {pip}", ours, "ms", 2, ("python -c pass", theirs))


def mcp_start() -> Iterator[Row]:
    """From the start of `agentcell mcp` to its list of tools. Codex waits one second for that, by default."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
    messages: list[dict[str, object]] = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/list"},
    ]
    lines = "".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages).encode()
    with ExitStack() as servers:

        def start() -> None:
            command = [str(BIN / "agentcell"), "mcp"]
            server = servers.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert server.stdin and server.stdout
            server.stdin.write(lines)
            server.stdin.close()
            assert "tools" in [json.loads(server.stdout.readline()) for _ in range(2)][1]["result"]

        (ours,) = medians(start, rounds=20, pause=SETTLE)
    yield Row("agentcell mcp, to its list of tools", ours, "ms", 250)


if __name__ == "__main__":
    with private_daemon() as folder:
        print(*installed_cli(folder), *mcp_start(), sep="\n")
