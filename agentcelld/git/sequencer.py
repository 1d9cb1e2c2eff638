"""The state of a rebase, a cherry-pick or `git am`, some of which names commands for `--continue` to run."""

import re

_STEP = re.compile(
    rb"[ \t]*(#.*|(pick|p|reword|r|edit|e|squash|s|fixup|f|drop|d|revert|label|l|reset|t|merge|m|update-ref|u)[ \t].*"
    rb"|break|b|noop)?\r?"
)
_STRATEGY = rb"(ort|recursive|resolve|octopus|ours|subtree)"
_OPTION = re.compile(
    rb"\[options\]|\t(no-commit|edit|signoff|record-origin|allow-[a-z-]+|[a-z]+-redundant-commits|mainline"
    rb"|default-msg-cleanup|strategy-option) = [\w=-]+|\tgpg-sign = [\w@.+-]*|\tstrategy = %b|" % _STRATEGY
)
_APPLY_OPTIONS = re.compile(rb"( *'(-[Cp]\d+|--whitespace=[a-z-]+|--ignore-(space-change|whitespace)|--reject)')*\s*")
_WHOLE_FILES = {
    "strategy": re.compile(_STRATEGY + rb"\n?"),
    "apply-opt": _APPLY_OPTIONS,
    "opencode": re.compile(rb"[0-9a-f]{0,64}\n?"),  # not git's own: the id by which OpenCode knows the repository
}


def harmless_part(name: str, content: bytes) -> bytes | None:
    """The content of the file with this name, without all that runs a command. None if nothing can be kept."""
    if name.endswith("todo"):
        return b"\n".join(line if _STEP.fullmatch(line) else b"# " + line for line in content.split(b"\n"))
    if name == "merge_rr":
        return b""
    if name == "opts":
        return b"\n".join(filter(_OPTION.fullmatch, content.split(b"\n")))
    pattern = _WHOLE_FILES.get(name)
    return content if pattern and pattern.fullmatch(content) else None
