"""The public classes. They check arguments in the driver, and leave the policy for a node to resolve."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from typing import Any, Literal, Self, overload

import ray

from agentcell._ray.actor import Exec
from agentcell._ray.node import Node
from agentcell._ray.scheduler import Scheduler, Work
from agentcell._rpc.params import exec_params
from agentcell._sdk.cells import MAX_FILE, MAX_OUTPUT, Argv, Env, Path, User, checked_input
from agentcell._sdk.results import Changes, Result
from agentcelld.protocol.caller.keys import check_key
from agentcelld.protocol.errors import CellLost, Error, InvalidPolicy, InvalidRequest


class Command:
    """One command of a batch. Each keyword given here replaces the batch's."""

    def __init__(
        self,
        argv: Argv = (),
        *,
        input: bytes | str | None = None,
        timeout: float | None = None,
        cwd: Path | None = None,
        **policy: object,
    ) -> None:
        given = {"input": input, "timeout": timeout, "cwd": cwd}
        self._argv = argv
        self._options = policy | {name: value for name, value in given.items() if value is not None}

    def __repr__(self) -> str:
        return f"<agentcell.ray.Command {self._argv!r}>"


class Cluster:
    """A pool on each node of the Ray cluster that this process has joined. They end on `close`, or with it.

    A node runs `slots` fresh cells at once, by default one for each CPU. Work that a node loses is started again up
    to `retries` times. With no usable node, work waits `node_wait` seconds for one.
    """

    def __init__(self, *, slots: int | None = None, retries: int = 2, node_wait: float = 120) -> None:
        _check_number("slots", 1 if slots is None else slots, int, 1)
        _check_number("retries", retries, int, 0)
        _check_number("node_wait", node_wait, float, 0)
        if not ray.is_initialized():
            raise InvalidRequest("this process has not joined a Ray cluster", "Call ray.init() first.")
        self._scheduler = Scheduler(slots, retries, node_wait)
        self._creator = os.getpid()
        atexit.register(self.close)  # before Ray's own shutdown, which was registered earlier
        try:
            self._scheduler.started.result()
        except BaseException:
            self.close()
            raise

    @property
    def nodes(self) -> dict[str, int]:
        """The slots of each node that has a pool, by Ray's node id, as last seen."""
        return {node.id: node.slots for node in self._scheduler.fleet.ready}

    # fmt: off
    @overload
    def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ..., cwd: Path | None = ...,
        max_output: int | None = ..., text: Literal[False] = ..., **policy: object,
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ..., cwd: Path | None = ...,
        max_output: int | None = ..., text: Literal[True], **policy: object,
    ) -> Result[str]: ...
    def run(
        self, argv: Argv = (), *, input: bytes | str | None = None, timeout: float | None = None,
        cwd: Path | None = None, max_output: int | None = MAX_OUTPUT, text: bool = False, **policy: object,
    ) -> Result[Any]:
        # fmt: on
        """As `agentcell.run`, on the node with the most room."""
        work = _fresh(argv, max_output, text, {"input": input, "timeout": timeout, "cwd": cwd, **policy})
        result: Result[Any] = self._do([work])[0]
        return result

    # fmt: off
    @overload
    def batch(
        self, commands: Iterable[Argv | Command], *, input: bytes | str | None = ..., timeout: float | None = ...,
        cwd: Path | None = ..., max_output: int | None = ..., text: Literal[False] = ...,
        return_errors: Literal[False] = ..., **policy: object,
    ) -> list[Result[bytes]]: ...
    @overload
    def batch(
        self, commands: Iterable[Argv | Command], *, input: bytes | str | None = ..., timeout: float | None = ...,
        cwd: Path | None = ..., max_output: int | None = ..., text: Literal[True],
        return_errors: Literal[False] = ..., **policy: object,
    ) -> list[Result[str]]: ...
    @overload
    def batch(
        self, commands: Iterable[Argv | Command], *, input: bytes | str | None = ..., timeout: float | None = ...,
        cwd: Path | None = ..., max_output: int | None = ..., text: bool = ...,
        return_errors: Literal[True], **policy: object,
    ) -> list[Result[Any] | Error]: ...
    def batch(
        self, commands: Iterable[Argv | Command], *, input: bytes | str | None = None, timeout: float | None = None,
        cwd: Path | None = None, max_output: int | None = MAX_OUTPUT, text: bool = False,
        return_errors: bool = False, **policy: object,
    ) -> list[Any]:
        # fmt: on
        """Run each command in a fresh cell, and return the results in the same order.

        The first error ends the batch and is raised. With `return_errors`, it takes its result's place.
        """
        if not isinstance(commands, Iterable):
            raise InvalidRequest("`commands` is a list of commands", "Give argument lists, or Commands.")
        shared = {"input": input, "timeout": timeout, "cwd": cwd, **policy}
        listed = (one if isinstance(one, Command) else Command(one) for one in commands)
        return self._do([_fresh(one._argv, max_output, text, shared | one._options) for one in listed], return_errors)

    def cell(self, **policy: object) -> Cell:
        """Open a cell on the node with the least load. Keywords are policy keys."""
        key = os.urandom(8).hex()
        [(node, layers)] = self._do([Work(key, _portable(policy))])
        return Cell(node, key, layers)

    def _do(self, works: list[Work], return_errors: bool = False) -> list[Any]:
        outcomes = [work.outcome for work in works]
        try:
            self._scheduler.submit(works)
            if return_errors:
                return [outcome.exception() or outcome.result() for outcome in outcomes]
            done = wait(outcomes, return_when=FIRST_EXCEPTION).done
            return [outcome.result() for outcome in outcomes if outcome in done]  # all of them, or it raises
        finally:
            self._scheduler.withdraw(works)

    def close(self) -> None:
        """End every cell and every pool. Calls under way raise CellLost."""
        atexit.unregister(self.close)
        if os.getpid() == self._creator:
            self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<agentcell.ray.Cluster of {len(self.nodes)} nodes>"


