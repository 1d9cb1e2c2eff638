"""Checking policy keys and parsing their values, and the variables that a client reports about itself."""

from __future__ import annotations

import os

from agentcelld.protocol.caller.key_table import KEYS
from agentcelld.protocol.errors import InvalidPolicy, suggest

OPPOSITES = {"bind": "bind_ro", "bind_ro": "bind", "ro": "rw", "rw": "ro"}

LOCALE_VARIABLES = (
    "LANG", "LANGUAGE", "LOCPATH", "LOCALE_ARCHIVE", "LC_ALL", "LC_ADDRESS", "LC_COLLATE", "LC_CTYPE",
    "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_MESSAGES", "LC_MONETARY", "LC_NAME", "LC_NUMERIC", "LC_PAPER",
    "LC_TELEPHONE", "LC_TIME",
)  # fmt: skip

# What the daemon needs of the caller's environment to find its toolchains, its git settings and its agents' folders.
CALLER_VARIABLES = (
    "HOME", "PATH", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM", "GIT_CEILING_DIRECTORIES", "GIT_TEMPLATE_DIR", "GNUPGHOME",
    "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "EMAIL",
    "PYENV_ROOT", "PYENV_VERSION", "VIRTUAL_ENV", "PIP_CACHE_DIR",
    "UV_PYTHON_INSTALL_DIR", "UV_TOOL_DIR", "UV_CACHE_DIR", "NVM_DIR", "npm_config_cache", "MISE_DATA_DIR",
    "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "CARGO_HOME", "GOROOT", "GOPATH", "GOMODCACHE", "GOCACHE",
    "CONDA_ROOT", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "MAMBA_ROOT_PREFIX",
    "PYTHONUSERBASE", "POETRY_CACHE_DIR", "MAVEN_USER_HOME", "GRADLE_USER_HOME", "COURSIER_CACHE", "PNPM_HOME",
    "COREPACK_HOME", "BUN_INSTALL_CACHE_DIR", "DENO_DIR", "electron_config_cache", "NUGET_PACKAGES",
    "COMPOSER_CACHE_DIR", "BAZELISK_HOME", "PLAYWRIGHT_BROWSERS_PATH", "PUPPETEER_CACHE_DIR", "CYPRESS_CACHE_FOLDER",
    "SE_CACHE_PATH", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME",
    "JAVA_HOME", "MAVEN_HOME", "GRADLE_HOME", "CUDA_HOME", "DOTNET_ROOT", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH",
    "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "PYTHONPATH", "NODE_PATH",
    "PERL5LIB",
    "XDG_STATE_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "OPENCODE_CONFIG_DIR", "OPENCODE_CONFIG",
    "TERMINFO", "TERMINFO_DIRS", "TZ", "TZDIR", *LOCALE_VARIABLES,
)  # fmt: skip

# A client may add this one. Each line is a file that a program on the host obeys, so that edits to it are held back:
# an absolute path, or a name that counts at any depth.
OBEYED_VARIABLE = "AGENTCELL_OBEYED"

# What a gate needs of it, to reach the network as the caller does.
PROXY_VARIABLES = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY")
TRUST_VARIABLES = (
    "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "npm_config_cafile",
)  # fmt: skip
TRUST_PATH_VARIABLES = (*TRUST_VARIABLES, "SSL_CERT_DIR")  # Those above name files, and this one a folder.

# What a pull needs besides: where the caller's registry logins are, and what the usual credential helpers read.
IMAGE_VARIABLES = (
    "HOME", "PATH", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "AGENTCELL_IMAGE_MAX_SIZE", "DBUS_SESSION_BUS_ADDRESS",
    "AWS_PROFILE", "AWS_REGION",
)  # fmt: skip
IMAGE_PATH_VARIABLES = (
    "DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "CONTAINERS_REGISTRIES_CONF", "GNUPGHOME", "PASSWORD_STORE_DIR",
    "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS",
    "AZURE_CONFIG_DIR",
)  # fmt: skip

LONGEST_PATH = 4095

_UNITS = {"": 1, "b": 1} | {
    letter + rest: 1024**power for power, letter in enumerate("kmgt", 1) for rest in ("", "i", "b", "ib")
}


def is_plural(key: str) -> bool:
    return KEYS[key][0].endswith("s")


def check_key(key: str) -> None:
    if key not in KEYS:
        remedy = suggest(key, list(KEYS), "`agentcell run --help` lists the keys.")
        raise InvalidPolicy(f"unknown policy key {key!r}", remedy)


def parse_size(key: str, size: object) -> int:
    """Return a size in bytes. Units are powers of 1024, however they are spelt."""
    text = str(size).strip().lower()
    digits = text.rstrip("kmgtib ")
    unit = _UNITS.get(text[len(digits) :].strip())
    valid = unit and digits.isascii() and digits.replace(".", "", 1).isdigit() and len(digits) < 20
    if not 0 < (count := int(float(digits) * unit) if valid and unit else 0) < 2**62:
        raise InvalidPolicy(f"`{key}`: {size!r} is not a size", "Give bytes above zero, or 512K, 64M or 1.5G.")
    return count


def split_mount(text: str) -> tuple[str, str | None]:
    """Split SRC[:DST]. Either part may contain colons, so SRC is the longest prefix that exists."""
    colons = [index for index, char in enumerate(text[:LONGEST_PATH]) if char == ":"][:16]
    for end in [len(text), *reversed(colons)] if colons else ():
        if end and "\0" not in text and os.path.lexists(os.path.expanduser(text[:end])):
            return text[:end], None if end == len(text) else text[end + 1 :]
    at = max(text.rfind(":/"), text.rfind(":~/"))
    return (text[:at], text[at + 1 :]) if at >= 0 else (text, None)
