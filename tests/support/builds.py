"""Contexts to build."""

import sys
import textwrap
from pathlib import Path

import agentcell

DEBIAN = Path(sys.prefix, "images/debian")


class Project:
    def __init__(self, path, store):
        self.path, self.store, self.log = path, store, ""
        path.mkdir()

    def add(self, files):
        """A value is a text, bytes, or a Path for a link."""
        for name, content in files.items():
            (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
                path.chmod(0o644)
        return self

    def build(self, dockerfile=None, name=(), **options):
        if dockerfile is not None:
            self.add({"Dockerfile": textwrap.dedent(dockerfile).lstrip("\n")})
        pieces = []
        try:
            return agentcell.images.build(self.path, name, output=pieces.append, **options).id
        finally:
            self.log = "".join(pieces)

    def texts(self, dockerfile=None, **options):
        return self.store.texts(self.build(dockerfile, **options))

    def settings(self, dockerfile=None, **options):
        return self.store.call("config", image=self.build(dockerfile, **options))["config"]

    def cached(self):
        """For each step of the last build that could be, whether it was."""
        steps = [line for line in self.log.splitlines() if line.startswith("[")]
        return [line.endswith("(cached)") for line in steps if line.split()[1] in ("RUN", "COPY", "ADD")]
