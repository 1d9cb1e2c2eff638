"""Noticing what commands try and do not get. This runs in the monitor.

An *attempt* is only what the cell itself could know: a path that was not there, a name that did not resolve, a call
that the filter denied. The daemon's `explain/` compares attempts with the host, and so turns some into denials. No
verdict rests on anything here.
"""
