"""Running commands in fresh cells and in open ones.

Each running command has a connection to itself. That makes threads and tasks independent of each other, and a command
is cancelled simply by closing its connection.
"""

from __future__ import annotations

import binascii
import errno
import os
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from agentcell._rpc import codec, daemon
from agentcell._rpc.connection import Connection, RequestNotRead, checked_result
from agentcell._rpc.params import user_param
from agentcell._rpc.waiting import blocking
from agentcell._sdk.admission import CALL, Need, take_turn
from agentcell._sdk.leads import add_leads
from agentcell._sdk.lifetimes import checked_seconds
from agentcell._sdk.results import (
    Changes,
    Denial,
    HeldBack,
    Job,
    Result,
    Unfetched,
    file_error,
    from_reply,
    make_changes,
    make_denials,
    make_result,
)
from agentcell._streams.stdio import Stdio
from agentcell._streams.tail import Tail
from agentcelld.protocol.caller import places
from agentcelld.protocol.caller.resolve import default_policy, policy_params
from agentcelld.protocol.caller.values import resolve_values, word
from agentcelld.protocol.errors import CellLost, InvalidRequest, NotFound

if TYPE_CHECKING:
    from agentcell._decide.decider import Decider
    from agentcell._decide.prompt import Prompt
    from agentcell._rpc.waiting import Wait
    from agentcell._sdk.listeners import Listeners

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Argv = Sequence[Path]
Env = Mapping[str, str | bytes | os.PathLike[str]]

User = str | int | None

codec.use_standard_json()

MAX_OUTPUT = 2**20
MAX_FILE = 2**30
_MOST_INLINE = 2**16  # more input than this goes through a pipe
_MOST_IDLE = 8
_INPUT_TYPES = (type(None), bytes, str, bytearray, memoryview)


class ConnectionPool:
    """Connections to one peer, kept for reuse."""

    def __init__(self, connect: Callable[[Wait], Coroutine[Any, Any, Connection]], path: str = "") -> None:
        self.connect = connect
        self.path = path
        self.unqueued: list[None] = []  # one for each command on the fast path
        self.idle: list[Connection] = []

    async def use(self, wait: Wait, *request: Any) -> Result[Any]:
        """Make a request, given as to `_run`. If an idle connection turns out to be dead, another one is tried."""
        with await take_turn(wait, self.path, self, _need(*request[1:4])):
            return await self._use(wait, request)

    async def _use(self, wait: Wait, request: tuple[Any, ...]) -> Result[Any]:
        while True:
            kept = self.take_idle()
            connection = kept or await self.connect(wait)
            try:
                result = await _run(wait, connection, *request)
            except BaseException as error:
                connection.close()
                if not (kept and isinstance(error, RequestNotRead)):
                    raise
            else:
                self.keep(connection)
                return result

    def take_idle(self) -> Connection | None:
        try:
            while not (connection := self.idle.pop()).usable:
                connection.close()
        except IndexError:
            return None
        return connection

    def keep(self, connection: Connection) -> None:
        if len(self.idle) < _MOST_IDLE:
            self.idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while connection := self.take_idle():
            connection.close()


def need_of(params: dict[str, Any], pipes: bool) -> Need:
    """What a command takes. Only a policy with grants or a network has a `caller`, and such a cell costs more."""
    more = len(params.get("pass_fds", ()))
    return Need((7 if pipes else 2) + 4 * more, (20 if "caller" in params.get("policy", ()) else 8) + 3 * pipes + more)


def _need(params: dict[str, Any], data: bytes | str | None, limit: int | None) -> Need:
    return need_of(params, _needs_pipes(params, checked_input(data, limit), limit))


def _needs_pipes(params: dict[str, Any], data: bytes, limit: int | None) -> bool:
    return limit is None or limit > MAX_OUTPUT or len(data) > _MOST_INLINE or "pass_fds" in params or "fds" in params


_daemons: dict[str, ConnectionPool] = {}


def daemon_pool(path: str) -> ConnectionPool:
    return _daemons.get(path) or _daemons.setdefault(
        path, ConnectionPool(lambda wait: daemon.connect(wait, path), path)
    )


