"""The toolchains and downloads that people keep in their home folder, and the parts of each that a cell may see."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Toolchain:
    """Where one toolchain is installed, and which parts of it are shown."""

    variable: str  # names its folder outside, if anything does
    defaults: tuple[str, ...]  # from the home folder, or from ${XDG_DATA_HOME}
    marker: str  # what a folder must hold to be taken for this toolchain
    shown: tuple[str, ...]  # everything else in the folder is absent
    blanked: tuple[str, ...] = ()  # globs within what is shown, for files that may hold credentials
    empty: tuple[str, ...] = ()  # folders that it insists on finding
    programs: tuple[str, ...] = ()  # folders for PATH, where the caller's does not have them
    passed: tuple[str, ...] = ()  # the caller's variables that choose a version
    settings: dict[str, str] = field(default_factory=dict)
    exported: bool = True  # whether `variable` is set inside
    screened: tuple[str, ...] = ()  # globs for scripts that are blanked if they are seen to hold a credential


@dataclass(frozen=True)
class Cache:
    """A package cache. It appears under /var/cache, where writes go to memory and not to the host."""

    variable: str  # names its folder, outside and inside, if anything does
    default: str  # from the home folder, or from one of BASES
    name: str
    parts: tuple[str, ...] = ("",)  # globs. Everything else in the folder is absent.
    settings: dict[str, str] = field(default_factory=dict)
    programs: tuple[str, ...] = ()  # folders for PATH, into which a cell may install
    works_read_only: bool = False  # so the landlock tier can show it too


@dataclass(frozen=True)
class Installation:
    """A kind of prefix that needs more than `PARTS`. It is looked for only where PATH leads."""

    marker: str  # what the prefix must hold
    shown: tuple[str, ...]
    settings: dict[str, str] = field(default_factory=dict)  # {} stands for the prefix


CACHES_AT = "/var/cache"

_CONDA_FILES = (".condarc", "condarc", "condarc.d", ".mambarc", "pip.conf", "conda-meta/state", "conda-meta/history")
_CONDA_OWN = (*_CONDA_FILES, "etc/conda/*activate.d/env_vars*")
_CONDA_SCRIPTS = ("etc/conda/*activate.d/*", "envs/*/etc/conda/*activate.d/*")
_CONDA_SECRETS = (*_CONDA_OWN, *(f"envs/*/{name}" for name in _CONDA_OWN), "pkgs/urls*", "pkgs/cache")

TOOLCHAINS = (
    Toolchain(
        "PYENV_ROOT",
        (".pyenv",),
        marker="versions",
        shown=("versions", "version", "shims", "bin", "libexec", "plugins", "pyenv.d", "completions"),
        blanked=("versions/*/pip.conf", "versions/*/envs/*/pip.conf", "versions/*/.condarc"),
        programs=("shims", "bin"),
        passed=("PYENV_VERSION",),
    ),
    Toolchain("UV_PYTHON_INSTALL_DIR", ("${XDG_DATA_HOME}/uv/python",), "", ("",), blanked=("*/pip.conf",)),
    Toolchain("UV_TOOL_DIR", ("${XDG_DATA_HOME}/uv/tools",), "", ("",), blanked=("*/uv-receipt.toml",)),
    Toolchain("", (".local/bin",), "uv", shown=("uv", "uvx"), programs=("",)),
    Toolchain(
        "NVM_DIR",
        (".nvm", ".config/nvm"),
        marker="versions",
        shown=("versions", "alias", "nvm.sh", "nvm-exec", "bash_completion"),
        blanked=("versions/*/*/etc/npmrc",),
    ),
    Toolchain(
        "MISE_DATA_DIR",
        ("${XDG_DATA_HOME}/mise",),
        marker="installs",
        shown=("installs", "shims", "plugins", "bin"),
        blanked=("installs/*/*/etc/npmrc", "installs/*/*/pip.conf"),
        programs=("shims",),
    ),
    Toolchain("", (".local/bin",), "mise", shown=("mise",), programs=("",)),
    Toolchain(
        "RUSTUP_HOME",
        (".rustup",),
        "toolchains",
        ("toolchains", "settings.toml"),
        empty=("update-hashes", "downloads", "tmp"),
        passed=("RUSTUP_TOOLCHAIN",),
    ),
    Toolchain("CARGO_HOME", (".cargo",), "bin", shown=("bin",), programs=("bin",), exported=False),
    Toolchain("GOROOT", (".local/go", ".go"), "bin/go", shown=("",), programs=("bin",)),
    Toolchain("", ("sdk",), "go*/bin/go", shown=("go*",)),
    Toolchain("GOPATH", ("go",), "bin", shown=("bin",), programs=("bin",), exported=False),
    Toolchain(
        "CONDA_ROOT",
        ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "/opt/conda"),
        marker="conda-meta",
        shown=("",),
        blanked=_CONDA_SECRETS,
        screened=_CONDA_SCRIPTS,
        programs=("condabin",),
        settings={"CONDA_PKGS_DIRS": f"{CACHES_AT}/conda"},
        exported=False,
    ),
    Toolchain(
        "CONDA_PREFIX",
        (),
        "conda-meta",
        ("",),
        _CONDA_SECRETS,
        ("bin",),
        passed=("CONDA_DEFAULT_ENV",),
        screened=_CONDA_SCRIPTS,
    ),
    Toolchain("MAMBA_ROOT_PREFIX", ("micromamba",), "envs", ("envs",), _CONDA_SECRETS, screened=_CONDA_SCRIPTS),
    Toolchain("VIRTUAL_ENV", (), "pyvenv.cfg", shown=("",), blanked=("pip.conf",), programs=("bin",)),
)

CACHES = (
    Cache("CARGO_HOME", ".cargo", "cargo", ("registry", "git")),
    Cache("UV_CACHE_DIR", "${XDG_CACHE_HOME}/uv", "uv", settings={"UV_LINK_MODE": "copy"}),
    Cache("PIP_CACHE_DIR", "${XDG_CACHE_HOME}/pip", "pip"),
    Cache("npm_config_cache", ".npm", "npm", ("_cacache",)),
    Cache("GOMODCACHE", "${GOPATH}/pkg/mod", "go-mod"),
    Cache("GOCACHE", "${XDG_CACHE_HOME}/go-build", "go-build"),
)

# Maven uses an artifact only for the repository that it came from, and a mirror's name is in the settings that stay
# outside. Under another name for that record, every artifact counts as installed.
_MAVEN = f"-Dmaven.repo.local={CACHES_AT}/maven -Daether.enhancedLocalRepository.trackingFilename=_cell.repositories"
# Playwright keeps browser profiles, with their cookies, beside these.
_BROWSERS = ("chromium*-[0-9]*", "firefox*-[0-9]*", "webkit*-[0-9]*", "ffmpeg*-[0-9]*")

# These are found at their usual places too, and give way to a workspace's own.
DOWNLOADS = (
    Cache("PYTHONUSERBASE", ".local", "python", ("lib/python*", "lib/pypy*"), programs=("bin",), works_read_only=True),
    Cache("POETRY_CACHE_DIR", "${XDG_CACHE_HOME}/pypoetry", "poetry", ("cache", "artifacts", "virtualenvs")),
    Cache("", ".m2/repository", "maven", settings={"MAVEN_OPTS": _MAVEN}),
    Cache("MAVEN_USER_HOME", ".m2", "maven-home", ("wrapper",)),
    Cache("GRADLE_USER_HOME", ".gradle", "gradle", ("caches/modules-2", "wrapper/dists", "jdks")),
    Cache("COURSIER_CACHE", "${XDG_CACHE_HOME}/coursier/v1", "coursier"),
    Cache("", "${XDG_CACHE_HOME}/pnpm", "pnpm"),
    Cache("", "${XDG_CACHE_HOME}/yarn", "yarn"),
    Cache("", ".yarn/berry/cache", "yarn-berry"),
    Cache("COREPACK_HOME", "${XDG_CACHE_HOME}/node/corepack", "corepack"),
    Cache("BUN_INSTALL_CACHE_DIR", ".bun/install/cache", "bun"),
    Cache("DENO_DIR", "${XDG_CACHE_HOME}/deno", "deno", ("npm", "remote", "deps")),
    Cache("", "${XDG_CACHE_HOME}/node-gyp", "node-gyp"),
    Cache("electron_config_cache", "${XDG_CACHE_HOME}/electron", "electron"),
    Cache("NUGET_PACKAGES", ".nuget/packages", "nuget"),
    Cache("COMPOSER_CACHE_DIR", "${XDG_CACHE_HOME}/composer", "composer", ("files", "repo")),
    Cache("BAZELISK_HOME", "${XDG_CACHE_HOME}/bazelisk", "bazelisk"),
    Cache("PLAYWRIGHT_BROWSERS_PATH", "${XDG_CACHE_HOME}/ms-playwright", "playwright", _BROWSERS, works_read_only=True),
    Cache("PUPPETEER_CACHE_DIR", ".cache/puppeteer", "puppeteer", works_read_only=True),
    Cache("CYPRESS_CACHE_FOLDER", "${XDG_CACHE_HOME}/Cypress", "cypress", works_read_only=True),
    Cache("SE_CACHE_PATH", ".cache/selenium", "selenium"),
    Cache("HF_HUB_CACHE", "${HF_HOME}/hub", "huggingface-hub", works_read_only=True),
    Cache("HF_DATASETS_CACHE", "${HF_HOME}/datasets", "huggingface-datasets"),
    Cache("TORCH_HOME", "${XDG_CACHE_HOME}/torch", "torch", ("hub",), works_read_only=True),
    Cache("", "${XDG_CACHE_HOME}/whisper", "whisper"),
    Cache("", "${XDG_DATA_HOME}/fonts", "user-fonts"),
    Cache("", ".fonts", "dot-fonts"),
)

BASES = {
    "XDG_DATA_HOME": ".local/share",
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "GOPATH": "go",
    "HF_HOME": "${XDG_CACHE_HOME}/huggingface",
}
USUAL_BASES = BASES | {"HF_HOME": ".cache/huggingface"}

# What a cell gets of any prefix on PATH, besides its programs.
PARTS = ("lib", "lib32", "lib64", "libexec", "share", "include", "man")
# A cross compiler has these in a folder that is named after its target, as its programs are: bin/TARGET-gcc.
TARGET_PARTS = ("bin", "lib", "include", "sysroot")

INSTALLATIONS = (
    Installation("pyvenv.cfg", ("pyvenv.cfg",)),
    Installation("package.json", ("package.json", "node_modules", "dist")),
    Installation("bin/java", ("release", "conf", "jmods", "jre")),
    Installation("bin/m2.conf", ("boot", "conf/logging")),
    Installation("bin/kotlinc", ("build.txt",)),
    Installation("pkg/tool", ("pkg", "src", "api", "go.env", "VERSION")),
    Installation("bin/nvcc", ("nvvm", "targets")),
    Installation("bin/gcloud", ("platform", "data", ".install")),
    Installation("host/fxr", ("host", "sdk", "sdk-manifests", "shared", "packs", "templates")),
    Installation("Cellar", ("Cellar", "opt", "etc/ca-certificates", "etc/openssl*/cert.pem", "etc/fonts")),
    Installation("specifications", ("specifications", "gems", "extensions"), {"GEM_PATH": "{}:"}),
    Installation("autoload.php", ("",)),  # Composer's vendor folder
    Installation("shims/ruby", ("versions", "version", "plugins", "rbenv.d")),
    Installation("shims/node", ("versions", "version", "plugins", "nodenv.d")),
    Installation("installs", ("installs", "plugins"), {"ASDF_DATA_DIR": "{}"}),
)

# Each names a prefix, which is shown even if PATH does not lead there.
PREFIX_VARIABLES = ("JAVA_HOME", "MAVEN_HOME", "GRADLE_HOME", "CUDA_HOME", "DOTNET_ROOT")
# A cell gets these without the folders that it lacks. A folder that has one of the endings belongs to an installation.
SEARCH_PATHS = {
    "LD_LIBRARY_PATH": (),
    "LIBRARY_PATH": ("/lib", "/lib64"),
    "CPATH": ("/include",),
    "C_INCLUDE_PATH": ("/include",),
    "CPLUS_INCLUDE_PATH": ("/include",),
    "PKG_CONFIG_PATH": ("/lib/pkgconfig", "/lib64/pkgconfig", "/share/pkgconfig"),
    "CMAKE_PREFIX_PATH": ("",),
    "PYTHONPATH": (),
    "NODE_PATH": (),
    "PERL5LIB": (),
}
# Such a folder on one of those paths holds installed packages. Any other may be the user's own work.
PACKAGE_FOLDERS = ("/site-packages", "/dist-packages", "/node_modules", "/lib/perl5")

# Folders in the home folder that are never taken for an installation.
DOCUMENTS = ("Desktop", "Documents", "Downloads", "Dropbox", "Music", "Pictures", "Public", "Templates", "Videos")
