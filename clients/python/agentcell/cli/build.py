"""`agentcell image build`."""

import json
import os
import sys
from dataclasses import asdict

from agentcell._build import builder
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell.cli.image_progress import LayerBars
from agentcelld.protocol.caller import flags


def build(parsed: flags.Arguments) -> int:
    options, bars = parsed.options, LayerBars()
    pairs = [word.partition("=") for word in options.get("build_arg", ())]
    request = builder.Request(
        parsed.words[0],
        options.get("tag", ()),
        "/dev/stdin" if options.get("file") == "-" else options.get("file"),
        {
            name: value if has_value else os.environ[name]
            for name, has_value, value in pairs
            if has_value or name in os.environ
        },
        options.get("target"),
        options.get("cache", True),
        flags.number(parsed, "timeout", 0.0, least=0.001) or None,
        parsed.policy,
    )

    def show(text: str) -> None:
        bars.clear()
        print(text, end="", file=sys.stderr, flush=True)

    try:
        image = run_blocking(builder.build(blocking, request, None if options.get("quiet") else show, bars.show))
    finally:
        bars.clear()
    if options.get("json"):
        print(json.dumps(asdict(image)))
    else:
        print(image.id.removeprefix("sha256:")[:12], *image.names)
    return 0
