"""The paths that a repository's settings make git run or obey.

Whoever can write one of them chooses what the user's next git command runs. The answer errs on the side of too many:
an include counts whatever its condition, and so does a value that a later one overrides, since a change of branch can
bring either into force.
"""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from agentcelld.common.paths import links_on_the_way, normalise
from agentcelld.git.config import Setting, entries
from agentcelld.git.folders import Read, common_folder, configured_work_tree, submodule_folders, worktree_folders
from agentcelld.git.shell_commands import files_run_by
from agentcelld.protocol.caller.gitfiles import pointer
from agentcelld.protocol.caller.keys import OBEYED_VARIABLE
from agentcelld.protocol.errors import Unsupported

LOCATING_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", OBEYED_VARIABLE)
MOST_FOLDERS = 1024  # of submodules, and of worktrees
_MOST_CONFIG_FILES = 1024
_MOST_HOOKS = 1000  # files looked at in one hooks folder

# The subsection is left out of these names.
_COMMANDS = re.compile(
    r"""core\.(fsmonitor|sshcommand|pager|editor|askpass|gitproxy|alternaterefscommand) | sequence\.editor | pager\..*
    | filter\.(clean|smudge|process) | diff\.(external|command|textconv) | merge\.driver | interactive\.difffilter
    | (difftool|mergetool|browser|man|guitool)\.(cmd|path) | credential\.helper | (hook|trailer|tar)\.(command|cmd)
    | gpg\.(program|defaultkeycommand) | remote\.(uploadpack|receivepack) | uploadpack\.packobjectshook
    | sendemail\.(.*cmd|smtpserver) | imap\.tunnel | gc\.recentobjectshook | instaweb\.httpd | lfs\.(path|clean|smudge)
    """,
    re.VERBOSE,
)
_COMMAND_VARIABLES = """
    GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_PAGER GIT_SSH GIT_SSH_COMMAND GIT_ASKPASS GIT_EXTERNAL_DIFF GIT_PROXY_COMMAND
    SSH_ASKPASS EDITOR VISUAL PAGER
"""


def obeyed_paths(work_tree: str | None, git_folder: str, variables: Mapping[str, str], read: Read) -> list[str]:
    """Absolute paths, each of which stands for all that is below it too. They need not exist.

    A path is given as it is spelt, and so are each link on the way to it and its real path. `variables` is the
    environment in which the user runs git. Raises Unsupported if there are too many files to look at.
    """
    common = common_folder(git_folder, read)
    configs = _Configs(variables, read)
    shared = configs.settings([*_global_files(variables), f"{common}/config"], _from_variables(variables))
    given = filter(os.path.isabs, variables.get(OBEYED_VARIABLE, "").splitlines())
    paths = [*_with_links_inside(f"{common}/hooks"), *given]
    for folder, top in _work_trees(work_tree, git_folder, common, read).items():
        paths.append(f"{folder}/commondir")
        for setting in dict.fromkeys(shared + configs.settings([f"{folder}/config.worktree"], [])):
            paths += _named_by(setting, top, folder, variables)
    found: dict[str, None] = {}
    for path in dict.fromkeys([*configs.files, *paths]):
        links = list(links_on_the_way(path))
        found |= dict.fromkeys([normalise(path), *links, *([os.path.realpath(path)] if links else [])])
    return list(found)


def obeyed_names(variables: Mapping[str, str]) -> list[str]:
    """The names of files, in lower case, that the caller has added to those of `common.protected`."""
    return [line.lower() for line in variables.get(OBEYED_VARIABLE, "").splitlines() if "/" not in line]


def submodule_work_trees(git_folder: str, read: Read) -> list[str]:
    """The real paths of the work trees of its submodules, at any depth. Nothing vouches for them."""
    folders = _bounded(submodule_folders(git_folder), git_folder, "submodules")
    return [top for folder in folders if (top := configured_work_tree(folder, read))]


class _Configs:
    def __init__(self, variables: Mapping[str, str], read: Read) -> None:
        self._variables, self._read = variables, read
        self.files: list[str] = []

    def settings(self, files: list[str], given: list[Setting]) -> list[Setting]:
        """Those given, those in `files`, and those in all that they include."""
        settings, pending, seen = list(given), [*files, *self._includes(given, "/")], set()
        for path in pending:
            self.files.append(path)
            if len(pending) > _MOST_CONFIG_FILES:
                raise Unsupported(
                    f"git's settings include more than {_MOST_CONFIG_FILES} files, among them {path!r}",
                    "Remove some `include` settings.",
                )
            folder, name = os.path.split(path)
            if (content := self._read(path)) and (place := (os.path.realpath(folder), name)) not in seen:
                seen.add(place)
                settings += (found := entries(content))
                pending += self._includes(found, folder)
        return settings

    def _includes(self, settings: list[Setting], folder: str) -> list[str]:
        values = [one.value for one in settings if one.section in ("include", "includeif") and one.key == "path"]
        return [os.path.join(folder, _expand(value, self._variables)) for value in values if value]


