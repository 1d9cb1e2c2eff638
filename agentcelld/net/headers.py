"""Lists of HTTP headers, whose names may be in any letter case."""

Headers = list[tuple[bytes, bytes]]

MOST_HEADERS = 128  # Once parsed, a short header takes 30 times its size in memory.
MOST_RESPONSE_HEADERS = 512


def header(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def header_tokens(headers: Headers, name: bytes) -> list[bytes]:
    return [word.strip().lower() for value in header(headers, name) for word in value.split(b",")]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(key, value) for key, value in headers if key.lower() not in names]
