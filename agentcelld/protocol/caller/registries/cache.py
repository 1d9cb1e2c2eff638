"""Remembering slow answers between runs, in the state folder, which no cell can write. None of them is secret."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

from agentcelld.protocol.caller.places import state_folder

DAY, MINUTE = 86400, 60


def remembered(key: object, seconds: float, ask: Callable[[], list[str] | None]) -> list[str]:
    """`ask` returns None if it fails. That counts as an empty answer, and only for a minute."""
    folder = os.path.join(state_folder(), "registries")
    path = os.path.join(folder, hashlib.sha256(repr(key).encode()).hexdigest()[:32])
    with suppress(OSError, ValueError), open(path) as file:
        known = json.load(file)
        if 0 <= time.time() - os.fstat(file.fileno()).st_mtime < (MINUTE if known is None else seconds):
            return list(known or ())
    answer = ask()
    with suppress(OSError):
        for one in (state_folder(), folder):
            os.makedirs(one, 0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as new:
            json.dump(answer, new)
        os.replace(new.name, path)
    return answer or []