class Cell:
    """As `agentcell.Cell`, on one node. It comes from `Cluster.cell`, and raises CellLost if that node is lost."""

    def __init__(self, node: Node, key: str, layers: list[str]) -> None:
        self._node, self._key, self._layers = node, key, layers
        self._changes: Changes | None = None

    @property
    def node(self) -> str:
        """Ray's id of its node."""
        return self._node.id

    @property
    def layers(self) -> list[str]:
        return list(self._layers)

    @property
    def changes(self) -> Changes | None:
        """What became of its overlays' changes. It is set when the cell is closed."""
        return self._changes

    # fmt: off
    @overload
    def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ...,
        cwd: Path | None = ..., env: Env | None = ..., max_output: int | None = ..., text: Literal[False] = ...,
        user: User = ...,
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, argv: Argv = ..., *, input: bytes | str | None = ..., timeout: float | None = ...,
        cwd: Path | None = ..., env: Env | None = ..., max_output: int | None = ..., text: Literal[True],
        user: User = ...,
    ) -> Result[str]: ...
    def run(
        self, argv: Argv = (), *, input: bytes | str | None = None, timeout: float | None = None,
        cwd: Path | None = None, env: Env | None = None, max_output: int | None = MAX_OUTPUT, text: bool = False,
        user: User = None,
    ) -> Result[Any]:
        # fmt: on
        """Run a command and wait for it. `env` adds to the cell's environment."""
        params = exec_params(argv, cwd, env, timeout, user=user)
        command = Exec(params, checked_input(input, max_output), max_output, text)
        result: Result[Any] = self._node.ask("run", self._key, command)
        return result

    def read(self, path: Path, *, max_size: int = MAX_FILE, user: User = None) -> bytes:
        """A file's content, read with a command's rights. A relative path starts where commands do."""
        return bytes(self._node.ask("read", self._key, path, max_size, user))

    def write(self, path: Path, data: bytes | str, *, mode: int | None = None, user: User = None) -> None:
        """Write a file with a command's rights, making missing folders."""
        self._node.ask("write", self._key, path, checked_input(data, None), mode, user)

    def close(self) -> None:
        """End the cell, unless it has ended already."""
        self._close(failed=False)

    def _close(self, failed: bool) -> None:
        self._node.cells.discard(self._key)
        with suppress(CellLost):
            self._changes = self._node.ask("close", self._key, failed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._close(failed=kind is not None)

    def __repr__(self) -> str:
        return f"<agentcell.ray.Cell on node {self.node}>"


def _fresh(argv: Argv, max_output: int | None, text: bool, options: dict[str, Any]) -> Work:
    params = exec_params(argv, options.pop("cwd"), None, options.pop("timeout"))
    command = Exec(params, checked_input(options.pop("input"), max_output), max_output, text)
    return Work(command, _portable(options))


def _portable(policy: Mapping[str, object]) -> dict[str, object]:
    for key, value in policy.items():
        if key not in ("ask", "decide", "decide_on"):
            check_key(key)
        elif value:
            raise InvalidPolicy(f"`{key}`: a node cannot put questions to the driver", "Give rules instead.")
    return {key: dict(value) if isinstance(value, Mapping) else value for key, value in policy.items()}


def _check_number(name: str, value: Any, kind: type[int | float], least: int) -> None:
    if not isinstance(value, (int, kind)) or not value >= least:
        number = "a whole number" if kind is int else "a number"
        raise InvalidRequest(f"`{name}` cannot be {value!r}", f"Give {number}, {least} or more.")
