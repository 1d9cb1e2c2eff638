"""The path layer: the part of the supervisor that decides on files by their names. It runs in the cell's monitor.

Mounts and Landlock can protect only files that exist, and only until the host replaces them. So in a cell with a
writable grant, every call that makes, writes, renames or removes a file is trapped, and with `hide` every open is. The
monitor copies the call's paths, looks them up, and makes the call itself, under the cell's mounts and Landlock rules.
It never lets the kernel go on with such a call, since the command could change the path after the check. It serves one
call at a time, so nothing in the cell can move a folder between a check and the change that follows it.

C code in native/paths/ is the fast path, which serves ordinary names. Every other call goes to `calls.py`. There
`lookup.py` resolves its paths, and `access.py` gives a verdict from `rules.py`, `gitdata.py`, `hidden.py` and
`held_back.py`. Then `editing.py`, `moving.py` or `binding.py` carries the call out. `open_folders.py` first
moves the caller's descriptor of a protected folder to the private copy.
"""
