"""Container images: the store, and the ways in and out of it.

The daemon runs `service.py`, which only looks images up. All other work is a job for a process of its own, `worker.py`,
which has every right over the ids of a cell's users, and takes archives, registries and cells' files as hostile.
"""
