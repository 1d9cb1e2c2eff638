"""Laying a writable root over the template.

The overlay is mounted on top of `/`, so the template and the layers beneath it cannot be reached, and nothing has to be
unmounted. Whoever joins the mount namespace later gets the overlay as its root too.
"""

import os

from agentcelld.cell.monitor.root import attach_layers, mount_overlay
from agentcelld.kernel import mount
from agentcelld.plan.spec import STAND_INS, Users

_OF_THE_TEMPLATE = ("dev", "sys")  # An overlay does not show the mounts in its layers.


def enter_overlay(layers: list[int], users: Users, durable: bool) -> int:
    """It takes over `layers`, of which the first is to be written to. Returns that one's upper folder, open."""
    trees = {name: mount.open_tree(name) for name in _OF_THE_TEMPLATE if os.path.isdir(name)}
    upper = os.open("upper", os.O_RDONLY | os.O_DIRECTORY, dir_fd=layers[0])
    if users.is_swapped:
        os.fchown(upper, 0, 0)
    own, *below = map(os.path.basename, attach_layers(layers))
    os.chdir(STAND_INS[1:])  # A mount's options have to fit in one page.
    os.mkdir(merged := "merged")
    # The layers are on two file systems. With `xino`, all files have one device number all the same.
    mount_overlay(merged, own, ["/", *below], durable, ",xino=on")
    root = mount.open_path(merged)
    mount.move_mount(root, "/")
    os.fchdir(root)
    os.close(root)
    os.chroot(".")
    for name, tree in trees.items():
        mount.move_mount(tree, name)
        os.close(tree)
    return upper
