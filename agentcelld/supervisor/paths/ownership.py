"""Keeping all that a cell's users make in a host's folder the property of that folder's owner.

The host's user could not remove what belonged to another of the cell's users. So in a grant that is written in place,
the cell's own user and root act as the owner, and others change nothing, unless the grant is writable for everyone.
"""

import os
import stat

from agentcelld.common.paths import within
from agentcelld.plan.spec import PathLayer
from agentcelld.supervisor.callers import Callers
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths.lookup import Lookup, ResolvedPath

_ANY_GRANT = "?"


class OwnersLookup(Lookup):
    """Once a path has led into such a grant, the rest of the call is served with the owner's ids."""

    def __init__(self, spec: PathLayer, callers: Callers) -> None:
        super().__init__(spec.nests)
        self._roots = sorted(spec.roots, key=lambda root: -len(root.dst))
        self._callers, self._own_device = callers, os.stat("/").st_dev

    def _grant_of(self, place: ResolvedPath) -> str | None:
        """A path that is too long to read may lie in any grant, unless it is on the root's file system."""
        if not place.path:
            return None if os.fstat(place.folder).st_dev == self._own_device else _ANY_GRANT
        root = next((root for root in self._roots if within(place.path, root.dst)), None)
        return root.dst if root and root.in_place else None

    def find_path(
        self, call: Notification, folder: int, path: str, follow: bool = False, may_be_empty: bool = False
    ) -> ResolvedPath:
        place = super().find_path(call, folder, path, follow, may_be_empty)
        try:
            if grant := self._grant_of(place):
                place.is_hosts = True
                if self._callers.may_act_as_owner or (grant != _ANY_GRANT and os.stat(grant).st_mode & stat.S_IWOTH):
                    self._callers.act_as_owner()
                else:
                    place.is_anothers = True
        except OSError:
            place.__exit__()
            raise
        return place
