"""Pulling an image from a registry."""

from agentcelld.images.install import Installer
from agentcelld.images.progress import Progress
from agentcelld.images.store import not_stored
from agentcelld.images.workspace import Workspace


def pull(work: Workspace, installer: Installer, progress: Progress, reference: str) -> str:
    raise not_stored(reference)
