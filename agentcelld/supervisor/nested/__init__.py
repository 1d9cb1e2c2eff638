"""Serving the sandboxes that commands make in a cell with `nested`. This runs in the monitor.

In namespaces of its own, a command can arrange the cell's files under any names. So `lookup.py` finds the name that the
cell itself has for each file, by which the path layer judges it. `mounts.py` makes each new file system, since only a
few kinds are safe. What the kernel allows by the caller's namespaces or capabilities is done by `helper.py`.
"""
