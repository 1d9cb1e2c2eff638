"""`agentcell why`."""

import json
import os
import re

from agentcell._rpc import daemon
from agentcell._rpc.leads import with_caller
from agentcell._rpc.waiting import blocking, run_blocking
from agentcell.cli.daemon import call
from agentcell.cli.denials import remedy_of, target_of
from agentcelld.protocol.caller import flags, places
from agentcelld.protocol.caller.resolve import resolve
from agentcelld.protocol.caller.values import absolute
from agentcelld.protocol.errors import printable

_DEFAULT_PORTS = {"http": 80, "https": 443, "ssh": 22}


def why(parsed: flags.Arguments) -> int:
    """The status is 0 if the policy allows it, which for a path means reading it."""
    policy = with_caller(resolve(parsed.policy))
    connection = run_blocking(daemon.connect(blocking, places.socket_path()))
    rulings = call(connection, "policy.why", subject=_subject(parsed.words[0]), policy=policy)
    if parsed.options.get("json"):
        print(json.dumps(rulings))
    else:
        for ruling in rulings:
            verdict = "allowed" if ruling["allowed"] else "refused"
            print(printable(f"{ruling['kind']:<7} {target_of(ruling)}  {verdict}: {ruling['reason']}"))
            if ruling["allow"]:
                print(printable(f"        to allow it: {remedy_of(ruling)}"))
    return 0 if rulings[0]["allowed"] else 1


def _subject(word: str) -> str:
    """A bare word is a path if a file here has that name, unless it could as well be a system call."""
    scheme, is_url, rest = word.partition("://")
    if is_url and scheme in _DEFAULT_PORTS:
        place = re.split("[/?#]", rest)[0].rpartition("@")[2]
        return place if ":" in place.rpartition("]")[2] else f"{place}:{_DEFAULT_PORTS[scheme]}"
    is_call = word.isidentifier() and word.islower() and not os.path.isdir(word)
    is_path = "/" in word or word.startswith((".", "~")) or (os.path.lexists(word) and not is_call)
    return absolute("why", word) if is_path else word
