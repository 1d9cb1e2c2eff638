"""What `nested` changes in a plan, and the keys that it cannot be combined with.

Landlock's rules for files forbid every mount, so such a cell has none, and rests on its mounts and the supervisor.
`supervisor/nested/` says how those hold.
"""

import errno

from agentcelld.kernel import mount
from agentcelld.kernel.bpf_assembler import ALLOW, ANY_BIT, EQUALS, NOTIFY, If, Verdict, fail_with
from agentcelld.plan.host import Host
from agentcelld.plan.without_supervisor import refusal
from agentcelld.protocol.errors import Unsupported
from agentcelld.protocol.policy import Policy

ALLOWED = frozenset({"unshare", "clone", "setns", "mount", "umount2", "pivot_root", "chroot", "mount_setattr"})
# Programs fall back to `mount`, of which the filter can tell what it does.
UNSUPPORTED: dict[str, Verdict] = dict.fromkeys(
    ["fsopen", "fsconfig", "fsmount", "fspick", "open_tree", "open_tree_attr", "move_mount"], fail_with(errno.ENOSYS)
)
# As `mount.makes_file_system`.
_PROPAGATES = If(3, ANY_BIT, mount.MS_MAGIC_BIT, NOTIFY, If(3, ANY_BIT, mount.MS_PROPAGATION, ALLOW, NOTIFY))
TRAPPED: dict[str, Verdict] = {"mount": If(3, ANY_BIT, mount.MS_EXISTING, ALLOW, _PROPAGATES)}
UNDER_PATH_LAYER: dict[str, Verdict] = {
    **dict.fromkeys(["openat2", "landlock_add_rule", "landlock_restrict_self"], NOTIFY),
    "prctl": If(0, EQUALS, 29, fail_with(0)),  # PR_SET_TIMERSLACK, which would remove the mark of `own_rules.py`
}


def check_policy(policy: Policy, host: Host) -> None:
    conflicts = {
        "`decide` on exec": ("exec" in policy.decide, "a command could give any program any path"),
        "`secure`": (policy.secure, "a command could mount a denied file under another path"),
        "`deny`": (policy.deny, "a command could mount a denied file under another path"),
        "`require` landlock": ("landlock" in policy.require, "Landlock's rules for files forbid mounts"),
        "`uid` 0": (policy.uid == 0, "the kernel lets no nested namespace map a root that has no capabilities"),
        **{
            f"`allow_syscall` {name}": (True, "a command could make mounts that the supervisor has not checked")
            for name in policy.allow_syscall
            if name in UNSUPPORTED
        },
    }
    for key, (is_given, reason) in conflicts.items():
        if is_given:
            raise Unsupported(f"`nested` cannot be combined with {key}, since {reason}", "Leave one of them out.")
    if not host.can_supervise:
        raise refusal("`nested`", "Leave it out.")
