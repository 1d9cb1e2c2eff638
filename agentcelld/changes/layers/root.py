"""The layer of a writable root, once its cell has ended. It has no manifest, since it is never committed."""

import os

from agentcelld.changes.fs.walk import measure
from agentcelld.changes.layers.copy_ups import restore_all_copy_ups
from agentcelld.changes.layers.swapped import restore_owners
from agentcelld.changes.storage.store import Changeset
from agentcelld.common.removal import remove_tree


def finalize_root(changeset: Changeset, for_commit: bool) -> bool:
    """Give it the usual owners, and put its totals into the header. Returns whether the cell changed anything.

    A cell that succeeded under `changes=commit` has its root thrown away.
    """
    header, layer = changeset.header, changeset.root_layer
    if not header.root:
        return False
    remove_tree(f"{layer}/work")
    if for_commit:
        remove_tree(f"{layer}/upper")
    if not os.path.isdir(f"{layer}/upper"):
        os.mkdir(f"{layer}/upper", 0o755)
        os.chown(f"{layer}/upper", *header.root.ids.root)
        header.root.swapped = None
    if header.root.swapped:
        restore_owners(changeset)
    restore_all_copy_ups(os.path.realpath(f"{layer}/upper"))
    count, size = measure(f"{layer}/upper")
    below = next((base.header.root for base in changeset.bases() if base.header.root and not for_commit), None)
    header.root.files, header.root.size = count + (below.files if below else 0), size + (below.size if below else 0)
    return bool(count)
