"""The host's unix sockets are closed, and the cell's own work, whether Landlock or the supervisor sees to it.

Every test runs on all of this kernel's Landlock, and on daemons that use less of it.
"""

import socket
import uuid
from contextlib import ExitStack

import pytest

import agentcell
from support import ABI, BIN, IN_IMAGE, Daemon, attempt, sh, using_landlock

pytestmark = pytest.mark.also_as_root

STREAM, PACKETS, DATAGRAM = socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM
HELPERS = """
import ctypes, errno, signal, struct, threading, time
def unix(kind=socket.SOCK_STREAM): return socket.socket(socket.AF_UNIX, kind)
def code(act, *arguments):
    try: act(*arguments); return 0
    except OSError as error: return error.errno
def sendmmsg(sock, names):
    kept = [ctypes.create_string_buffer(b'\\1\\0' + name.encode()) for name in names]
    vector = ctypes.create_string_buffer(struct.pack('PN', ctypes.addressof(kept[0]), 1))
    at = ctypes.addressof
    entries = (struct.pack('PiPNPN16x', at(one), len(one) - 1, at(vector), 1, 0, 0) for one in kept)
    entries = ctypes.create_string_buffer(b''.join(entries))
    if (count := libc.sendmmsg(sock.fileno(), entries, len(names), 0)) < 0: raise OSError(ctypes.get_errno(), '')
    return count, entries.raw[56]
def every_way(stream, packets, datagram):
    return {
        code(unix().connect, stream), code(unix(socket.SOCK_SEQPACKET).connect, packets),
        code(unix(socket.SOCK_DGRAM).connect, datagram), code(unix(socket.SOCK_DGRAM).sendto, b'x', datagram),
        code(socket.socketpair(type=socket.SOCK_DGRAM)[0].sendmsg, [b'x'], [], 0, datagram),
        code(sendmmsg, unix(socket.SOCK_DGRAM), [datagram]),
    }
"""


@pytest.fixture(scope="module", params=["kernel", "abi2", "none"])
def abi(request, daemon):
    if request.param == "kernel":
        yield ABI
        return
    version = 2 if request.param == "abi2" else 0
    wrapper = [BIN / "python", "-c", using_landlock(version)]
    older = Daemon(daemon.path.with_name(f"{request.param}.sock"), "--size", "0", wrapper=wrapper)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENTCELL_SOCKET", str(older.path))
        yield version
    older.stop()


@pytest.fixture
def serve():
    """Starts a server of each type on the host, and returns their names and a function that counts their visitors."""

    def start(prefix):
        servers = [stack.enter_context(socket.socket(socket.AF_UNIX, kind)) for kind in (STREAM, PACKETS, DATAGRAM)]
        for server, name in zip(servers, names := [prefix + suffix for suffix in "spd"], strict=True):
            server.bind(name)
            server.setblocking(False)
            server.type == DATAGRAM or server.listen(64)
        return names, lambda: sum(map(visitors, servers))

    with ExitStack() as stack:
        yield start


def visitors(server):
    for count in range(1000):
        try:
            server.recv(9) if server.type == DATAGRAM else server.accept()[0].close()
        except BlockingIOError:
            return count
    raise AssertionError


def holds(program, cell=None, **policy):
    assert attempt(HELPERS + program, cell, timeout=300, **policy) is None