def prepare(wait: Wait, policy: Mapping[str, object]) -> tuple[dict[str, Any], Decider | None]:
    """Resolve a policy. Return its params, and a decider if its cell can ask questions."""
    if not policy:
        return {"policy": default_policy()}, None
    rest = dict(policy)
    callback, wanted = rest.pop("decide", None), rest.pop("decide_on", None)
    params = policy_params(rest)
    if callback is None and wanted is None and not params["policy"].get("ask"):
        return params, None
    from agentcell._decide.decider import Decider, kinds_for

    params["policy"]["decide"] = kinds = [] if callback is None and wanted is None else kinds_for(callback, wanted)
    return params, Decider(callback, kinds, has_loop=wait is not blocking)


async def run_fresh(
    wait: Wait,
    params: dict[str, Any],
    data: bytes | str | None,
    limit: int | None,
    text: bool,
    decider: Decider | None,
    listeners: Listeners | None = None,
) -> Result[Any]:
    """Run a command in a fresh cell. `params` includes the policy, as `prepare` has resolved it."""
    path = places.socket_path()
    if not decider:
        result = await daemon_pool(path).use(wait, "exec", params, data, limit, text, listeners)
    else:
        # The callback may run a command of its own, which does not queue.
        ours, theirs = _need(params, data, limit)
        with await take_turn(wait, path, daemon_pool(path), Need(2 * ours, 2 * theirs)):
            connection = await daemon.connect(wait, path)
            try:
                decider.serve(connection)
                result = await _run(wait, connection, "exec", params, data, limit, text, listeners)
            finally:
                decider.close()
                connection.close()
                decider.raise_error()
    if result.exit_code and _needs_pipes(params, checked_input(data, limit), limit):
        await add_leads(partial(fetch_leads, wait, path), result, params)
    return result


async def fetch_leads(wait: Wait, path: str, params: dict[str, Any]) -> Any:
    with await take_turn(wait, path, (path, "calls"), CALL):
        connection = await daemon.connect(wait, path, start=False)
        try:
            return await connection.call(wait, "policy.denials", params)
        finally:
            connection.close()


async def _run(
    wait: Wait,
    connection: Connection,
    method: str,
    params: dict[str, Any],
    data: bytes | str | None,
    limit: int | None,
    text: bool,
    listeners: Listeners | None = None,
) -> Result[Any]:
    data = checked_input(data, limit)
    if inline := inline_params(params, data, limit):
        return inline_result(await connection.call(wait, method, inline), text)
    stdio = Stdio()
    try:
        stdio.feed(data)
        stdout, stderr = (
            stdio.collect(limit, partial(listeners.add, index) if listeners else None) for index in (0, 1)
        )
        stdio.send(connection, method, params)
        reply = checked_result(await stdio.wait(listeners.wait if listeners else wait, connection))
    finally:
        stdio.close()
    if listeners:
        await listeners.finish()
    output = stdout.value(), stderr.value()
    return make_result({**reply, "truncated": stdout.truncated or stderr.truncated}, *output, text)


def inline_params(params: dict[str, Any], data: bytes, limit: int | None) -> dict[str, Any] | None:
    """The params with which input and output travel inside the messages, or None if they are large and need pipes."""
    if _needs_pipes(params, data, limit):
        return None
    inline = {**params, "encoding": "base64", "max_output": limit}
    if data:
        inline["stdin"] = binascii.b2a_base64(data, newline=False).decode()
    return inline


def inline_result(reply: Any, text: bool) -> Result[Any]:
    reply = checked_result(reply)
    return make_result(reply, _decode(reply["stdout"]), _decode(reply["stderr"]), text)


def checked_input(data: bytes | str | None, limit: int | None) -> bytes:
    if not isinstance(data, _INPUT_TYPES):
        raise InvalidRequest(f"input of type {type(data).__name__} cannot be sent", "Give bytes or a string.")
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise InvalidRequest(f"{limit!r} is not a number of bytes", "Give 0 or more, or None for no limit.")
    try:
        return data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data or b"")
    except UnicodeError as error:
        raise InvalidRequest(f"the input cannot be encoded: {error}", "Give bytes.") from None


