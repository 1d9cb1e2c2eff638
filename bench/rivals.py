"""Launching `true` in other sandboxes, each as its own documents show."""

import sys
from collections.abc import Callable

import nono_py
import sandlock
from measure import TRUE


def nono() -> Callable[[], object]:
    granted = nono_py.CapabilitySet()
    granted.allow_path("/usr", nono_py.AccessMode.READ)
    granted.block_network()
    return lambda: nono_py.sandboxed_exec(granted, [TRUE]).exit_code and sys.exit("nono-py could not run `true`")


def sandlocked() -> Callable[[], object]:
    sandbox = sandlock.Sandbox(fs_readable=["/usr"])
    return lambda: sandbox.run([TRUE]).success or sys.exit("sandlock could not run `true`")
