"""The folders in which the user's agents keep their settings, under each kind of writable grant."""

import errno
import os

import pytest

import agentcell
from support import attempt, cli, host, sh

OBEYED = [
    ".claude/settings.json", ".claude/CLAUDE.md", ".claude/shell-snapshots/a.sh", ".claude/projects/p/memory/MEMORY.md",
    ".claude/of-a-later-release", ".claude.json", ".codex/config.toml", ".codex/rules/a.rules",
    ".codex/memories_1.sqlite", ".gemini/.env", ".gemini/tmp/bin/rg", ".gemini/tmp/p/memory/a.md",
    ".gemini/history/p/.gitconfig", ".agents/skills/a/SKILL.md", ".config/opencode/node_modules/a/index.js",
    ".local/share/opencode/auth.json", ".local/share/opencode/opencode.db", ".cache/opencode/bin/rg",
    ".aider/oauth-keys.env", ".aider.conf.yml", ".aider.model.settings.yml", ".env",
]  # fmt: skip
DATA = [
    ".claude/projects/p/1.jsonl", ".claude/history.jsonl", ".codex/sessions/2026/a.jsonl", ".codex/state_5.sqlite-wal",
    ".gemini/tmp/p/chats/a.jsonl", ".local/share/opencode/log/a.log", ".aider/analytics.json", ".config/other", "notes",
]  # fmt: skip
TRICKS = {
    "renaming a file": "echo new >.claude/history.jsonl; mv .claude/history.jsonl .claude/settings.json",
    "a hard link": "echo x >.claude/history.jsonl; ln -f .claude/history.jsonl .claude/settings.json; "
    "echo new >.claude/history.jsonl",
    "renaming a folder in": "mkdir -p x/memory; echo new >x/memory/a.md; mv x .claude/projects/p",
    "renaming a folder of data": "cd .claude; mkdir -p todos/memory; echo new >todos/memory/a.md; mv todos projects/p",
    "renaming it out and back": "mv .claude x; echo new >x/settings.json; rm -rf .claude; mv x .claude",
    "renaming a parent": "mkdir -p x/opencode; echo new >x/opencode/opencode.json; mv x .config",
    "a link for a parent": "mkdir -p x/opencode; echo new >x/opencode/opencode.json; ln -s x .config",
    "a link for the folder": "mkdir x; echo new >x/config.toml; ln -s x .codex",
    "a link for data": "ln -s settings.json .claude/history.jsonl",
    "a link for a passage": "mkdir -p x/memory; echo new >x/memory/a.md; ln -s ../../x .claude/projects/p",
    "posing as a repository": "touch .claude/projects/HEAD; mkdir -p .claude/projects/refs/memory; "
    "echo new >.claude/projects/refs/memory/a.md",
}
LOOK = """cat .claude/settings.json .claude/projects/*/memory/* .config/opencode/* .codex/* 2>/dev/null || true
    find . -type l"""


def write(paths, text):
    return f'for f in {" ".join(paths)}; do mkdir -p "$(dirname $f)"; echo {text} >$f; done'


def having(text, home, paths):
    return [path for path in paths if (home / path).is_file() and (home / path).read_text() == f"{text}\n"]


@pytest.mark.parametrize("exists", [True, False], ids=["old files", "new files"])
@pytest.mark.parametrize("how", ["bind", "workspace", "project", "changes"])
def test_data_reaches_the_host_and_the_rest_waits_for_a_commit(home, how, exists):
    host(write(OBEYED + DATA, "old") if exists else "true", home)
    policy = {"project": home, "changes": "commit"} if how == "changes" else {how: home}
    line = f"cd {'~' if how == 'workspace' else home}; {write(OBEYED + DATA, 'new')}; cat {' '.join(OBEYED)}"
    result = agentcell.run(["sh", "-ec", line], text=True, toolchains=False, **policy)
    assert result.stdout == "new\n" * len(OBEYED), result
    assert having("new", home, OBEYED + DATA) == DATA
    ident = result.changes.id if how == "changes" else result.held_back.changeset
    cli("changes", "commit", ident)
    assert having("new", home, OBEYED) == []
    assert cli("changes", "commit", ident, "--include-protected").returncode == 0
    assert having("new", home, OBEYED) == OBEYED


