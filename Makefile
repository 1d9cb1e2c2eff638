# The system's Python where it is new enough: other users can read it, which the unprivileged tests need.
PYTHON ?= $(shell for python in /usr/bin/python3 python3; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin

.PHONY: demo check check-fast lint test lab bench compat soak fuzz bpf native setup packages

demo: setup
	$(BIN)/agentcell run --standalone --ro examples -- sh /mnt/examples/look_around.sh

check: packages setup .venv/compiled
	$(BIN)/python scripts/check.py all

check-fast: packages setup .venv/compiled
	$(BIN)/python scripts/check.py fast

test: setup .venv/compiled
	$(BIN)/python scripts/check.py tests

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy lab/boot.py
	$(BIN)/lint-imports
	scripts/build-bpf build/bpf && diff -r build/bpf agentcelld/lsm/objects
	scripts/build-native build/native
	for objects in cell/monitor supervisor/paths; do \
		diff -r build/native/agentcelld/$$objects/objects agentcelld/$$objects/objects || exit; done

native: setup
	scripts/build-native .

bpf: setup
	scripts/build-bpf agentcelld/lsm/objects

lab: setup
	$(BIN)/python lab/boot.py

bench: setup
	scripts/system-packages bubblewrap git gcc libc6-dev libbpf1
	PACKAGE_LIST=bench/packages.txt scripts/system-packages redis-server
	$(BIN)/pip install -q -c requirements-dev.txt -r bench/requirements.txt
	$(BIN)/python bench/run.py
	$(BIN)/python bench/gate.py
	scripts/system-packages uidmap mmdebstrap umoci apt-utils
	PACKAGE_LIST=bench/packages.txt scripts/system-packages podman crun runc
	scripts/make-images .venv/images
	$$([ "$$(id -u)" != 0 ] || echo env SUBORDINATE_IDS=1 scripts/unprivileged 61000) $(BIN)/python bench/images.py
	$(BIN)/python bench/helper.py
	$(BIN)/python lab/boot.py --kernel 6.12 -- lab/bench_cgroup.py

# As root it runs as nobody, since some of CPython's tests need an account.
compat: setup
	PACKAGE_LIST=bench/packages.txt scripts/system-packages libpython3.11-testsuite
	$$([ "$$(id -u)" != 0 ] || echo scripts/unprivileged 65534) $(BIN)/python bench/compat.py
	PACKAGE_LIST=bench/smoke-packages.txt scripts/system-packages
	$$([ "$$(id -u)" != 0 ] || echo scripts/unprivileged 65534) $(BIN)/python bench/compat_packages.py
	PACKAGE_LIST=bench/packages.txt scripts/system-packages dpkg-dev zlib1g-dev
	scripts/system-packages git gcc libc6-dev
	$$([ "$$(id -u)" != 0 ] || echo scripts/unprivileged 65534) $(BIN)/python bench/verdicts.py
	$$([ "$$(id -u)" != 0 ] || echo scripts/unprivileged 65534) $(BIN)/python bench/compat_git.py
	scripts/system-packages bubblewrap nodejs npm cargo maven make python3-pip python3-venv
	PACKAGE_LIST=bench/packages.txt scripts/system-packages cmake golang-go golang-github-fsnotify-fsnotify-dev \
		librust-tempfile-dev librust-doc-comment-dev default-jdk-headless junit4 libsurefire-java \
		libmaven-compiler-plugin-java libmaven-resources-plugin-java libmaven-jar-plugin-java gradle
	$$([ "$$(id -u)" != 0 ] || echo scripts/unprivileged 65534) $(BIN)/python bench/compat_node.py
	$$([ "$$(id -u)" != 0 ] || echo scripts/unprivileged 65534) $(BIN)/python bench/compat_projects.py
	$(BIN)/pytest -q tests/plan/compat_gradle.py
	scripts/system-packages tmux curl zstd openssl
	scripts/install-agents .venv/agents
	$(BIN)/pytest -q tests/agents

soak: setup
	PYTHONPATH=tests $(BIN)/python tests/soak/soak.py

fuzz: setup
	$(BIN)/pip install -q -r tests/fuzzing/requirements.txt
	$(BIN)/python tests/fuzz.py

packages:
	scripts/system-packages
	PACKAGE_LIST=lab/packages.txt scripts/system-packages apparmor systemd

setup: .venv/installed
	@$(BIN)/python -m compileall -q agentcelld clients/python

# Tests may not write to the virtual environment, so each of their processes would compile all that it imports.
UNUSED := ray/(rllib|data|serve|train|tune|llm|air)|_?tests?|mypyc?|pip|setuptools|ziglang|debugpy|pygments/lexers

.venv/compiled: .venv/installed
	$(BIN)/python -m compileall -q -j0 -x '/($(UNUSED))/' .venv/lib
	touch $@

.venv/installed: pyproject.toml requirements-dev.txt
	@test -n "$(PYTHON)" || { echo "AgentCell needs Python 3.11 or later: make PYTHON=/path/to/it"; exit 1; }
	scripts/system-packages python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@
