"""Building a Dockerfile. It runs in the client, and asks the daemon for cells and for steps in the image store.

`dockerfile.py` reads the file, `planner.py` expands it into steps, and `builder.py` takes those that are not cached.
"""
