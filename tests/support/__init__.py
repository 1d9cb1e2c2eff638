"""What many tests share: a daemon of their own, a raw JSON-RPC client, and looks at the host."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import agentcell
from agentcelld.cell.monitors import SPARE
from agentcelld.kernel import landlock

BIN = Path(sys.executable).parent
TOP = Path(__file__).parents[2]
ABI = landlock.abi()
ROOT = os.geteuid() == 0
IN_IMAGE = (
    "AGENTCELL_TEST_IN_IMAGE" in os.environ
)  # Every cell of the shared daemon has an image, and runs as its root.
SLOWNESS = int(os.environ.get("AGENTCELL_TEST_SLOWNESS", "1"))  # for emulated machines


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds * SLOWNESS
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return value


def cli(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([BIN / "agentcell", *arguments], check=False, **options)


def sh(line, cell=None, **options):
    """The stdout of a shell line that has to succeed."""
    result = (cell or agentcell).run(["sh", "-ec", line], text=True, **options)
    assert result.exit_code == 0, result
    return result.stdout


def host(line, cwd):
    """As `sh`, but outside any cell."""
    done = subprocess.run(["sh", "-ec", line], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done
    return done.stdout


PRELUDE = """
import ctypes, fcntl, os, resource, socket, sys
libc = ctypes.CDLL(None, use_errno=True)
def call(number, *arguments):
    if libc.syscall(number, *arguments) == -1:
        raise OSError(ctypes.get_errno(), "")
"""


def attempt(code, cell=None, **options):
    """The errno with which some Python fails in a cell, or None if it succeeds."""
    body = textwrap.indent(textwrap.dedent(code), "    ")
    # Importing `socket` or `ctypes` takes longer than all the rest of a short program.
    prelude = PRELUDE if re.search(r"ctypes|libc|call\(", code) else "import fcntl, os, resource, socket, sys\n"
    prelude = prelude if "socket" in code else prelude.replace(" socket,", "")
    program = f"{prelude}try:\n{body}\nexcept OSError as error:\n    print(error.errno)"
    result = (cell or agentcell).run(["python3", "-IS", "-c", program], text=True, **options)
    assert (result.exit_code, result.stderr) == (0, ""), result
    return int(result.stdout) if result.stdout else None


def processes():
    """(pid, parent, arguments) for each live process on the host."""
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            state, parent = (entry / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                yield int(entry.name), int(parent), (entry / "cmdline").read_bytes().split(b"\0")
        except OSError:
            continue


def pids_of(pid):
    """A process's pid in each namespace, from the outermost. Empty if it has ended."""
    try:
        return Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].partition("\n")[0].split()
    except OSError:
        return []


def monitor_of(cell_pid):
    """Given the `pid` that a cell of the full tier is listed with."""
    return next(parent for pid, parent, _ in processes() if pid == cell_pid)


def is_alive(pid):
    return any(found == pid for found, _, _ in processes())


class Sleep:
    """A `sleep` that can be told from all others on the host."""

    def __init__(self):
        self.seconds = f"100.{uuid.uuid4().int % 10**9:09}"

    def __str__(self):
        return f"sleep {self.seconds}"

    def count(self):
        return sum(arguments[:2] == [b"sleep", self.seconds.encode()] for _, _, arguments in processes())


class Client:
    """JSON-RPC with nothing of the SDK's."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.socket.settimeout(30 * SLOWNESS)
        self._lines = self.socket.makefile("rb")

    def send_raw(self, data, fds=()):
        sent = socket.send_fds(self.socket, [data], fds) if fds else 0
        if data[sent:]:
            self.socket.sendall(data[sent:])

    def send(self, method, id=1, pipes=(), **params):
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is ... else {"id": id})
        self.send_raw(json.dumps(message).encode() + b"\n", pipes)

    def receive_raw(self):
        try:
            return self._lines.readline()
        except ConnectionResetError:
            return b""

    def receive(self):
        line = self.receive_raw()
        return json.loads(line) if line else None

    def ask(self, method, **params):
        self.send(method, **params)
        return self.receive()

    def call(self, method, **params):
        reply = self.ask(method, **params)
        assert "result" in reply, reply
        return reply["result"]

    def close(self):
        self._lines.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Daemon:
    def __init__(self, path, *flags, wrapper=(), **options):
        self.path = path
        self.log = path.with_suffix(".log")
        with self.log.open("w") as log:
            command = [*wrapper, BIN / "agentcelld", "pool", "--socket", path, *flags]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, **options)
        self.pid = eventually(self._answer)["pid"]
        assert self.pid == self.process.pid, "another daemon answered"

    def _answer(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.status()
        except (OSError, TypeError):
            return None

    def client(self):
        return Client(self.path)

    def status(self):
        with self.client() as client:
            return client.call("pool.status")

    def children(self):
        return [pid for pid, parent, _ in processes() if parent == self.pid]

    def monitors(self):
        """Those of the full tier, which have a pid namespace of their own."""
        return [pid for pid in self.children() if len(pids_of(pid)) > len(pids_of("self"))]

    def cells(self):
        """The pid 1 of each, warm or in use."""
        monitors = self.monitors()
        return [pid for pid, parent, _ in processes() if parent in monitors and pids_of(pid)[-1:] == ["1"]]

    def footprint(self):
        """Descriptors and processes, once it is idle with a full pool."""

        def sample():
            with self.client() as client:
                status = client.call("pool.status")
                time.sleep(0.1)
                idle = (status["ready"], status["busy"]) == (status["size"], 0)
                idle &= len(monitors := self.monitors()) == len(self.cells()) + SPARE * bool(
                    status["size"] and monitors
                )
                return idle and (len(os.listdir(f"/proc/{self.pid}/fd")), len(self.children()))

        return eventually(lambda: (first := sample()) == sample() and first)

    def stop(self):
        self.process.terminate()
        self.process.wait(30 * SLOWNESS)
        assert "Traceback" not in self.log.read_text()


_DOCKERS_FILTER = """
import os, sys
from agentcelld.kernel import landlock, libc, process, seccomp
from agentcelld.kernel.syscall_table import NUMBERS
from agentcelld.kernel import bpf_assembler as bpf
numbers = NUMBERS[libc.MACHINE]
verdicts = dict.fromkeys(numbers.values(), bpf.ALLOW) | {numbers["clone3"]: bpf.fail_with(38)}
verdicts |= {numbers[name]: bpf.fail_with(1) for name in ("unshare", "setns", "mount", "pidfd_getfd", "kcmp")}
verdicts[numbers["clone"]] = bpf.If(0, bpf.ANY_BIT, 0x7E020000, bpf.fail_with(1))
process.prctl(process.PR_SET_NO_NEW_PRIVS, 1)
seccomp.load_filter(bpf.assemble(libc.MACHINE, verdicts))
"""
# Runs its arguments under a filter that denies namespaces, as Docker's default profile does.
DOCKER_LIKE = _DOCKERS_FILTER + "os.execv(sys.argv[1], sys.argv[1:])"


def using_landlock(version):
    """A program that runs the daemon in its arguments, and has it use no more of Landlock than this ABI."""
    return f"""
import sys
from agentcelld.kernel import landlock
from agentcelld.main import main
most = min(landlock.abi(), {version})
landlock.abi, sys.argv = lambda: most, sys.argv[1:]
main()
"""


# Runs the daemon as in Docker, with the Landlock of Linux 6.1.
OLD_DOCKER = _DOCKERS_FILTER + using_landlock(2)
