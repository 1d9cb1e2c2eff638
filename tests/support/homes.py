"""Filling a made-up home folder, and searching a cell for what was planted there."""

from support import sh


def put(path, text, mode=0o700):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def plant(top, names):
    for name in names:
        put(top / name, "hunter2", 0o644)


def leaks(top, **policy):
    """The files below `top`, the caches and the cell's home, and the variables, in which a cell finds the password."""
    return sh(f"grep -Rsl hunter2 {top} /var/cache/*/ ~ || true; env | grep hunter2 || true", **policy).splitlines()
