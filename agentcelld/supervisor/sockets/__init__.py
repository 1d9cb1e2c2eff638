"""Keeping a full-tier cell from the host's unix sockets where Landlock cannot. This runs in the monitor.

A filter sees neither an address nor the family of a socket, and another thread can change both once the supervisor has
looked. So the monitor makes every call that can carry an address, on the command's own socket and with its own copy of
the arguments. The socket thereby keeps its options, its local address and its place in an epoll set.
"""
