"""Saying what a cell was refused, by which rule, and which flag would allow it. This runs in the daemon.

The same judges answer `agentcell why`, and sift the attempts that a monitor has seen. They read the real plan and the
real network rules, and enforce nothing.
"""
