"""`agentcell image`."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agentcell._rpc.waiting import blocking, run_blocking
from agentcell._sdk import images
from agentcell.cli.image_progress import LayerBars
from agentcell.cli.output import duration, say, size, table
from agentcelld.protocol.caller import flags
from agentcelld.protocol.caller.image_key import as_path
from agentcelld.protocol.caller.values import absolute
from agentcelld.protocol.errors import InvalidRequest, suggest


class _Action(NamedTuple):
    usage: str
    words: range  # how many it takes
    options: tuple[str, ...]
    run: Callable[[list[str], dict[str, Any]], Any]
    show: Callable[[Any], None]  # the result, unless JSON is wanted


def main(parsed: flags.Arguments) -> int:
    name, *words = parsed.words or ["ls"]
    if name == "build":
        raise InvalidRequest("`build` has to come before its flags", "Usage: agentcell image build -t NAME DIR")
    if not (action := _ACTIONS.get(name)):
        raise InvalidRequest(f"unknown action {name!r}", suggest(name, [*_ACTIONS, "build"], "--help lists them."))
    known = (*action.options, "json")
    if len(words) not in action.words or parsed.options.keys() - known or parsed.policy:
        usage = " ".join([name, *action.usage.split(), *(f"[{flags.flag_of(option)}]" for option in known)])
        raise InvalidRequest(f"wrong arguments for image {name}", f"Usage: agentcell image {usage}")
    result = action.run(words, parsed.options)
    if parsed.options.get("json"):
        print(json.dumps(result))
    else:
        action.show(result)
    return 0


def ask(method: str, **params: object) -> Any:
    bars = LayerBars()
    try:
        return run_blocking(images.ask(blocking, method, bars.show, **params))
    finally:
        bars.clear()


def _import(words: list[str], _: dict[str, Any]) -> Any:
    path, *name = words
    return ask("import", path=absolute("image", as_path(path) or path), name=name[0] if name else None)


def _short(image_id: str) -> str:
    return image_id.removeprefix("sha256:")[:12]


def _age(created: str) -> str:
    with suppress(ValueError, TypeError, OverflowError):
        if (moment := datetime.fromisoformat(created)).year > 1980:  # Reproducible builds give an early date.
            return duration(max((datetime.now(UTC) - moment).total_seconds(), 0))
    return "-"


def _show_list(found: Any) -> None:
    rows = [
        [name, _short(image["id"]), _age(image["created"]), size(image["size"]), _holders(image["held_by"])]
        for image in found
        for name in image["names"] or ["-"]
    ]
    if rows:
        print(table(["NAME", "ID", "AGE", "SIZE", "HELD BY"], rows))


def _holders(holders: list[str]) -> str:
    distinct = list(dict.fromkeys(holders))
    return ", ".join(distinct[:3]) + (f" and {len(distinct) - 3} more" if distinct[3:] else "")


def _show_stored(*found: Any) -> None:
    for image in found:
        print(_short(image["id"]), *image["names"])


def _show_removal(removal: Any) -> None:
    for name in removal["names"]:
        print(f"removed the name {name}")
    for image_id in removal["images"]:
        print(f"removed {_short(image_id)}")
    for image_id, holders in removal["held"].items():
        remedy = "Close its cells and abort its changesets, and then run `agentcell image prune`."
        say(f"{_short(image_id)} stays, since it is held by {_holders(holders)}. {remedy}")
    print(f"freed {size(removal['freed'])}")


_NONE, _ONE, _TWO, _SOME = range(1), range(1, 2), range(2, 3), range(1, 2**31)
_ACTIONS = {
    "pull": _Action("REFERENCE", _ONE, (), lambda words, _: ask("pull", reference=words[0]), _show_stored),
    "import": _Action("PATH[:TAG] [NAME]", range(1, 3), (), _import, lambda found: _show_stored(*found)),
    "export": _Action(
        "IMAGE FILE",
        _TWO,
        (),
        lambda words, _: ask("export", image=words[0], path=absolute("FILE", words[1])),
        lambda _: None,
    ),
    "ls": _Action("", _NONE, ("all",), lambda _, options: ask("list", all=bool(options.get("all"))), _show_list),
    "tag": _Action("IMAGE NAME", _TWO, (), lambda words, _: ask("tag", image=words[0], name=words[1]), _show_stored),
    "rm": _Action("IMAGE...", _SOME, (), lambda words, _: ask("remove", images=words), _show_removal),
    "prune": _Action("", _NONE, ("all",), lambda _, options: ask("prune", all=bool(options.get("all"))), _show_removal),
}
