"""pip's indexes, which `pip config list` gives."""

import ast
import os
import re

from agentcelld.protocol.caller.registries import simple
from agentcelld.protocol.caller.registries.access import Access
from agentcelld.protocol.caller.registries.index import parse_index
from agentcelld.protocol.caller.registries.settings import Settings

_SECTIONS = ("global", "install", ":env:")  # Later ones win.
_SETTING = re.compile(r"""^([^.\n]+)\.([\w-]+)=('.*'|".*")$""", re.MULTILINE)
_DEFAULT = re.compile(r"--index-url\s.*?\(default:?\s+(http[^)]+)\)", re.DOTALL)
_YES = ("1", "y", "yes", "t", "true", "on")


def add(access: Access, settings: Settings) -> None:
    if not (pip := settings.find("pip", "pip3", accept=_is_outside_a_venv)):
        return
    options = _options(pip, settings)
    access.authorities += filter(None, [options.get("cert")])

    def allow(urls: list[str]) -> str:
        indexes = filter(None, (parse_index("pip", url) for url in urls))
        return " ".join(simple.allow(access, settings, index).url_with_login for index in indexes)

    if options.get("no-index", "").lower() in _YES:
        access.set("PIP_NO_INDEX", "1")
    else:
        if chosen := options.get("index-url"):
            access.set("PIP_INDEX_URL", allow([chosen]))
        else:
            allow(settings.built_in(pip, lambda: _default(pip, settings)))
        access.set("PIP_EXTRA_INDEX_URL", allow(options.get("extra-index-url", "").split()))
    pages = (simple.allow_links(access, settings, url) for url in options.get("find-links", "").split())
    access.set("PIP_FIND_LINKS", " ".join(filter(None, pages)))
    access.set("PIP_TRUSTED_HOST", " ".join(options.get("trusted-host", "").split()))


def _is_outside_a_venv(pip: str) -> bool:
    """A venv's pip obeys the pip.conf in that venv, which is a project's."""
    return not any(os.path.exists(f"{os.path.dirname(one)}/../pyvenv.cfg") for one in (pip, os.path.realpath(pip)))


def _options(pip: str, settings: Settings) -> dict[str, str]:
    folders = [
        settings.place("XDG_CONFIG_HOME", "~/.config"),
        *settings.place("XDG_CONFIG_DIRS", "/etc/xdg").split(":"),
    ]
    # These are checked before pip runs, since its `python` setting and the user's packages are code that it runs.
    settings.checked(f"{settings.place('PYTHONUSERBASE', '~/.local')}/lib")
    for path in (settings.place("PIP_CONFIG_FILE", os.devnull), "~/.pip/pip.conf", "/etc/pip.conf"):
        settings.read(path)
    for folder in folders:
        settings.read(f"{folder}/pip/pip.conf")
    found = _SETTING.findall(settings.ask([pip, "config", "list"], PIP_QUIET="0", PIP_NO_COLOR="1"))
    return {key: ast.literal_eval(text) for wanted in _SECTIONS for section, key, text in found if section == wanted}


def _default(pip: str, settings: Settings) -> list[str]:
    text = settings.ask([pip, "install", "--help"], COLUMNS="1000", NO_COLOR="1", PIP_CONFIG_FILE=os.devnull)
    return ["".join(url.split()) for url in _DEFAULT.findall(text)[:1]]