def test_under_a_read_only_grant(abi, tmp_path, serve):
    """They are made after the cell. One grant lies in the cell's /tmp, whose Landlock rule must not open them."""
    with agentcell.Cell(bind_ro=[f"{tmp_path}:/g", f"{tmp_path}:/tmp/g"]) as cell:
        assert ("supervisor" in cell.layers) == (abi < 9 or IN_IMAGE)
        _, count = serve(f"{tmp_path}/")
        program = """
os.symlink('/g', link := os.path.abspath('link')); os.chdir('/tmp'); folder = os.open('/g', os.O_PATH)
for top in ('/g', 'g', link, f'/proc/self/fd/{folder}', f'/dev/fd/{folder}', '/proc/self/root/g'):
    assert every_way(*(f'{top}/{name}' for name in 'spd')) == {errno.EACCES}, top
assert every_way(*(f'/proc/self/fd/{os.open("/g/" + name, os.O_PATH)}' for name in 'spd')) == {errno.EACCES}
assert code(unix(socket.SOCK_DGRAM).sendmsg, [b'x'], [], 0x400, '/g/d') in (errno.EACCES, errno.EINVAL)
assert code(unix().connect, '/g/absent') == errno.ENOENT
"""
        holds(program, cell)
    assert count() == 0
    holds("assert every_way('/w/s', '/w/p', '/w/d') == {0}", bind=[f"{tmp_path}:/w"], ro=["/usr/bin"])
    assert count() == 5


def test_only_a_socket_grant_opens_one(abi, tmp_path, serve):
    names, count = serve(f"{tmp_path}/")
    holds(f"assert every_way(*{names}) == {{errno.EACCES}}", bind_ro=names)
    assert count() == 0
    holds(f"assert every_way(*{names}) == {{0}}", bind_ro=[tmp_path], socket=names)
    assert count() == 5


def test_in_an_overlay_or_placed_in_a_writable_grant(abi, tmp_path, tmp_path_factory, serve):
    _, count = serve(f"{tmp_path}/")
    holds("assert every_way('/o/s', '/o/p', '/o/d') == {errno.ECONNREFUSED}", overlay=[f"{tmp_path}:/o"])
    ((home := tmp_path_factory.mktemp("home")) / "g").mkdir()
    program = "assert every_way('g/s', 'g/p', 'g/d') == {errno.EACCES}"
    holds(program, workspace=home, bind_ro=[f"{tmp_path}:/home/agent/g"])
    assert count() == 0


def test_abstract_ones_on_the_hosts_network(abi, serve):
    names, count = serve(f"\0agentcell-{uuid.uuid4()}")
    program = f"""
assert every_way(*{names}) == {{errno.EPERM}}
own = [name + '-own' for name in {names}]
assert every_way(*own) == {{errno.ECONNREFUSED}}
servers = [unix(kind) for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM)]
for server, name in zip(servers, own): server.bind(name); code(server.listen)
assert every_way(*own) == {{0}}
(namesake := unix(socket.SOCK_DGRAM)).bind({names[0]!r})
assert code(unix().connect, {names[0]!r}) == errno.EPERM
"""
    holds(program, net="host")
    holds(f"assert every_way(*{names}) == {{errno.ECONNREFUSED}}")
    assert count() == 0
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(names[0])
    assert count() == 1


def test_an_address_that_changes_meanwhile(abi, tmp_path, serve):
    _, count = serve(f"{tmp_path}/")
    program = """
import mmap
(own := unix(socket.SOCK_DGRAM)).bind('/tmp/d'); own.setblocking(False)
shared = mmap.mmap(-1, 16); address = (ctypes.c_char * 16).from_buffer(shared)
if not (child := os.fork()):
    while True:
        for target in ('/g/d', '/tmp/d'):
            os.symlink(target, 'new'); os.rename('new', 'link')
            for name in (b'/g/d', b'/tmp/d', b'link'): shared[:] = (b'\\1\\0' + name).ljust(16, b'\\0')
sender, seen = unix(socket.SOCK_DGRAM), []
while len(seen) < 500 or not {0, errno.EACCES} <= set(seen):
    seen.append(ctypes.get_errno() if libc.sendto(sender.fileno(), b'x', 1, 0, address, 16) < 0 else 0)
    assert seen[-1] or own.recv(9) == b'x'
os.kill(child, 9)
"""
    holds(program, bind_ro=[f"{tmp_path}:/g"])
    assert count() == 0


