"""The 32-bit system calls that a 64-bit kernel also takes, and which 64-bit call each one stands for.

The ABI belongs to a call and not to a process: on x86-64, any process can make an i386 call with `int 0x80`. Filters
and handlers know every call by its 64-bit name, so that one rule covers all its forms. A 32-bit call that has no such
name is left out here, and so gives ENOSYS.
"""

from agentcelld.kernel.syscall_table import NUMBERS

COMPAT = {"x86_64": "i386", "aarch64": "arm"}
X32 = range(0x4000_0000, 0x8000_0000)  # the numbers of x86-64's third ABI

# Each has its arguments where the 64-bit call has them, as far as any rule looks. `nice` is the exception.
_SAME_AS = {
    "waitpid": "wait4", "umount": "umount2", "stime": "settimeofday", "nice": "setpriority", "readdir": "getdents",
    "oldstat": "stat", "oldfstat": "fstat", "oldlstat": "lstat", "fstatat64": "newfstatat",
    "olduname": "uname", "oldolduname": "uname", "_llseek": "lseek", "_newselect": "select", "mmap2": "mmap",
    "signal": "rt_sigaction", "sigaction": "rt_sigaction", "sigsuspend": "rt_sigsuspend", "sigreturn": "rt_sigreturn",
    "sigpending": "rt_sigpending", "sigprocmask": "rt_sigprocmask", "sgetmask": "rt_sigprocmask",
    "ssetmask": "rt_sigprocmask", "ugetrlimit": "getrlimit", "send": "sendto", "recv": "recvfrom",
    "fadvise64_64": "fadvise64", "arm_fadvise64_64": "fadvise64", "arm_sync_file_range": "sync_file_range",
    "set_tls": "set_thread_area", "cacheflush": "cacheflush", "socketcall": "socketcall", "ipc": "ipc",
}  # fmt: skip
_WIDER = ("_time64", "64", "32")  # the endings of calls that were added for wider times, offsets or ids

# What the first argument of each of i386's two multiplexers selects. For `socketcall`, with the number of arguments.
SOCKETCALLS = {
    1: ("socket", 3), 2: ("bind", 3), 3: ("connect", 3), 4: ("listen", 2), 5: ("accept", 3), 6: ("getsockname", 3),
    7: ("getpeername", 3), 8: ("socketpair", 4), 9: ("sendto", 4), 10: ("recvfrom", 4), 11: ("sendto", 6),
    12: ("recvfrom", 6), 13: ("shutdown", 2), 14: ("setsockopt", 5), 15: ("getsockopt", 5), 16: ("sendmsg", 3),
    17: ("recvmsg", 3), 18: ("accept4", 4), 19: ("recvmmsg", 5), 20: ("sendmmsg", 4),
}  # fmt: skip
IPC_CALLS = {
    1: "semop", 2: "semget", 3: "semctl", 4: "semtimedop", 11: "msgsnd", 12: "msgrcv", 13: "msgget", 14: "msgctl",
    21: "shmat", 22: "shmdt", 23: "shmget", 24: "shmctl",
}  # fmt: skip

# The calls that name users or groups, and which of their arguments do.
ID_ARGUMENTS = {
    **dict.fromkeys(["chown", "fchown", "lchown"], (1, 2)),
    "fchownat": (2, 3),
    **dict.fromkeys(["setuid", "setgid"], (0,)),
    **dict.fromkeys(["setreuid", "setregid"], (0, 1)),
    **dict.fromkeys(["setresuid", "setresgid"], (0, 1, 2)),
}
CHOWNS = ("chown", "fchown", "lchown", "fchownat")
SHORT_IDS = ID_ARGUMENTS.keys() - {"fchownat"}  # Under these names, the 32-bit ABIs take ids of 16 bits.


def _native_name(name: str) -> str | None:
    forms = (form for form in (name, *map(name.removesuffix, _WIDER)) if form in NUMBERS["x86_64"])
    return _SAME_AS.get(name) or next(forms, None)


# For each ABI and number: the call's own name, and its 64-bit name.
CALLS = {
    abi: {number: (name, native) for name, number in table.items() if (native := _native_name(name))}
    for abi, table in NUMBERS.items()
}


def widen(abi: str, name: str, registers: tuple[int, ...]) -> list[int]:
    """Return the arguments of the 32-bit call `name` as its 64-bit counterpart would have been given them.

    A 64-bit process can fill the registers' upper halves, which the kernel ignores.
    """
    words = [value % 2**32 for value in registers]
    if name in SHORT_IDS:
        for index in ID_ARGUMENTS[name]:
            words[index] = 2**32 - 1 if words[index] % 2**16 == 2**16 - 1 else words[index] % 2**16
    elif name == "truncate":
        words[1] = ((words[1] ^ 2**31) - 2**31) % 2**64
    elif name == "truncate64":
        low, high = words[2:4] if abi == "arm" else words[1:3]  # On arm, a pair starts at an even register.
        words[1] = low | high << 32
    elif name == "fallocate":
        words[2:4] = words[2] | words[3] << 32, words[4] | words[5] << 32
    elif name == "send":
        words[4:] = 0, 0
    elif name == "nice":
        words[:3] = 0, 0, words[0]
    return words