def _global_files(variables: Mapping[str, str]) -> list[str]:
    """The usual files count even where a variable replaces them, since the user's editor may not have it set."""
    files = ["/etc/gitconfig", variables.get("GIT_CONFIG_SYSTEM", ""), variables.get("GIT_CONFIG_GLOBAL", "")]
    if home := variables.get("HOME"):
        files += [f"{home}/.gitconfig", f"{home}/.config/git/config"]
    if own := variables.get("XDG_CONFIG_HOME"):
        files.append(f"{own}/git/config")
    return [path for path in dict.fromkeys(files) if path.startswith("/") and path != os.devnull]


def _from_variables(variables: Mapping[str, str]) -> list[Setting]:
    settings = [Setting("core", "", "editor", variables.get(name, "")) for name in _COMMAND_VARIABLES.split()]
    settings.append(Setting("init", "", "templatedir", variables.get("GIT_TEMPLATE_DIR", "")))
    for variable, name in variables.items():
        if variable.startswith("GIT_CONFIG_KEY_"):
            section, _, rest = name.partition(".")
            subsection, _, key = rest.rpartition(".")
            value = variables.get(variable.replace("KEY", "VALUE"), "")
            settings.append(Setting(section.lower(), subsection, key.lower(), value))
    return settings


def _work_trees(work_tree: str | None, git_folder: str, common: str, read: Read) -> dict[str, str | None]:
    """The work tree of each git folder. Another worktree may lie inside this one, or name a path in it."""
    found = {common: os.path.dirname(common) if os.path.basename(common) == ".git" else None}
    for folder in _bounded(iter(worktree_folders(common)), common, "worktrees"):
        dot_git = pointer(read(f"{folder}/gitdir"), folder)
        found[folder] = dot_git and os.path.dirname(dot_git)
    return found | {git_folder: work_tree}


def _named_by(setting: Setting, work_tree: str | None, git_folder: str, variables: Mapping[str, str]) -> Iterator[str]:
    name, value = f"{setting.section}.{setting.key}", setting.value
    if not value:
        return
    if name == "core.hookspath":
        for start in filter(None, (work_tree, git_folder)):  # The hooks of a push run in the git folder.
            hooks = os.path.join(start, _expand(value, variables)).rstrip("/") or "/"
            if hooks != os.devnull:
                yield from _with_links_inside(hooks)
            # husky's hooks in `_` run their namesakes in the folder above.
            if os.path.basename(hooks) == "_":
                yield from _with_links_inside(os.path.dirname(hooks))
    elif name == "init.templatedir":
        yield from _with_links_inside(os.path.join(work_tree or git_folder, _expand(value, variables)))
    elif _COMMANDS.fullmatch(name) or (value.startswith("!") and setting.section in ("alias", "submodule")):
        command, known = _expand(value.removeprefix("!"), variables), {**variables, "GIT_DIR": git_folder}
        # An alias is run on request, and the files that it passes to a program are mostly the user's source.
        yield from files_run_by(command, work_tree or git_folder, known, arguments=setting.section != "alias")


def _with_links_inside(top: str) -> Iterator[str]:
    yield top
    inside = (f"{folder}/{name}" for folder, folders, files in os.walk(top) for name in files + folders)
    yield from filter(os.path.islink, islice(inside, _MOST_HOOKS))


def _expand(path: str, variables: Mapping[str, str]) -> str:
    path = path.removeprefix(":(optional)")
    if path.startswith("%(prefix)/"):
        return "/usr" + path.removeprefix("%(prefix)")
    if (path == "~" or path.startswith("~/")) and "HOME" in variables:
        return variables["HOME"] + path[1:]
    return os.path.expanduser(path)


def _bounded(folders: Iterator[str], git_folder: str, kind: str) -> list[str]:
    found = list(islice(folders, MOST_FOLDERS + 1))
    if len(found) > MOST_FOLDERS:
        raise Unsupported(f"{git_folder!r} has more than {MOST_FOLDERS} {kind}", "Remove those that are not in use.")
    return found
