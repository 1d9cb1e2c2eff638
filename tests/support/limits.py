"""Programs that use a known amount of memory."""

import agentcell

MB = 2**20


def python(code, cell=None, **options):
    return (cell or agentcell).run(["python3", "-IS", "-c", code], **options)


def hold(megabytes, seconds=1):
    return f"import time; held = b'x' * ({megabytes} << 20); time.sleep({seconds})"