OWN_SOCKETS = """
server = socket.create_server('own', family=socket.AF_UNIX)
(client := unix()).setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1); client.connect('own')
peer = server.accept()[0]
assert client.getpeername() == 'own' and client.getsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED)
me = struct.pack('3i', os.getpid(), os.getuid(), os.getgid())
assert client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12) == me
assert peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[4:] == me[4:]
for given in ([], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, me)]):
    peer.sendmsg([b'a', b'', b'b'], given)
    assert client.recvmsg(9, 99)[:2] == (b'ab', [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, me)])
forged = (socket.SOL_SOCKET, socket.SCM_CREDENTIALS, struct.pack('i', 1) + me[4:])
assert code(peer.sendmsg, [b'x'], [forged]) == errno.EPERM
reader, writer = os.pipe(); socket.send_fds(client, [b'x'], [writer])
os.write(socket.recv_fds(peer, 9, 1)[1][0], b'through'); assert os.read(reader, 9) == b'through'
for fd in range(writer + 2, 40): assert code(socket.send_fds, client, [b'x'], [fd]) == errno.EBADF

data, got = os.urandom(1 << 20), []
(thread := threading.Thread(target=lambda: got.append(peer.makefile('rb').read(2 * len(data))))).start()
assert client.sendmsg([data, data]) == 2 * len(data); thread.join(); assert got == [2 * data]

(mailbox := unix(socket.SOCK_DGRAM)).bind('mail')
assert sendmmsg(unix(socket.SOCK_DGRAM), ['mail', 'mail', 'absent']) == (2, 1)
tcp = socket.create_server(('127.0.0.1', 0)); near = socket.create_connection(tcp.getsockname())
near.sendmsg([b'tcp']); assert tcp.accept()[0].recv(9) == b'tcp'
(udp := socket.socket(type=socket.SOCK_DGRAM)).bind(('127.0.0.1', 0))
udp.sendto(b'udp', udp.getsockname()); assert udp.recv(9) == b'udp' and socket.if_nameindex() == [(1, 'lo')]

peer.close(); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
assert code(client.sendmsg, [b'x'], [], socket.MSG_NOSIGNAL) == errno.EPIPE and not signal.sigpending()
assert code(client.sendmsg, [b'x']) == errno.EPIPE and signal.sigpending() == {signal.SIGPIPE}
"""


def test_the_cells_own_sockets_work(abi):
    holds(OWN_SOCKETS, ro=["/usr/bin"])


def test_calls_wait_as_they_do_outside(abi):
    program = """
server = socket.create_server('own', family=socket.AF_UNIX, backlog=0); (first := unix()).connect('own')
(hasty := unix()).setblocking(False); assert code(hasty.connect, 'own') == errno.EAGAIN
(timed := unix()).setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack('qq', 0, 20000))
assert code(timed.connect, 'own') == errno.EAGAIN
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.03, 0.03)
assert (libc.connect((waiting := unix()).fileno(), b'\\1\\0own', 5), ctypes.get_errno()) == (-1, errno.EINTR)
assert 0 < first.sendmsg([bytes(1 << 22)]) < 1 << 22
signal.setitimer(signal.ITIMER_REAL, 0)
assert code(first.sendmsg, [b'x'], [], socket.MSG_DONTWAIT) == errno.EAGAIN
threading.Timer(0.03, server.accept).start(); waiting.connect('own')
"""
    holds(program, ro=["/usr/bin"])


def test_only_cells_with_something_to_close_are_supervised(abi, note):
    assert "supervisor" not in agentcell.run(["true"], ro=[note], allow_syscall=["io_uring_setup"]).layers
    with agentcell.Cell(ro=[note.parent], audit=["exec"]) as cell:
        cell.write("file", "text")
        assert sh("cat file", cell) == "text"
    if abi < 9:
        with pytest.raises(agentcell.Unsupported, match="could reach the host's unix sockets"):
            agentcell.run(["true"], ro=[note.parent], allow_syscall=["io_uring_setup"])
