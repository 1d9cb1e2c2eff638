"""Writing a policy's value as the flag that gives it."""

import shlex


def flag(key: str, value: object) -> str:
    return f"--{key.replace('_', '-')} {shlex.quote(str(value))}"
