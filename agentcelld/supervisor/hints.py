"""What to tell the user of a command that has failed, after a call of its was denied.

Many programs try such a call and then do without it, so nothing is said of a command that succeeds.
"""

X32 = "a program made x32 system calls, which no cell allows. Build it for x86-64 or i386."
UNTRACEABLE = (
    "a 32-bit program's socket call failed, since it can be checked only if no debugger traces the program, and if "
    "the host allows ptrace."
)
