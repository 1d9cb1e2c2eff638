"""The user's git settings as a cell gets them: all that hold no credential, each in the scope that it has outside.

Global settings go to the cell's ~/.gitconfig, where every git looks, and system settings to a file that
GIT_CONFIG_SYSTEM names. If the cell's home is a folder of the host's, that file takes both, and a script in front of
git keeps the global ones in force for a program that turns the system's off. The cell reads its repository's own config
itself, so what that names outside has to be put at the very path that it gives.
"""

import os
import shlex
from collections.abc import Iterator
from itertools import count

from agentcelld.common.paths import link_within, normalise, parents
from agentcelld.git.config_text import render
from agentcelld.git.credentials import may_be_credential
from agentcelld.git.effective import Entry, expand, flattened
from agentcelld.git.settings import Setting
from agentcelld.git.shell_commands import files_run_by
from agentcelld.plan.etc import GITCONFIG
from agentcelld.plan.git import signing
from agentcelld.plan.git.borrowed import Borrowed
from agentcelld.plan.git.user_git import HostPrograms, effective_settings
from agentcelld.plan.host import Host
from agentcelld.plan.layout import Layout
from agentcelld.plan.plan import Sources
from agentcelld.plan.program_files import holds_secret, read_program
from agentcelld.plan.spec import GIT_EXCLUDES, GIT_FILES, PRIVATE, File, Folder, Step
from agentcelld.protocol.policy import Policy

_IDENTITY = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "EMAIL")
_USERS_SCOPES = ("system", "global", "command")  # The last is that of variables such as GIT_CONFIG_COUNT.
_MOST_IGNORE_BYTES = 2**24
_DEFAULT_FILES = {"excludesfile": "ignore", "attributesfile": "attributes"}
_PATHS = """
    core.excludesfile core.attributesfile core.hookspath init.templatedir commit.template format.signaturefile
    gpg.allowedsignersfile gpg.revocationfile blame.ignorerevsfile mailmap.file diff.orderfile fsck.skiplist
    fetch.skiplist receive.skiplist http.sslcainfo http.sslcapath
""".split()  # noqa: SIM905
_DRIVERS = "filter.clean filter.smudge filter.process diff.textconv diff.command diff.external merge.driver".split()  # noqa: SIM905
_SCRIPTS = (".py", ".pl", ".rb", ".js", ".mjs", ".php", ".lua")  # An interpreter runs these without `#!`.
# These lead to services and files of the host's, and change no result.
_FOR_THE_HOST = ("core.fsmonitor", "maintenance.repo", "trace2.")
# GIT_CONFIG_GLOBAL cannot do this job: `git config --global` would then no longer write to the home folder.
_FRONT = """#!/bin/sh
own=:${{0%/*}}: path=:$PATH:
while [ "${{path#*"$own"}}" != "$path" ]; do path=${{path%%"$own"*}}:${{path#*"$own"}}; done
path=${{path#:}}
PATH=${{path%:}}
case ${{GIT_CONFIG_NOSYSTEM-}} in
'' | 0 | [Ff][Aa][Ll][Ss][Ee] | [Nn][Oo] | [Oo][Ff][Ff]) ;;
*) [ "${{HOME-}}" -ef {home} ] && [ -z "${{GIT_CONFIG_GLOBAL+set}}" ] &&
    export GIT_CONFIG_NOSYSTEM=0 GIT_CONFIG_SYSTEM={settings} ;;
esac
exec git "$@"
"""


