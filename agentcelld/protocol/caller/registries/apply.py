"""Adding the user's package indexes to a policy."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from agentcelld.protocol.caller.host_programs import HostPrograms, working_folder
from agentcelld.protocol.caller.registries import cargo, go, npm, pip, uv
from agentcelld.protocol.caller.registries.access import SECRET_PREFIX, Access
from agentcelld.protocol.caller.registries.settings import Settings
from agentcelld.protocol.errors import InvalidPolicy

_CREDENTIAL = re.compile(r"://[^/\s]+@|_auth|token|password", re.IGNORECASE)
_TOOLS: dict[str, Callable[[Access, Settings], None]] = {
    "pip": pip.add,
    "uv": uv.add,
    "npm": npm.add,
    "cargo": cargo.add,
    "Go": go.add,
}


def add_registries(policy: dict[str, Any], caller: dict[str, Any]) -> dict[str, str]:
    """Add rules to `policy` and settings to `caller`, and return the values of the new secrets."""
    if policy.get("net") not in (None, "gate"):
        raise InvalidPolicy(f"`registries` cannot be enforced with net={policy['net']}", "Leave out one of them.")
    if any(str(rule).startswith(SECRET_PREFIX) for rule in policy.get("secret", ())):
        raise InvalidPolicy(f"`secret`: names that start with {SECRET_PREFIX} are taken", "Choose another.")
    settings, project = Settings(HostPrograms(policy)), policy.get("project") or working_folder()
    with ThreadPoolExecutor(len(_TOOLS)) as threads:
        found = list(threads.map(lambda tool: _ask(Access(tool, project), settings), _TOOLS))
    secrets: dict[str, str] = {}
    for access in found:
        secrets |= access.secrets
        authorities = filter(os.path.isfile, map(settings.checked, access.authorities))
        access.caller["network"] += [("SSL_CERT_FILE", path) for path in authorities]
        for target, additions in ((policy, access.keys), (caller, access.caller)):
            for key, values in additions.items():
                known = target.get(key, [])
                target[key] = known + (new := [value for value in dict.fromkeys(values) if value not in known])
                if target is policy:
                    caller["registry_rules"] = caller.get("registry_rules", []) + [(key, rule) for rule in new]
    # A token may be encoded in its file, so each file that could hold one reads as empty if a grant shows it.
    texts = settings.texts.items()
    caller["secret_files"] = sorted(path for path, text in texts if _may_hold_a_token(path, text, secrets))
    return secrets


def _ask(access: Access, settings: Settings) -> Access:
    try:
        _TOOLS[access.tool](access, settings)
    except (ValueError, TypeError, LookupError, AttributeError):  # The error may quote a token.
        remedy = f"Check that {access.tool} itself works from /, or take it off your PATH."
        raise InvalidPolicy(f"`registries`: a setting of {access.tool}'s has the wrong form", remedy) from None
    except OSError as error:
        raise InvalidPolicy(f"`registries`: {error.filename}: {error.strerror}", "Check that path.") from None
    return access


def _may_hold_a_token(path: str, text: str, secrets: dict[str, str]) -> bool:
    is_scrubbed = path.startswith(("/etc/", "/usr/"))  # A cell's copy of those has no credentials.
    return not is_scrubbed and bool(_CREDENTIAL.search(text) or any(value in text for value in secrets.values()))
