"""The path prefixes that the root helper's LSM denies a cell."""

from agentcelld.common.paths import normalise
from agentcelld.plan.layout import Layout
from agentcelld.protocol.errors import InvalidPolicy
from agentcelld.protocol.helper import LONGEST_PREFIX, MOST_PREFIXES
from agentcelld.protocol.policy import Policy, check_path

_SECURE = ("/etc/shadow", "/etc/gshadow")


def plan_prefixes(policy: Policy, layout: Layout) -> tuple[str, ...]:
    return with_prefixes(_SECURE, policy.deny, policy, layout) if policy.secure or policy.deny else ()


def with_prefixes(known: tuple[str, ...], given: tuple[str, ...], policy: Policy, layout: Layout) -> tuple[str, ...]:
    prefixes = tuple(dict.fromkeys([*known, *(form for prefix in given for form in forms_of(prefix, policy, layout))]))
    if len(prefixes) > MOST_PREFIXES:
        raise InvalidPolicy(f"a cell can be denied {MOST_PREFIXES} prefixes", "Deny a folder that holds them.")
    return prefixes


def forms_of(prefix: str, policy: Policy, layout: Layout) -> tuple[str, ...]:
    """Return a prefix as written and with its links resolved, which is what the kernel sees. `~` is the cell's home."""
    prefix = policy.in_cell(prefix)
    check_path("deny", prefix)
    forms = tuple(dict.fromkeys([normalise(prefix), layout.resolve(prefix)]))
    if any(len(form.encode(errors="replace")) > LONGEST_PREFIX for form in forms):
        raise InvalidPolicy(f"`deny`: {prefix} is longer than {LONGEST_PREFIX} bytes", "Deny a folder that holds it.")
    return forms
