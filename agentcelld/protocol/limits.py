"""How much one connection may have outstanding. docs/protocol.md states these."""

MAX_RUNNING = 1024  # requests that have not been answered
MAX_HELD = 2**26  # bytes of those requests
STREAM_BACKLOG = 2**18  # unread bytes past which streaming commands are made to wait
REPLY_BACKLOG = 2**24  # unread bytes past which no further request is read
INPUT_BACKLOG = 2**23  # bytes of `exec.input` not yet taken, past which no further request is read
MOST_PASSED_FDS = 128  # to one command, besides its stdio, as in native/init/init.h
LONGEST_LIFETIME = 365 * 86400  # seconds that a cell may have left
