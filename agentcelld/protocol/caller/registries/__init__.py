"""The `registries` key: read-only access to the package indexes that the user's own tools name.

The client turns that key into HTTP rules, secrets, and settings for the cell in which placeholders stand for tokens.
`apply.py` is the entry. One module for each tool reads its settings through `settings.py`, asks each index where its
downloads are through `downloads.py`, and records the outcome in an `Access`. No registry's host is written here: even a
tool's default comes from the tool.
"""
