"""Shells and Pythons that keep their state, which clients know as sessions.

An interpreter is an ordinary command that lasts. It takes each step and reports its end on descriptors that carry no
output, so nothing that a step prints can be taken for either. A step that means to can still forge its own report. So
reports are bounded, and nothing in them is trusted.
"""