def _decode(output: str) -> bytes:
    try:
        return binascii.a2b_base64(output)
    except ValueError:
        raise CellLost("the cell sent output that is not base64", "Start a new cell.") from None


class OpenCell:
    """Holds the connection that owns the cell, and one to its monitor for each command that is running."""

    def __init__(self, path: str, found: dict[str, Any], owner: Connection | None) -> None:
        self.name: str = found["name"]
        self.layers: list[str] = found["layers"]
        self.changeset: str | None = found["changeset"]
        self.changes: Changes | None = None
        self.held_back: HeldBack | None = None
        self.failed = False
        self.is_blind = False  # Its denials go to a model, and must tell nothing about files that the cell cannot see.
        self._id = found["id"]
        self.connections = ConnectionPool(self._attach, path)
        self._to_daemon = ConnectionPool(lambda wait: daemon.connect(wait, path, start=False))
        self._path = path
        self._owners = [owner] if owner else []
        self._decider: Decider | None = None
        self._closed = self._has_lifetime = False
        self._has_gate = "gate" in self.layers or "veth" in self.layers
        self.is_plain = not self._has_gate  # Nothing has to be fetched or checked after a command.

    @classmethod
    async def create(
        cls, wait: Wait, name: str | None, policy: Mapping[str, object], lifetime: float | None = None
    ) -> OpenCell:
        (params, decider), path = prepare(wait, policy), places.socket_path()
        if lifetime is not None:
            params["lifetime"] = checked_seconds("`lifetime`", lifetime)
        owner = await daemon.connect(wait, path)
        try:
            created = await owner.call(wait, "cell.create", {**params, "name": name})
            cell = cls(path, created, owner)
            cell._has_lifetime = lifetime is not None
            if decider and cell._has_lifetime:
                await owner.call(wait, "cell.supervise", {"cell": cell._id})
            cell.connections.keep(await cell._attach(wait))
        except BaseException:
            owner.close()
            raise
        if decider:
            cell._decider, cell.is_plain = decider, False
            decider.serve_in_thread(owner)
            weakref.finalize(cell, _hang_up, owner)  # That thread keeps the connection alive.
        return cell

    @classmethod
    async def attach(cls, wait: Wait, name: str) -> OpenCell:
        path = places.socket_path()
        connection, found = await daemon.attach(wait, path, name)
        cell = cls(path, found, None)
        cell.connections.keep(connection)
        return cell

    def ask_through(self, prompt: Prompt) -> bool:
        """Put the questions of `ask` to this prompt, in place of the terminal. Return whether there can be any."""
        if self._decider:
            self._decider.prompt = prompt
        return self._decider is not None

    def check_open(self) -> None:
        if self._closed:
            raise CellLost(f"the cell {self.name!r} has ended", "Open a new one.")

    async def _attach(self, wait: Wait) -> Connection:
        self.check_open()
        try:
            return (await daemon.attach(wait, self._path, self._id))[0]
        except NotFound:
            self._closed = True
            self.check_open()
            raise

    async def run(
        self,
        wait: Wait,
        params: dict[str, Any],
        data: bytes | str | None,
        limit: int | None,
        text: bool,
        listeners: Listeners | None = None,
    ) -> Result[Any]:
        began = time.time()
        result = await self.connections.use(wait, "exec", params, data, limit, text, listeners)
        if self._decider:
            self._decider.raise_error()
        if self._has_gate or type(result.denials) is Unfetched:
            result.denials = await self.denials(wait, began)
        if result.exit_code and _needs_pipes(params, checked_input(data, limit), limit):
            await add_leads(partial(self._fetch_leads, wait), result, params)
        return result

    async def complete(self, wait: Wait, result: Result[Any], began: float) -> None:
        """Add what only the daemon knows to the result of a session's step."""
        if self._decider:
            self._decider.raise_error()
        if self._has_gate or type(result.denials) is Unfetched:
            result.denials = await self.denials(wait, began)

    async def add_denials(
        self, wait: Wait, result: Result[Any], since: float, params: dict[str, Any], tail: Tail
    ) -> None:
        """Complete a spawned command's result. One that has succeeded does not wait for the gate's list."""
        if type(result.denials) is Unfetched or (self._has_gate and result.exit_code):
            result.denials = await self.denials(wait, since)
        await add_leads(partial(self._fetch_leads, wait), result, params, tail)

    async def _fetch_leads(self, wait: Wait, params: dict[str, Any]) -> Any:
        return await self.call_daemon(wait, "policy.denials", blind=self.is_blind, **params)

    async def denials(self, wait: Wait, since: float) -> list[Denial]:
        with suppress(NotFound, CellLost):  # It may have ended just now, and the result still counts.
            return make_denials(await self.call_daemon(wait, "cell.denials", since=since, blind=self.is_blind))
        return []

    async def tighten(self, wait: Wait, policy: Mapping[str, object]) -> None:
        await self.call_daemon(wait, "cell.tighten", policy=resolve_values(policy))

    async def read(self, wait: Wait, path: Path, max_size: int, user: User = None) -> bytes:
        params = {"path": word(path), "max_size": max_size, **user_param(user)}
        result = await self.connections.use(wait, "file.read", params, None, max_size, False)
        check_file(result, path)
        return bytes(result.stdout)

    async def write(self, wait: Wait, path: Path, data: bytes | str, mode: int | None, user: User = None) -> None:
        params = {"path": word(path), "mode": mode, **user_param(user)}
        check_file(
            await self.connections.use(wait, "file.write", params, data, 0, False),
            path,
        )

    async def jobs(self, wait: Wait) -> list[Job]:
        return [
            Job(job["id"], job["command"], job["age_s"], {one["pid"]: one["command"] for one in job["processes"]})
            for job in await self.call_daemon(wait, "job.list")
        ]

    async def call_daemon(self, wait: Wait, method: str, **params: object) -> Any:
        """Make a request about this cell through the daemon, which checks the monitor's answer."""
        self.check_open()
        with await take_turn(wait, self._path, (self._path, "calls"), CALL):
            connection = self._to_daemon.take_idle() or await self._to_daemon.connect(wait)
            try:
                answer = await connection.call(wait, method, {"cell": self._id, **params})
            except BaseException:
                connection.close()
                raise
            self._to_daemon.keep(connection)
        return answer

    async def extend(self, wait: Wait, seconds: float) -> float:
        return float(await self.call_daemon(wait, "cell.extend", seconds=checked_seconds("`seconds`", seconds)))

    def disown(self) -> None:
        """Make `close` leave the cell running."""
        if self._owners and not self._has_lifetime:
            raise InvalidRequest(f"the cell {self.name!r} ends with its client", "Open it with `lifetime`.")
        while self._owners:
            _hang_up(self._owners.pop())

    async def destroy(self, wait: Wait) -> None:
        """End a cell that `close` would leave running."""
        if not self._owners:
            with suppress(NotFound, CellLost):
                self._note_end(await self.call_daemon(wait, "cell.destroy", failed=self.failed))

    def _note_end(self, ended: dict[str, Any]) -> None:
        self.changes = ended["changes"] and make_changes(ended["changes"])
        self.held_back = ended["held_back"] and from_reply(HeldBack, ended["held_back"])

    async def close(self, wait: Wait) -> None:
        self._closed = True
        self.connections.close()
        self._to_daemon.close()
        try:
            owner = self._owners.pop()
        except IndexError:
            return
        connection = None if self._decider else owner  # The decider's thread reads that one, and closes it.
        try:
            if owner.usable:
                connection = connection or await self._to_daemon.connect(wait)
                self._note_end(await connection.call(wait, "cell.destroy", {"cell": self._id, "failed": self.failed}))
        except (NotFound, CellLost):
            pass
        finally:
            _hang_up(owner)
            if connection:
                connection.close()
        if self._decider:
            self._decider.raise_error()


def _hang_up(connection: Connection) -> None:
    with suppress(OSError):  # Another thread has just closed it.
        connection.hang_up()


def check_file(result: Result[Any], path: Path) -> None:
    if result.exit_code or result.truncated:
        killed = errno.ENOMEM if result.oom_killed else errno.EINTR
        code = killed if result.signal else result.exit_code or errno.EFBIG
        raise file_error(code, os.fsdecode(path))
