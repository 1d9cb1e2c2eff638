"""The words with which programs report what a cell may have refused them."""

KEPT_OUTPUT = 4096  # bytes from the end of a failed command's error output, in which they are looked for

MISSING = (
    "no such file", "enoent", "not found", "not exist", "n't exist", "cannot open", "can't open", "could not open",
    "unable to open", "cannot find", "can't find", "could not find", "cannot read", "could not read", "can't cd",
    "nonexistent", "missing", "permission denied", "eacces",
)  # fmt: skip
READ_ONLY = ("read-only file system", "erofs")
UNRESOLVED = ("resolve host", "name resolution", "name or service not known", "enotfound", "eai_again", "dns error")
NO_SERVER = ("connection refused", "econnrefused", "failed to connect", "could not connect")
NOT_PERMITTED = ("operation not permitted", "eperm", "must be superuser")
EXPECTED_HERE = {"no makefile found": "Makefile", "not a git repository": ".git"}  # and the file that each means
_OTHERS = ("network is unreachable", "enetunreach", "no module named", *EXPECTED_HERE)


def has_symptom(output: str) -> bool:
    return any(map(output.lower().__contains__, MISSING + READ_ONLY + UNRESOLVED + NO_SERVER + NOT_PERMITTED + _OTHERS))
