"""Keeping all that a cell's users make in a host's folder the property of that folder's owner.

The host's user could not remove what belonged to another of the cell's users. So in a grant that is written in place,
the cell's own user and root act as the owner, and others change nothing, unless the grant is writable for everyone.
"""

import errno
import os
import stat

from agentcelld.common.paths import within
from agentcelld.plan.spec import PathLayer, Root
from agentcelld.supervisor.callers import Callers
from agentcelld.supervisor.notification import Notification
from agentcelld.supervisor.paths.lookup import Lookup, ResolvedPath, fail


class OwnersLookup(Lookup):
    """Once a path has led into such a grant, the rest of the call is served with the owner's ids."""

    def __init__(self, spec: PathLayer, callers: Callers) -> None:
        super().__init__(spec.nests)
        self._roots = sorted(spec.roots, key=lambda root: -len(root.dst))
        self._callers, self._own_device = callers, os.stat("/").st_dev

    def _grant_of(self, place: ResolvedPath) -> Root | None:
        if not place.path and os.fstat(place.folder).st_dev != self._own_device:
            raise fail(errno.ENAMETOOLONG)
        root = next((root for root in self._roots if within(place.path, root.dst)), None)
        return root if root and root.in_place else None

    def find_path(
        self, call: Notification, folder: int, path: str, follow: bool = False, may_be_empty: bool = False
    ) -> ResolvedPath:
        place = super().find_path(call, folder, path, follow, may_be_empty)
        try:
            if grant := self._grant_of(place):
                place.is_hosts = True
                if self._callers.may_act_as_owner or os.stat(grant.dst).st_mode & stat.S_IWOTH:
                    self._callers.act_as_owner()
                else:
                    place.is_anothers = True
        except OSError:
            place.__exit__()
            raise
        return place
