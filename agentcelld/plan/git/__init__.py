"""Making git in a cell behave as the user's own git does. This is a part of planning, and runs in the daemon.

`user_git.py` asks that git for its settings. `settings.py` writes them out for the cell, `borrowed.py` shows the files
that they and the repository need from outside, and `signing.py` leads signatures to a granted agent.
"""
