"""Noticing the calls that would silently come out otherwise than outside a cell. It runs in the monitor.

`screen.py` sees each trapped call before its handler does. `pids.py` and `pid_files.py` make locks that hold a pid work
across pid namespaces, `scratch_moves.py` finds files that would end with the cell, and `screen.py` itself tells of
watchers. All of this guards against accidents. No security decision rests on it, so a path may change after a look.
"""