def add_git(layout: Layout, policy: Policy, host: Host, sources: Sources) -> Borrowed:
    """Add what git needs to a full tier's layout, which has its grants already."""
    hides = bool(policy.hide or sources.repository.surroundings or (sources.project and policy.caller.secret_files))
    home = policy.cell_home if layout.is_free(f"{policy.cell_home}/.gitconfig") else None
    borrowed = _borrowed(layout, sources, GIT_FILES, home)
    borrowed.is_another_user = host.root
    if sources.repository.top not in (None, sources.project):  # An overlay is a file system of its own.
        borrowed.environment["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
    if (sources.project or hides) and layout.is_free(GIT_FILES):
        _Settings(policy, sources, borrowed, policy.cell_home).write(hides)
        if layout.nodes.get(GITCONFIG.dst) is not GITCONFIG:  # The policy gives its own.
            del borrowed.environment["GIT_CONFIG_SYSTEM"]
    layout.add(*borrowed.files.values())
    return borrowed


def add_git_without_mounts(layout: Layout, policy: Policy, sources: Sources, home: str) -> tuple[Borrowed, list[Step]]:
    """The same for the landlock tier. It also returns the steps that fill the cell's private folder."""
    borrowed = _borrowed(layout, sources, f"{PRIVATE}/git", None if policy.workspace else home)
    borrowed.has_mounts = False
    _Settings(policy, sources, borrowed, home).write(hides=False)
    folders = {folder for path in borrowed.files for folder in parents(path) if folder.startswith(f"{PRIVATE}/")}
    steps = {folder: Folder(folder) for folder in folders - {home}} | borrowed.files
    return borrowed, [steps[path] for path in sorted(steps)]


def _borrowed(layout: Layout, sources: Sources, place: str, home: str | None) -> Borrowed:
    writable = [grant.src for grant in sources.granted if grant.writable]
    user_home = sources.user.home if sources.project else "/"
    return Borrowed(layout, sources.snapshot, place, home, user_home, writable, sources.granted, sources.repository)


def _kind(setting: Setting) -> str:
    return f"{setting.section}.{setting.key}"


def _required_filters(entries: tuple[Entry, ...]) -> list[Setting]:
    """Return defaults that make git fail if a filter cannot run in the cell. It would store the file unfiltered."""
    settings = [one.setting for one in entries if one.setting.section == "filter"]
    settled = {one.subsection for one in settings if one.key in ("required", "process")}
    names = dict.fromkeys(one.subsection for one in settings if one.key == "clean" and one.value)
    defaults = (
        Setting("filter", name, key, value)
        for name in names
        for key, value in (("required", "true"), ("smudge", "cat"))  # A required filter needs both directions.
        if name not in settled
    )
    return [one for one in defaults if not may_be_credential(one)]


class _Settings:
    def __init__(self, policy: Policy, sources: Sources, borrowed: Borrowed, home: str) -> None:
        self._policy, self._sources, self._borrowed, self._home = policy, sources, borrowed, home
        self._numbers = count(1)
        self._chosen_by_cells: set[str] = set()  # config files that a cell could have included

    def write(self, hides: bool) -> None:
        borrowed = self._borrowed
        system, own, command = self._of_the_user() if self._sources.project else ([], [], [])
        if hides:
            borrowed.files[GIT_EXCLUDES] = File(GIT_EXCLUDES, self._ignore_rules(system + own + command) + b"\n")
            for scope in (system, own, *[command] * bool(command)):
                scope.append(Setting("core", "", "excludesfile", GIT_EXCLUDES))
        if own and not (borrowed.cell_home and borrowed.write_at(f"{self._home}/.gitconfig", render(own))):
            system += own
            if self._sources.project:
                self._put_in_front_of_git(own)
        # A git that is run by its full path, with the system's settings off, falls back on EMAIL and /etc/passwd.
        identity = {one.name: one.value for one in system}
        if email := identity.get("user.email"):
            borrowed.environment.setdefault("EMAIL", email)
            borrowed.full_name = identity.get("user.name", "")
        borrowed.environment["GIT_CONFIG_SYSTEM"] = borrowed.write("system", render(system))
        if command:
            file = borrowed.write("command", render(command))
            borrowed.environment |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "include.path"}
            borrowed.environment["GIT_CONFIG_VALUE_0"] = file

    def _put_in_front_of_git(self, own: list[Setting]) -> None:
        borrowed, layout = self._borrowed, self._borrowed.layout
        if not self._policy.has_host_system:  # One that has no git must not seem to have it.
            places = [layout.resolve(f"{top}/bin/git") for top in ("/usr/local", "/usr", "")]
            found = filter(None, map(layout.host_path, places))
            if not (any(map(layout.has_below, places)) or any(map(borrowed.snapshot.stat, found))):
                return
        script = _FRONT.format(home=shlex.quote(self._home), settings=shlex.quote(borrowed.write("own", render(own))))
        borrowed.programs = os.path.dirname(borrowed.write("bin/git", os.fsencode(script), 0o755))

    def _ignore_rules(self, settings: list[Setting]) -> bytes:
        """The user's global ignore file, as the cell would read it. git takes only one, so hidden files are added."""
        named = [one.value for one in settings if one.name == "core.excludesfile"]
        if not named:
            return b""
        layout, top = self._borrowed.layout, self._sources.repository.top or "/"
        path = os.path.join(top, named[-1].removeprefix(":(optional)"))
        if link_within(path, self._borrowed.within_reach):  # A cell may have pointed it at a hidden file.
            return b""
        source = layout.host_path(layout.resolve(path))
        return (source and self._borrowed.snapshot.read(source, _MOST_IGNORE_BYTES)) or b""

    def _of_the_user(self) -> tuple[list[Setting], list[Setting], list[Setting]]:
        """Return the settings of the user's three scopes, and borrow all that they and the repository need."""
        user, repository, borrowed = self._sources.user, self._sources.repository, self._borrowed
        programs = HostPrograms(user, borrowed.writable, borrowed.snapshot)
        entries = effective_settings(programs, user, repository, borrowed.snapshot)
        system, own, command = (
            list(self._carried(tuple(one for one in entries if one.scope == scope))) for scope in _USERS_SCOPES
        )
        if template := user.variables.get("GIT_TEMPLATE_DIR"):
            command.append(self._with_path(Setting("init", "", "templatedir", template)))
        for key, name in _DEFAULT_FILES.items():
            path = f"{user.folder('XDG_CONFIG_HOME', '.config')}/git/{name}"
            if all(one.name != f"core.{key}" for one in system + own) and borrowed.may_read(path):
                borrowed.show(path)
                own.insert(0, Setting("core", "", key, path))
        if repository.common and not self._policy.include_protected:
            self._borrow_for_repository([one for one in flattened(entries) if one.scope in ("local", "worktree")])
            borrowed.show_own_hooks(repository.common)
            borrowed.show_alternates(repository.common)
        # What holds only on some branch counts too, unless it is also set for all.
        settings = (one.setting for one in (*flattened(entries), *entries))
        values = {one.name: one.value for one in settings if not may_be_credential(one)}
        self._borrow_drivers(flattened(entries))
        signing.lend_gpg_agent(values, user, programs, borrowed)
        borrowed.environment |= {name: value for name, value in user.variables.items() if name in _IDENTITY}
        return _required_filters(entries) + system, own + signing.wrap_signer(values, borrowed), command

    def _carried(self, entries: tuple[Entry, ...]) -> Iterator[Setting]:
        borrowed = self._borrowed
        for entry in entries:
            setting = entry.setting
            is_open = self._policy.include_protected and borrowed.is_writable(entry.origin)
            if is_open or entry.origin in self._chosen_by_cells:
                self._chosen_by_cells.add(entry.included)
            if entry.origin in self._chosen_by_cells and not is_open:
                continue
            if entry.on_branch:
                content = render(self._carried(entry.on_branch))
                yield setting._replace(value=borrowed.write(f"branch-{next(self._numbers)}", content))
            elif not entry.included:
                yield from (one if is_open else self._with_path(one) for one in self._kept(setting))

    def _kept(self, setting: Setting) -> Iterator[Setting]:
        kind = _kind(setting)
        if may_be_credential(setting):
            required = Setting("filter", setting.subsection, "required", "true")
            if setting.section == "filter" and not may_be_credential(required):
                yield required  # Or git would store unfiltered what it should encrypt.
        elif setting.key == "proxy":
            yield from [setting] * (self._policy.network == "host")  # Any other cell could not reach it.
        elif setting.section and setting.key and not kind.startswith(_FOR_THE_HOST):
            yield setting

    def _with_path(self, setting: Setting) -> Setting:
        """Borrow the file that a global setting names, and return the setting as the cell needs it."""
        borrowed, kind = self._borrowed, _kind(setting)
        spelt = setting.value.removeprefix(":(optional)")
        if kind not in (*_PATHS, "user.signingkey"):
            return setting
        if not os.path.isabs(path := expand(spelt, borrowed.user_home)):
            if kind == "core.hookspath" and (top := self._sources.repository.top) and borrowed.surroundings:
                borrowed.show(f"{top}/{path}")
            return setting
        if kind == "user.signingkey":
            key = signing.public_ssh_key(path, borrowed)
            return (
                setting._replace(value=borrowed.write(f"key-{next(self._numbers)}.pub", key, 0o600)) if key else setting
            )
        (borrowed.show_hooks if kind == "core.hookspath" else borrowed.show)(path)
        return setting._replace(value=setting.value.removesuffix(spelt) + path)

    def _borrow_drivers(self, entries: Iterator[Entry]) -> None:
        """Show the scripts that filters and the drivers for diffs and merges name by their paths."""
        borrowed = self._borrowed
        for entry in (one for one in entries if _kind(one.setting) in _DRIVERS and not may_be_credential(one.setting)):
            is_users_own = entry.scope in _USERS_SCOPES and entry.origin not in self._chosen_by_cells
            if self._policy.include_protected and (not is_users_own or borrowed.is_writable(entry.origin)):
                continue
            paths, places = (
                files_run_by(entry.setting.value, os.devnull, {"HOME": home, "PATH": os.devnull}, arguments=False)
                for home in (borrowed.user_home, self._home)
            )
            for path, at in zip(paths, places, strict=False):
                if borrowed.may_read(path) and (path.endswith(_SCRIPTS) or read_program(path)):
                    borrowed.snapshot.stat(path, "content")
                    if not holds_secret(path):
                        borrowed.show(path, at)

    def _borrow_for_repository(self, entries: list[Entry]) -> None:
        borrowed, top = self._borrowed, self._sources.repository.top or "/"
        places: dict[str, str] = {}  # where the cell's git will look for each included file
        for entry in entries:
            kind, spelt = _kind(entry.setting), entry.setting.value.removeprefix(":(optional)")
            if entry.included:
                beside = os.path.dirname(places.get(entry.origin, entry.origin))
                places[entry.included] = os.path.join(beside, expand(spelt, self._home))
            elif spelt and kind in (*_PATHS, "user.signingkey"):
                path, at = (os.path.join(top, expand(spelt, home)) for home in (borrowed.user_home, self._home))
                if kind != "user.signingkey":
                    (borrowed.show_hooks if kind == "core.hookspath" else borrowed.show)(path, at)
                elif (key := signing.public_ssh_key(path, borrowed)) and not borrowed.write_at(at, key, 0o600):
                    borrowed.show(path, at)
        self._borrow_included(entries, places)

    def _borrow_included(self, entries: list[Entry], places: dict[str, str]) -> None:
        """Give the cell each file that its repository includes, without the credentials."""
        borrowed, top = self._borrowed, self._sources.repository.top
        kept: dict[str, list[Setting]] = {path: [] for path in places}
        whole = set(places)
        for entry in (entry for entry in entries if entry.origin in places):
            settings = [entry.setting] if entry.included else list(self._kept(entry.setting))
            kept[entry.origin] += settings
            whole -= set() if settings == [entry.setting] else {entry.origin}
        for path, at in places.items():
            if not kept[path] or not borrowed.may_read(path) or borrowed.write_at(at, render(kept[path])):
                continue
            if path in whole or normalise(path).startswith(f"{top}/"):  # No copy can be put there.
                borrowed.show(path, at)
