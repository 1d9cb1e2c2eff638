"""Finding an agent's program, and the repository that the user is in."""

import glob
import os
import re
import shutil

from agentcell._agent.profile import Agent
from agentcell._agent.settings import Settings
from agentcelld.common.paths import parents, within
from agentcelld.protocol.errors import InvalidRequest

# Installers put programs here, and leave it to the user's shell to have them on PATH.
_USUAL_FOLDERS = (
    "~/.local/bin", "~/.npm-global/bin", "${NPM_CONFIG_PREFIX:-~/.npm-packages}/bin", "~/bin",
    "${NVM_DIR:-~/.nvm}/versions/node/*/bin", "${BUN_INSTALL:-~/.bun}/bin", "${PNPM_HOME:-~/.local/share/pnpm}",
)  # fmt: skip


def find_program(agent: Agent, settings: Settings) -> str | None:
    """Look on PATH, and then in the usual places, with the newest version of Node first."""
    patterns = [settings.on_host(folder) for folder in (*agent.search, *_USUAL_FOLDERS)]
    folders = [folder for pattern in patterns for folder in sorted(glob.glob(pattern), key=_version, reverse=True)]
    on_path = [folder for folder in os.get_exec_path() if os.path.isabs(folder)]
    found = shutil.which(os.path.expanduser(agent.command[0]), path=os.pathsep.join(on_path + folders))
    return found and os.path.abspath(found)


def _version(path: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path)]


def find_project(given: str | None) -> str:
    """Return the top of the work tree, or else the working folder. A repository of dot files in ~ does not count."""
    home, here = os.path.realpath(os.path.expanduser("~")), os.path.realpath(given or ".")
    tops = (top for top in (here, *parents(here)) if not within(home, top) and os.path.lexists(f"{top}/.git"))
    project = here if given else next(tops, here)
    if within(home, project):
        remedy = "`cd` into the project that it should work on, or give --project DIR."
        raise InvalidRequest(f"an agent in {project} could read your whole home folder", remedy)
    return project
