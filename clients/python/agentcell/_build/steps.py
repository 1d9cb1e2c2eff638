"""The steps of a build, with every variable expanded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]  # the object `config` in an OCI config


@dataclass
class Run:
    argv: list[str]
    arguments: dict[str, str]  # the ARGs that it has as variables
    script: str | None = None  # a here-document with a shebang, whose path is added to `argv`


@dataclass
class Copy:
    destination: str  # It is absolute, and ends with / if it has to be a folder.
    sources: list[str] = field(default_factory=list)
    documents: list[tuple[str, str]] = field(default_factory=list)  # the name and text of each here-document
    origin: Chain | str | None = None  # a stage or an image's id, in place of the context
    chown: str = ""
    chmod: str = ""
    extracts: bool = False
    makes_folder: bool = False


@dataclass
class Step:
    line: int
    text: str
    config: dict[str, Any]  # the keys of the image's OCI config that a build sets, as they are after this step
    action: Run | Copy | None = None


@dataclass(eq=False)
class Chain:
    """A stage that is needed."""

    base: Chain | str
    steps: list[Step]
    arguments: dict[str, str]  # the ARGs in scope at its end
    image: str = ""  # once it has been built
