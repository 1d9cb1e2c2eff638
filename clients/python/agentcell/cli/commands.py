"""Every command: its arguments, its help and where its code is."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agentcelld.protocol.caller.flags import Options


class Command:
    def __init__(
        self,
        handler: str,
        usage: str,
        summary: str,
        examples: str,
        options: Options,
        words: tuple[int, int] = (0, 0),
        policy: bool = False,
    ) -> None:
        self.handler = handler
        self.usage = usage
        self.summary = summary
        self.examples = examples
        self.options = options
        self.words = words  # the fewest and the most arguments
        self.policy = policy

    @property
    def headline(self) -> str:
        return self.summary.split(". ")[0].rstrip(".")


_ANY = 2**31
_JSON = {"json": ("switch", "", "print JSON")}
_RUNNING = {
    "timeout": ("word", "S", "kill the command and all that it started after S seconds"),
    "cpu_time": ("word", "S", "kill it once all its processes together have used S seconds of CPU"),
    "output_limit": ("word", "SIZE", "kill it once stdout and stderr together pass SIZE"),
    "stack": ("word", "SIZE", "the stack of each of its processes"),
    "file_size": ("word", "SIZE", "the largest that it can make a file"),
    "cwd": ("word", "DIR", "start in this folder of the cell"),
    "json": ("switch", "", "capture the output, and print the result as JSON"),
    "tty": ("switch", "", "give the command your keyboard even in a pipeline; --no-tty: no terminal"),
}

COMMANDS = {
    "agent": Command(
        "agent.agent",
        "[NAME] [policy] [options] [-- ARGS...]",
        "Run a coding agent on the repository that you are in. With no NAME, list the agents.",
        """
        agentcell agent claude
        agentcell agent codex --changes keep --registries -- resume --last
        agentcell agent gemini --print-profile > ~/.config/agentcell/agents/mine.toml
        """,
        {
            "print_profile": ("switch", "", "print the agent's profile, to read or copy it"),
            "forget": ("switch", "", "remove the history and settings that the agent has kept for this project"),
            "timeout": _RUNNING["timeout"],
            "json": ("switch", "", "print the list as JSON; with NAME, capture the output and print the result"),
        },
        (0, 1),
        policy=True,
    ),
    "run": Command(
        "run.run",
        "[policy] [options] [-- CMD...]",
        "Run a command in a fresh cell. With no command, open a shell or run the image's own.",
        """
        agentcell run --project . --hide .env -- bash
        agentcell run --project . --changes keep -- agent
        agentcell run --image debian:12 -- apt-get --version
        agentcell run --workspace ./project -- sh -c 'make && ./test'
        agentcell run --egress api.example.com --secret API_KEY@api.example.com -- agent
        agentcell run --ro data.csv --timeout 10 -- python3 - < analyse.py
        """,
        {
            **_RUNNING,
            "name": ("word", "NAME", "name the cell; on a terminal, the command can then be detached with Ctrl-^"),
            "standalone": ("switch", "", "use a private daemon that ends with the command"),
        },
        policy=True,
    ),
    "create": Command(
        "cells.create",
        "[policy] [--name NAME] [--lifetime S]",
        "Open a cell for many commands, and print its name. It lives until `agentcell rm`.",
        "agentcell create --workspace . --name build",
        {
            "name": ("word", "NAME", "letters, digits, '.', '_' and '-'"),
            "lifetime": ("word", "S", "end the cell after S seconds"),
        },
        policy=True,
    ),
    "extend": Command(
        "cells.extend",
        "NAME SECONDS",
        "Add to a cell's lifetime, and print the seconds that it has left.",
        "agentcell extend build 600",
        {},
        (2, 2),
    ),
    "exec": Command(
        "run.exec_",
        "[NAME] [options] [-- CMD...]",
        "Run a command in an open cell. With no NAME, in a fresh one with the pool's own policy.",
        """
        agentcell exec build --cwd src --env CC=clang -- make
        agentcell exec build                # a shell
        """,
        {
            **_RUNNING,
            "env": ("variables", "K[=V]", "set a variable; K alone passes your value"),
            "user": ("word", "USER[:GROUP]", "run as this user of a cell that has an image"),
        },
        words=(0, 1),
    ),
    "attach": Command(
        "attach.attach",
        "[NAME]",
        "Return to a command whose terminal was closed or detached. Ctrl-^ (Ctrl-6) detaches.",
        """
        agentcell run --name build --project . -- make
        agentcell attach build
        """,
        {},
        (0, 1),
    ),
    "ls": Command("listing.ls", "[--json]", "List the cells in use, and what each uses.", "agentcell ls --json", _JSON),
    "top": Command(
        "listing.top",
        "[--interval S] [--once] [--json]",
        "Watch the cells' CPU, memory and tasks. Press q to leave.",
        "agentcell top --interval 0.5",
        {
            "interval": ("word", "S", "seconds between looks (1)"),
            "once": ("switch", "", "print one table, as when the output is no terminal"),
            **_JSON,
        },
    ),
    "inspect": Command(
        "cells.inspect",
        "[NAME | policy] [--json]",
        "Show the effective policy, plan and layers. Of a cell in use, or of one that these flags would give.",
        """
        agentcell inspect build
        agentcell inspect --project . --profile agent
        """,
        _JSON,
        (0, 1),
        policy=True,
    ),
    "why": Command(
        "why.why",
        "PATH|HOST:PORT|SYSCALL [policy] [--json]",
        "Say whether a policy allows something, by which rule, and what flag would. It runs nothing.",
        """
        agentcell why ~/.config/tool/settings.toml --project .
        agentcell why api.example.com:443 --profile agent
        agentcell why ptrace
        """,
        _JSON,
        (1, 1),
        policy=True,
    ),
    "learn": Command(
        "learn.learn",
        "[--out FILE] [--yes] [policy] -- CMD...",
        "Write the profile that a command needs. It runs the command again after each thing that you allow.",
        """
        agentcell learn --out build.toml --project . -- make
        agentcell run --profile build.toml -- make
        """,
        {
            "out": ("word", "FILE", "where to write the profile (standard output)"),
            "yes": ("switch", "", "allow reads and hosts without asking; never credentials, writes or system calls"),
            "timeout": ("word", "S", "end each run after S seconds"),
            "cwd": _RUNNING["cwd"],
        },
        policy=True,
    ),
    "changes": Command(
        "changes.main",
        "VERB [ID] [PATH...] [options]",
        "Review, commit and undo what cells changed. VERB is ls, diff, commit, undo, abort, export or import."
        " With no ID, it takes the only changeset of the project that you are in.",
        """
        agentcell run --project . --changes keep -- agent
        agentcell changes diff --stat
        agentcell changes commit 3f2a src/
        agentcell changes undo 3f2a
        agentcell changes export 3f2a task.agentcell
        agentcell changes import task.agentcell --map /home/ann/src=.
        """,
        {
            "stat": ("switch", "", "diff: a line for each path"),
            "refs": ("switch", "", "diff: only git's refs that move, and their commits"),
            "all": (
                "switch",
                "",
                "diff: sum up neither git's data nor bulky ignored paths; ls: also what was committed",
            ),
            "color": ("switch", "", "diff: colour it, as on a terminal; --no-color"),
            "pager": ("switch", "", "diff: on a terminal, show it through $PAGER or less; --no-pager"),
            "force": ("switch", "", "commit, undo: overwrite what the host has changed; abort: drop undo data"),
            "include_protected": ("switch", "", "commit: also files that the host would run or obey"),
            "map": ("words", "OLD=DIR", "import: where a folder of the other machine is on this one"),
            "keep_policy": ("switch", "", "import: also the keys that grant paths, network, secrets or system calls"),
            **_JSON,
        },
        (0, _ANY),
    ),
    "image": Command(
        "image.main",
        "TASK [IMAGE|PATH...] [options]",
        "Manage the container images that --image runs. TASK is pull, import, build, export, ls, tag, rm or prune.",
        """
        agentcell image pull registry.example.com/team/task:1
        agentcell image import ./task.tar task      # an OCI layout or archive, or from `docker save`
        agentcell image build -t task .             # `agentcell image build --help` has its flags
        agentcell run --image task -- make test
        agentcell image export task ./task.tar
        agentcell image rm task
        """,
        {"all": ("switch", "", "ls: also the steps of builds; prune: also the images that have a name"), **_JSON},
        (0, _ANY),
    ),
    "snapshot": Command(
        "cells.snapshot",
        "NAME [--json]",
        "Keep an open cell's files and policy, and print an id for --base. The cell goes on.",
        """
        agentcell snapshot build --json
        id=$(agentcell snapshot build)
        agentcell run --base $id -- make test
        """,
        _JSON,
        (1, 1),
    ),
    "tighten": Command(
        "cells.tighten",
        "NAME [policy]",
        "Narrow a running cell's network, files or limits. Denials and --hide are added, and other lists replaced.",
        """
        agentcell tighten build --no-egress
        agentcell tighten build --hide .env --mem 512M
        agentcell tighten build --egress api.example.com --http-deny 'DELETE api.example.com/*'
        """,
        {},
        (1, 1),
        policy=True,
    ),
    "watch": Command(
        "cells.watch",
        "[NAME] [--only KIND,...] [--json]",
        "Follow what happens in cells.",
        "agentcell watch build --only deny",
        {"only": ("words", "KIND,...", "start, end, tighten, net, http, deny, exec, open or trip"), **_JSON},
        (0, 1),
    ),
    "lsm": Command(
        "lsm.lsm",
        "ACTION [NAME] [PREFIX...] [--json]",
        "List or change the paths that the root helper denies a cell. ACTION is ls, deny, allow or reset.",
        """
        agentcell lsm deny build /home/agent/.ssh
        agentcell lsm reset bu              # any start of a name that only one cell has
        """,
        _JSON,
        (1, _ANY),
    ),
    "cp": Command(
        "copy.cp",
        "[--user USER] SRC DST",
        "Copy a file or a folder into or out of an open cell. One side is NAME:PATH; links are copied as links.",
        """
        agentcell cp ./src build:
        agentcell cp build:dist/app.whl .
        """,
        {"user": ("word", "USER[:GROUP]", "copy as this user of a cell that has an image")},
        (2, 2),
    ),
    "jobs": Command(
        "cells.jobs",
        "NAME [--json]",
        "List an open cell's background jobs.",
        "agentcell jobs build",
        _JSON,
        (1, 1),
    ),
    "kill": Command(
        "cells.kill",
        "NAME (JOB... | --all)",
        "Kill background jobs of an open cell.",
        "agentcell kill build 2",
        {"all": ("switch", "", "every job")},
        (1, _ANY),
    ),
    "rm": Command("cells.rm", "NAME...", "End cells, and every process in them.", "agentcell rm build", {}, (1, _ANY)),
    "status": Command("daemon.status", "[--json]", "Show the daemon's version and load.", "agentcell status", _JSON),
    "stop": Command("daemon.stop", "", "End the daemon and all its cells.", "agentcell stop", {}),
    "doctor": Command(
        "doctor.doctor",
        "[--json]",
        "Try each layer in a real cell, and say what is missing.",
        "agentcell doctor",
        _JSON,
    ),
    "pack": Command(
        "pack.pack",
        "(--minimal | --from-tar ARCHIVE) [--with PROGRAM] DIR",
        "Build a system tree for --rootfs. It needs no root.",
        """
        agentcell pack --minimal ./root --with git --with python3
        docker export box | agentcell pack --from-tar - ./root
        """,
        {
            "minimal": ("switch", "", "a shell and the core utilities, from this machine"),
            "with": ("words", "PROGRAM", "add a program of this machine's, and its libraries"),
            "from_tar": ("word", "ARCHIVE", "unpack a debootstrap or `docker export` archive; - is stdin"),
        },
        (1, 1),
    ),
    "mcp": Command(
        "mcp.mcp",
        "[policy]",
        "Serve a model over MCP, on stdio. Its commands and files are in one open cell with this policy.",
        "agentcell mcp --project . --changes keep --egress packages.example.com",
        {},
        policy=True,
    ),
    "web": Command(
        "web.web",
        "[policy] [options]",
        "Serve an HTTP gateway and a console. Callers choose among the policies given here.",
        """
        agentcell web --project . --changes keep --ask
        agentcell web --port 8377 --offer strict --offer build=./build.toml
        """,
        {
            "host": ("word", "ADDRESS", "where to listen (127.0.0.1)"),
            "port": ("word", "N", "the port (any that is free)"),
            "offer": ("words", "[NAME=]PROFILE", "one more policy that callers may choose, beside `default`"),
        },
        policy=True,
    ),
    "completion": Command(
        "completion.completion",
        "SHELL",
        "Print the completion script for bash, zsh or fish.",
        "agentcell completion bash > ~/.local/share/bash-completion/completions/agentcell",
        {},
        (1, 1),
    ),
}

# Those with flags of their own, by their two words.
SUBCOMMANDS = {
    "image build": Command(
        "build.build",
        "DIR [options] [policy]",
        "Build the Dockerfile in DIR. Each RUN is in a cell with this policy, so by default it has no network.",
        """
        agentcell image build -t task .
        agentcell image build -t task --registries --egress packages.example.com:80 .
        agentcell image build -t task:test -f ci/Dockerfile --target test --build-arg VERSION=3 .
        """,
        {
            "tag": ("words", "NAME", "-t: name the image"),
            "file": ("word", "FILE", "-f: the Dockerfile (DIR/Dockerfile)"),
            "build_arg": ("words", "K[=V]", "give an ARG this value; K alone passes yours"),
            "target": ("word", "STAGE", "build this stage, and not the last"),
            "cache": ("switch", "", "reuse steps whose inputs are the same (on; --no-cache)"),
            "timeout": ("word", "S", "kill a RUN after S seconds"),
            "quiet": ("switch", "", "-q: print no steps and no output"),
            **_JSON,
        },
        (1, 1),
        policy=True,
    ),
}


def find_command(name: str, rest: list[str]) -> tuple[str, Command, list[str]]:
    """Return a command's whole name, the command and its arguments. `name` is one of COMMANDS."""
    longer = " ".join([name, *rest[:1]])
    return (longer, SUBCOMMANDS[longer], rest[1:]) if longer in SUBCOMMANDS else (name, COMMANDS[name], rest)
