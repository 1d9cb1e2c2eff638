"""Matching the paths of HTTP requests against rules.

Servers decode a path in different ways: some once and some repeatedly, and some take a backslash for a slash or drop
`;parameters`. Each path is therefore decoded both strictly and loosely. An allow rule must match both forms, while a
deny rule need match only one.
"""

import re
from functools import lru_cache
from urllib.parse import unquote

_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_BROKEN = re.compile(r"%(?![0-9A-Fa-f]{2})|%00|#")
_DECODED = re.compile(r"[%;\\]|//")
_MOST_DECODINGS = 4
_LONGEST = 2**13


@lru_cache(maxsize=4)
def normalise(path: str) -> str:
    """Return the RFC 3986 normal form, which is what is checked and forwarded.

    Raises ValueError for a path on which servers would disagree.
    """
    if not path.startswith("/") or _BROKEN.search(path):
        raise ValueError("the path is malformed")
    if len(path) > _LONGEST:
        raise ValueError(f"the path is longer than {_LONGEST} bytes")
    kept: list[str] = []
    segments = _ESCAPE.sub(_normalise_escape, path).split("/")[1:]
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    path = "/" + "/".join(kept + [""] * (segments[-1] in (".", "..")))
    loose = _loosely(path)
    if {".", ".."} & set(loose.split("/")) or _ESCAPE.search(loose) or "\0" in loose:
        raise ValueError("the path has an encoded `..`, or is encoded many times over")
    return path


def _normalise_escape(escape: re.Match[str]) -> str:
    char = chr(int(escape[0][1:], 16))
    return char if _UNRESERVED.match(char) else escape[0].upper()


def _strictly(text: str) -> str:
    """Decode once, leaving encoded slashes as they are."""
    return "%2F".join(unquote(part, errors="surrogateescape") for part in re.split("%2[Ff]", text))


def _loosely(text: str) -> str:
    """Decode repeatedly, take backslashes for slashes, and drop `;parameters` and empty segments."""
    for _ in range(_MOST_DECODINGS):
        text = unquote(text, errors="surrogateescape")
    return re.sub("/+", "/", re.sub(";[^/]*", "", text.replace("\\", "/")))


@lru_cache(maxsize=4)
def _decodings(path: str) -> tuple[str, str]:
    return _strictly(path), _loosely(path)


@lru_cache(maxsize=2**14)
def _pattern_decodings(pattern: str, fold: bool) -> list[list[str]]:
    if not _DECODED.search(pattern):
        return [(pattern.casefold() if fold else pattern).split("*")] * 2
    parts = pattern.split("*")
    return [[read(part).casefold() if fold else read(part) for part in parts] for read in (_strictly, _loosely)]


@lru_cache(maxsize=2**14)
def landmark(pattern: str) -> str:
    """Return a text that is in the `landscape` of every path that the pattern matches. That rules most out quickly."""
    strict, loose = _pattern_decodings(pattern, True)
    return max((one for one, other in zip(strict, loose, strict=True) if one == other), key=len, default="")


def landscape(path: str) -> str:
    strict, loose = _decodings(path)
    return (f"{strict}/" if strict == loose else f"{strict}/ {loose}/").casefold()


def surely_matches(pattern: str, path: str) -> bool:
    """Whether the pattern matches however the path is decoded."""
    return all(map(_fits, _pattern_decodings(pattern, False), _decodings(path)))


def may_match(pattern: str, path: str) -> bool:
    """Whether the pattern matches under any decoding, ignoring case and a final slash."""
    for parts, text in zip(_pattern_decodings(pattern, True), map(str.casefold, _decodings(path)), strict=True):
        if any(_fits(parts, form) for form in (text, text.rstrip("/"), f"{text.rstrip('/')}/")):
            return True
    return False


def pattern_covers(outer: str, inner: str) -> bool:
    return _fits(outer.split("*"), inner)


def _fits(parts: list[str], text: str) -> bool:
    """Whether the text is these parts with anything between them. It never backtracks."""
    if len(parts) == 1:
        return text == parts[0]
    first, *middle, last = parts
    at, end = len(first), len(text) - len(last)
    for part in middle:
        if (at := text.find(part, at, end)) < 0:
            return False
        at += len(part)
    return at <= end and text.startswith(first) and text.endswith(last)
