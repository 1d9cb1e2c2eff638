"""Reading git's files on the host: settings, the index, ignore rules and objects.

A cell may have written the files, and git would obey them. So git itself is run only to list settings, in
`effective.py`. The daemon and changeset workers use this package, and monitors use `roles.py`. Nothing here knows of
changesets: merging a cell's refs and index is in `agentcelld.changes.git`.
"""
