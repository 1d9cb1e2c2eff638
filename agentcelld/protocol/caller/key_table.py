"""The policy's keys, as callers spell them.

scripts/key_tables.py generates this file from `Policy`. Do not edit it.
"""

# ruff: noqa: E501
# fmt: off

# Each key's form, its value's placeholder, and its help. A plural form is a list, and its flag repeats.
KEYS = {
    "workspace": ("path", "DIR", "writable as the cell's home",),
    "project": ("path", "DIR", "writable at its own path, and where commands start",),
    "home": ("path", "DIR", "the path of the cell's home (/home/agent); ~ is the path of yours",),
    "ro": ("paths", "PATH", "read-only at /mnt/NAME",),
    "rw": ("paths", "PATH", "writable at /mnt/NAME",),
    "bind": ("mounts", "SRC[:DST]", "writable at DST, by default its host path",),
    "bind_ro": ("mounts", "SRC[:DST]", "read-only at DST, by default its host path",),
    "dir": ("paths", "DIR", "a folder to enter, with only what is granted in it",),
    "overlay": ("mounts", "SRC[:DST]", "copy-on-write at DST, by default /mnt/NAME",),
    "changes": ("word", "FATE", "make the project copy-on-write too, and in the end: discard, keep, commit or dry-run",),
    "base": ("word", "ID", "start from a snapshot or changeset",),
    "hide": ("globs", "GLOB", "make what matches unreadable, as in .gitignore",),
    "allow_history": ("switch", "", "run though git's history holds a hidden file, which stays readable there",),
    "include_protected": ("switch", "", "let the cell change git's settings and hooks, and editors', on the host",),
    "toolchains": ("switch", "", "show your toolchains, read-only (on with --project; --no-toolchains)",),
    "device": ("paths", "PATH", "one device node",),
    "socket": ("paths", "PATH", "one unix socket of the host's",),
    "image": ("image", "IMAGE", "a container image as the writable root: a name, a reference or a path",),
    "rootfs": ("path", "DIR", "a system tree in place of the host's",),
    "writable_root": ("switch", "", "make that tree copy-on-write, with its own users",),
    "env": ("variables", "K[=V]", "set a variable; K alone passes your value",),
    "user": ("word", "USER[:GROUP]", "whom commands run as, by name or number (the image's user)",),
    "uid": ("number", "N", "the uid inside (1000; 0 is allowed)",),
    "mem": ("size", "SIZE", "memory, counting files in scratch folders (60% of RAM)",),
    "cpu": ("number", "N", "CPUs, such as 2 or 0.5 (all)",),
    "pids": ("number", "N", "processes and threads (2048)",),
    "io_rbps": ("size", "SIZE", "bytes read a second from the grants' disks",),
    "io_wbps": ("size", "SIZE", "bytes written a second to the grants' disks",),
    "tmp_size": ("size", "SIZE", "the size of /tmp and of each other scratch folder (what mem allows)",),
    "changes_size": ("size", "SIZE", "the disk space that copy-on-write changes may take (half of what is free)",),
    "net": ("word", "MODE", "none (loopback only), gate (which the rules below imply), veth or host",),
    "egress": ("rules", "HOST[:PORT]", "allow a name, *.name, *, address or range; port 443, or * for all; or udp:HOST:PORT",),
    "egress_deny": ("rules", "HOST[:PORT]", "deny it, whatever else allows it",),
    "egress_private": ("rules", "CIDR", "a private range that allowed names may lead to",),
    "http_allow": ("rules", "RULE", "allow only such requests to its host: 'METHOD HOST[:PORT]/PATH'",),
    "http_deny": ("rules", "RULE", "allow all but such requests to its host",),
    "secret": ("rules", "NAME@HOST", "your variable reaches that host; the cell sees a placeholder",),
    "intercept": ("switch", "", "look inside TLS to every host, so that none leads to another",),
    "publish": ("rules", "HOSTPORT:PORT", "reach a port of the cell from the host's loopback",),
    "host_port": ("rules", "PORT", "reach a port of the host's loopback from the cell",),
    "audit_file": ("path", "FILE", "append the cell's events to it, as JSON Lines",),
    "allow_syscall": ("words", "NAME", "allow a system call that is denied by default",),
    "deny_syscall": ("words", "NAME", "deny one more system call",),
    "nested": ("switch", "", "let tools such as bubblewrap start a sandbox of their own",),
    "on_trip": ("word", "OUTCOME", "what a denied call does: errno (the default) or kill",),
    "ask": ("switch", "", "ask you about denied system calls and unlisted hosts",),
    "audit": ("words", "KIND,...", "report exec, open or trip events with no root helper",),
    "explain": ("switch", "", "watch every path and connection, to say what a failed command lacked",),
    "secure": ("switch", "", "have the root helper deny /etc/shadow and /etc/gshadow",),
    "deny": ("words", "PREFIX", "and every path of the cell's at or under this one",),
    "isolation": ("word", "TIER", "full (the default), landlock where there are no user namespaces, or auto",),
    "require": ("words", "LAYER", "refuse to run without this layer",),
    "env_file": ("paths", "FILE", "set the variables in a file of K=V lines",),
    "profile": ("words", "NAME|FILE", "a TOML file of these keys, which flags add to",),
    "registries": ("switch", "", "read the package indexes that your pip, uv, npm, cargo and Go use",),
    "secret_command": ("words", "NAME=COMMAND", "get a secret's value from this command",),
    "secret_keyring": ("words", "NAME=SERVICE/ACCOUNT", "get a secret's value from the desktop keyring",),
}

CHOICES = {
    "changes": ("discard", "keep", "commit", "dry-run",),
    "net": ("none", "host", "gate", "veth",),
    "on_trip": ("errno", "kill",),
    "audit": ("exec", "open", "trip",),
    "isolation": ("full", "auto", "landlock",),
    "require": ("namespaces", "landlock", "seccomp", "cgroup", "watchdog", "gate", "veth", "supervisor", "audit", "lsm", "users",),
}

# With one of these keys, a client fills in `caller.env`, `caller.network` or `caller.images`.
KEYS_NEEDING_ENV = ("workspace", "project", "rw", "bind", "bind_ro", "dir", "overlay", "base", "toolchains", "explain",)
KEYS_NEEDING_NETWORK = ("net", "egress", "egress_deny", "egress_private", "http_allow", "http_deny", "secret", "intercept", "publish", "host_port", "ask", "registries",)
KEYS_NEEDING_IMAGES = ("image",)
