"""Starting another Python on this installation, whatever the environment and working folder say."""

import importlib.util
import os
import sys
import sysconfig

_OWN = ("agentcelld", "agentcell")
_LIBRARIES = (
    "msgspec", "trio", "attrs", "outcome", "sortedcontainers", "idna", "h11", "dns", "cryptography", "cffi",
    "re2", "pygit2", "dulwich", "isal", "oras", "requests", "urllib3", "certifi",
)  # fmt: skip


def _package_folders(names: tuple[str, ...] = _OWN + _LIBRARIES) -> list[str]:
    specs = [importlib.util.find_spec(name) for name in names]
    return [os.path.dirname(os.path.abspath(spec.origin)) for spec in specs if spec and spec.origin]


def _search_path(names: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(map(os.path.dirname, _package_folders(names))))


def python_calling(module: str) -> list[str]:
    """The command line that calls `module`'s main(). Append the arguments that it should see."""
    # In an editable install, AgentCell's packages lie in a folder that a cell may be able to write.
    # So that folder is searched for them and for nothing else.
    own = f"rest = sys.path; sys.path = {_search_path(_OWN)!a}; import {', '.join(_OWN)}"
    libraries = f"sys.path = rest + {_search_path(_LIBRARIES)!a}"
    program = f"import sys, __future__; {own}; {libraries}; from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", program]


def installation() -> tuple[str, ...]:
    """Every place from which AgentCell, or the Python that runs it, loads code."""
    paths = sysconfig.get_paths()
    places = [paths["stdlib"], paths["purelib"], paths["platlib"], os.path.realpath(sys.executable)]
    prefix = os.path.dirname(os.path.dirname(sys.executable))  # Under -S, sys.prefix does not know of a venv.
    if os.path.exists(os.path.join(prefix, "pyvenv.cfg")):
        places.append(prefix)
    for folder in _package_folders():
        parent = os.path.dirname(folder)
        places.append(parent if parent.endswith(("site-packages", "dist-packages")) else folder)
    places += [os.path.join(sys.base_prefix, "lib", sysconfig.get_config_var("INSTSONAME") or "libpython")]
    for scripts in (paths["scripts"], os.path.expanduser("~/.local/bin")):
        places += [os.path.join(scripts, name) for name in ("agentcell", "agentcelld")]
    return tuple(sorted({place for place in places if os.path.exists(place)}))
