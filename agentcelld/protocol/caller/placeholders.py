"""What a cell gets in place of a secret.

Programs save a key, or remember that its use was approved, so a placeholder has to be the same in every run. It is an
HMAC of the secret's name and hosts under a random key of the user's. The value plays no part, so nothing of it shows.
"""

import hmac
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from agentcelld.protocol.caller.places import state_folder

PREFIX = "agentcell-secret-"


def placeholder(name: str, rules: Iterable[str]) -> str:
    """`rules` are those of the policy's `secret`. The first host for this name counts, so that more can be added."""
    host = next(rule.partition("@")[2] for rule in rules if rule.startswith(f"{name}@"))
    text = f"{name}@{host.lower().removesuffix(':443').removesuffix('.')}"
    return PREFIX + hmac.digest(_key(), text.encode(), "sha256")[:16].hex()


def refresh_placeholder(of_access_token: str) -> str:
    return of_access_token.replace(PREFIX, "agentcell-refresh-")


def unsigned(id_token: str) -> str:
    """Programs read the account's name and plan from an ID token. Without its signature it proves nothing."""
    claims, dot, _ = id_token.rpartition(".")
    return f"{claims}{dot}agentcell"


def _key() -> bytes:
    path = os.path.join(state_folder(), "placeholder-key")
    if not os.path.exists(path):
        os.makedirs(state_folder(), 0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=state_folder(), buffering=0) as new, suppress(FileExistsError):
            new.write(os.urandom(32))
            os.fsync(new.fileno())
            os.link(new.name, path)  # The first of two processes wins, and neither reads half a key.
    with open(path, "rb") as file:
        return file.read()
