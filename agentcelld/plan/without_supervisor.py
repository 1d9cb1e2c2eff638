"""What a cell can have where no call can be trapped.

The kernel allows one seccomp listener for a process and all its descendants. If the daemon has inherited one, its cells
get no supervisor. They do without what only assists, and a policy that relies on a verdict is refused. Trapping with
ptrace would be no way out: the inherited filter outranks it, so any call that that filter traps would pass unseen.
"""

from agentcelld.plan.spec import PathLayer
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.policy import Policy

_CAUSE = "the daemon runs under a seccomp filter that has a listener already, and the kernel allows no second one"
_GET_SUPERVISOR = (
    "For a supervisor, start the daemon outside that filter. On WSL2, set networkingMode=NAT in .wslconfig and run "
    "`wsl --shutdown`."
)


def refusal(what: str, instead: str) -> Unsupported:
    return Unsupported(f"{what} needs the supervisor, but {_CAUSE}", f"{instead} {_GET_SUPERVISOR}")


def check_policy(policy: Policy) -> None:
    if policy.is_landlock_tier:
        raise refusal("the landlock tier", "Use isolation=full.")
    if "supervisor" in policy.require:
        raise refusal("`require`", "Take it out of `require`.")
    if policy.hide:
        raise refusal("`hide`", "Move those files out of the grants.")
    if policy.explain:
        raise refusal("`explain`", "Leave it out. `agentcell why` works without it.")
    if policy.audit:
        raise refusal("`audit`", "Leave it out, or get these events from the root helper.")
    for kind in policy.decide:
        if kind in ("exec", "syscall"):
            raise refusal(f"`decide` on {kind}", "Decide on less: decide_on=['connect', 'http'].")


def check_paths(paths: PathLayer) -> None:
    """Mounts alone cannot protect a name that does not exist yet, or a file that the host replaces."""
    for root in paths.roots:
        if root.guarded:
            instead = (
                "Give `--changes commit` with `--project` or `--overlay`, which applies the edits when the command has "
                "succeeded. Or let the command change those files, with --include-protected."
            )
            raise refusal(f"protecting git's hooks and other settings while {root.src} is written in place", instead)
    if any(root.in_place for root in paths.roots) and not paths.hides:
        raise refusal("keeping the files in a writable grant yours, under a writable root,", "Grant it with `overlay`.")
    instead = "Move the env file out of the grants, or give --no-toolchains if it is a toolchain's file."
    raise refusal("hiding an env file or a file of credentials in a grant", instead)
