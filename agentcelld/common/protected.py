"""The names of files that programs on the host run or obey without being asked.

A pattern matches at any depth, in any case of ASCII letters, together with all that is below it. It has one or more
components, and a component has at most one `*` and no other wildcard, so that native code can match it too.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

RUN_BY_TOOLS, OBEYED_BY_GIT = "an editor, agent or shell runs it", "git obeys it"

_EDITORS = """
    .vscode .idea .run .fleet .zed .theia .helix .devcontainer .devcontainer.json *.code-workspace *.sublime-project
    .exrc .vimrc _vimrc .gvimrc .lvimrc .vim .nvimrc .nvim.lua .lazy.lua .neoconf.json .dir-locals.el .dir-locals-2.el
"""
_AGENTS = """
    .claude .claude.json .mcp.json .codex .cursor .gemini .qwen .windsurf .devin .continue .roo .kilo .kilocode .kiro
    kilo.json kilo.jsonc .opencode .opencode.json opencode.json opencode.jsonc .crush.json crush.json .aider.conf.yml
    .aider.model.settings.yml .aider.model.metadata.json .aider.tags.cache.v* tui.json tui.jsonc
    .cline .clinerules/hooks .amazonq .amp .augment .factory .junie .trae .pi .openhands .agents
    .codebuddy .iflow .qoder .tabnine
    .github/hooks .github/copilot/settings*.json .github/mcp.json .github/lsp.json
"""
_SHELLS = """
    .envrc .envrc.local .envrc.private .direnv .autoenv .autoenv.zsh .autoenv_leave.zsh
    .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .zshrc .zshenv .zprofile .zlogin .zlogout
    .config/fish mise.toml mise.*.toml .mise.toml .mise.*.toml .miserc.toml .rtx.toml .rtx.*.toml .mise
    mise/config.toml mise/config.*.toml mise/conf.d .config/mise .config/mise.toml .config/mise.*.toml
    .config/miserc.toml
"""
_HOOK_MANAGERS = """
    .githooks .husky .huskyrc .huskyrc.* husky.config.* .pre-commit-config.yaml .pre-commit-config.yml prek.toml
    .lefthook .lefthook-local hk.pkl hk.local.pkl hk.toml hk.yaml hk.yml hk.json .overcommit.yml
    .local-overcommit.yml .git-hooks .simple-git-hooks.* simple-git-hooks.json simple-git-hooks.*js
    .lintstagedrc .lintstagedrc.* lint-staged.config.* captainhook.json .cargo-husky .rusty-hook.toml rusty-hook.toml
    .vite-hooks
"""
_LEFTHOOK = [
    f"{dot}lefthook{local}.{kind}"
    for dot in ("", ".")  # The names without a dot cover those in `.config` too.
    for local in ("", "-local")
    for kind in ("yml", "yaml", "toml", "json", "jsonc")
]

SETTINGS: tuple[str, ...] = (*_EDITORS.split(), *_AGENTS.split(), *_SHELLS.split())
FOR_GIT: tuple[str, ...] = (".gitconfig", ".gitmodules", *_HOOK_MANAGERS.split(), *_LEFTHOOK)
# Packages ship their authors' settings, which no tool reads there. Git folders below these are still protected.
DEPENDENCIES: tuple[str, ...] = ("node_modules", "site-packages")

_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}
_PATTERNS = [
    (pattern.split("/"), reason)
    for patterns, reason in ((SETTINGS, RUN_BY_TOOLS), (FOR_GIT, OBEYED_BY_GIT))
    for pattern in patterns
]
MOST_COMPONENTS = max(len(pattern) for pattern, _ in _PATTERNS)
# Nearly every name fails these three quick tests, and is never compared with each pattern.
_NAMES = {pattern[-1] for pattern, _ in _PATTERNS}
_STARTS = tuple(name.partition("*")[0] for name in _NAMES if "*" in name[1:])
_ENDS = tuple(name[1:] for name in _NAMES if name[0] == "*")


def protected_top(parts: Sequence[str]) -> tuple[int, str] | None:
    """How many leading components of a path make up its outermost protected entry, and why that is protected."""
    names = [part.lower() if part.isascii() else part.translate(_LOWER) for part in parts]
    for count, name in enumerate(names, 1):
        if name in DEPENDENCIES:
            return None
        if may_end_a_pattern(name):
            for pattern, reason in _PATTERNS:
                if len(pattern) <= count and all(map(_matches, pattern, names[count - len(pattern) : count])):
                    return count, reason
    return None


def may_end_a_pattern(name: str) -> bool:
    """Quickly test whether a name, in lower case, could be the last component of a pattern."""
    return name in _NAMES or name.startswith(_STARTS) or name.endswith(_ENDS)


def protected_link(parts: Sequence[str]) -> str:
    """Why a link at this path is protected although a folder there is not, or nothing.

    A link named `.config` would choose what `.config/mise` is.
    """
    names = [part.translate(_LOWER) for part in parts]
    if not any(name in DEPENDENCIES for name in names):
        for pattern, reason in _PATTERNS:
            if any(names[-count:] == pattern[:count] for count in range(1, len(pattern))):
                return reason
    return ""


def _matches(component: str, name: str) -> bool:
    start, star, end = component.partition("*")
    if not star:
        return name == component
    return len(name) >= len(start) + len(end) and name.startswith(start) and name.endswith(end)