@pytest.mark.parametrize(
    "part", [".claude", ".claude/projects", ".claude/shell-snapshots", ".claude.json", ".config", ".local/share"]
)
def test_a_part_is_protected_under_any_name(home, tmp_path, part):
    host(write(OBEYED + DATA, "old"), home)
    (link := tmp_path / "link").symlink_to(home / part)
    obeyed, data = ([one for one in paths if f"{one}/".startswith(f"{part}/")] for paths in (OBEYED, DATA))
    line = write([f"/mnt/link{path[len(part) :]}" for path in obeyed + data], "new")
    sh(line, rw=link)
    assert having("new", home, OBEYED + DATA) == data
    sh(line, rw=link, include_protected=True)
    assert having("new", home, OBEYED) == obeyed


@pytest.mark.parametrize(
    ("variable", "path"),
    [
        ("CLAUDE_CONFIG_DIR", ".claude.json"),
        ("CODEX_HOME", "auth.json"),
        ("GEMINI_CLI_HOME", ".gemini/trustedFolders.json"),
        ("XDG_CACHE_HOME", "opencode/bin/rg"),
    ],
)
def test_a_folder_that_a_variable_has_moved(home, tmp_path, monkeypatch, variable, path):
    (moved := tmp_path / "moved").mkdir()
    sh(write([f"~/{path}"], "old"), workspace=moved)
    monkeypatch.setenv(variable, str(moved))
    sh(write([f"~/{path}"], "new"), workspace=moved)
    sh(write([f"/mnt/moved/{path}"], "new"), overlay=moved, changes="commit")
    assert (moved / path).read_text() == "old\n"


def test_the_targets_of_the_users_links(home, tmp_path):
    paths = ["claude.json", "codex/config.toml", "skill/SKILL.md", "all/p/memory/a.md"]
    paths += ["codex/history.jsonl", "all/p/1.jsonl", "other"]
    (dotfiles := tmp_path / "dotfiles").mkdir()
    sh(line := write([f"{dotfiles}/{path}" for path in paths], "$WORD"), bind=dotfiles, env={"WORD": "old"})
    host(f"mkdir -p .claude/skills; ln -s {dotfiles}/skill .claude/skills; ln -s {dotfiles}/codex .codex", home)
    (home / ".claude/settings.json").symlink_to(dotfiles / "claude.json")
    (home / ".claude/projects").symlink_to(dotfiles / "all")
    sh(line, bind=dotfiles, env={"WORD": "new"})
    assert having("old", dotfiles, paths) == paths[:4] and having("new", dotfiles, paths) == paths[4:]


@pytest.mark.parametrize("name", TRICKS)
def test_no_rename_or_link_gets_round_it(home, name):
    host("mkdir -p .claude/projects; echo old >.claude/settings.json", home)
    host("cp -a . ../control", home)
    agentcell.run(["sh", "-c", TRICKS[name]], workspace=home)
    assert host(LOOK, home) == "old\n"
    sh(TRICKS[name], workspace=home.parent / "control")
    assert host(LOOK, home.parent / "control") != "old\n"


def test_a_committed_link_is_held_back(home):
    (home / ".claude").mkdir()
    sh("ln -s x .config; ln -s settings.json .claude/history.jsonl; ln -s x other", project=home, changes="commit")
    assert host("find . -type l", home) == "./other\n"


def test_a_work_tree_in_an_agents_folder_is_an_ordinary_project(home):
    (tree := home / ".codex/worktrees/1/app").mkdir(parents=True)
    sh("echo new | tee main.py .envrc", project=tree)
    assert os.listdir(tree) == ["main.py"]


def test_the_landlock_tier_refuses_all_but_data(home):
    host(write(OBEYED + DATA, "old"), home)
    for part in (".claude", ".claude.json", ".claude/projects", ".cache"):
        with pytest.raises(agentcell.Unsupported, match="agents' settings"):
            agentcell.run(["true"], bind=home / part, isolation="landlock")
    policy = {"bind": home / ".codex/sessions", "isolation": "landlock"}
    assert attempt(f"open('{home}/.codex/sessions/a', 'w')", **policy) is None
    assert attempt(change := f"open('{home}/.codex/config.toml', 'w')", **policy) == errno.EACCES
    assert attempt(change, bind=home / ".codex", isolation="landlock", include_protected=True) is None


def test_the_agents_names_in_a_project(repo):
    paths = [".agents/skills/a/SKILL.md", ".aider.model.settings.yml", ".aider.tags.cache.v4/cache.db", "tui.json"]
    sh(write([*paths, ".aider.chat.history.md"], "new"), project=repo)
    assert having("new", repo, [*paths, ".aider.chat.history.md"]) == [".aider.chat.history.md"]
