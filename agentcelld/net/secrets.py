"""Secrets that a cell can use but not read.

The cell gets a placeholder in its environment. The gate replaces that with the real value in the headers of
requests to the secret's own host, and masks the value in whatever that host sends back.

Some package indexes take a token as a segment of the path. Such a secret's URLs have its placeholder in that segment,
and it is put in there and nowhere else. The links in that index's pages come back masked, so those count as well.
"""

import base64
import binascii
import hmac
import html
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

from agentcelld.net.headers import Headers
from agentcelld.protocol.errors import InvalidPolicy

_LONGEST = 2**14
_SHORTEST = 4  # A shorter one turns up by chance in downloads, which masking it would damage.
_FRAMING = (b"content-length", b"transfer-encoding")
_CONTROLS_TO_ZERO = bytes(0x20) + bytes(range(0x20, 0x100))
_JSON_ESCAPES = (("[<>&]", r"\u%04x"), ("[<>&=']", r"\u%04x"), ("[<>&+'`]", r"\u%04X"))  # of Go, Gson and .NET


class Secrets:
    def __init__(self, placeholders: dict[str, str], values: Mapping[str, str]) -> None:
        self.placeholders = placeholders
        self._values: dict[str, bytes] = {}
        self._spellings: dict[str, set[bytes]] = {}
        self._earlier: dict[str, set[bytes]] = {}
        for name in placeholders:
            self.assign(name, values.get(name, ""))

    def assign(self, name: str, text: str) -> None:
        """Give a secret its value. The one before it is still masked, since it may work for a while yet."""
        if not (value := text.strip().encode()):
            raise InvalidPolicy(f"`secret`: no value came for {name}", "Send it in `secrets`, beside the policy.")
        if len(value) > _LONGEST or min(value) < 0x20 or 0x7F in value:
            remedy = f"Give one line of at most {_LONGEST} bytes."
            raise InvalidPolicy(f"`secret`: the value of {name} cannot go in an HTTP header", remedy)
        if len(value) < _SHORTEST:
            remedy = f"Use a value of at least {_SHORTEST} bytes, or let the cell read it, with `env` and `egress`."
            raise InvalidPolicy(f"`secret`: the value of {name} is too short to be masked in responses", remedy)
        if value != self._values.get(name):
            self._earlier[name] = self._spellings.get(name, set())
            self._values[name], self._spellings[name] = value, _spellings(value)

    def swap(self, names: list[str], headers: Headers) -> tuple[Headers, dict[bytes, str]]:
        """Return the headers with the secrets put in, and a map from each text that now holds a secret to its name."""
        sent: dict[bytes, str] = {}
        for name in names:
            old, new = self.placeholders[name].encode(), self._values[name]
            swapped = [(key, _swap(key.lower(), value, old, new)) for key, value in headers]
            for (_, before), (_, after) in zip(headers, swapped, strict=True):
                if before != after:
                    sent[new] = name
                    if new not in after:
                        sent[after.split()[-1]] = name
            headers = swapped
        return headers, sent

    def with_placeholder(self, name: str, path: str, at: int) -> str:
        """Return a path with the placeholder for its segment `at`, if that is the value or its mask."""
        segments, value = path.split("/"), self._values[name]
        given = unquote("".join(segments[at : at + 1])).encode()
        if given == b"*" * len(value) or hmac.compare_digest(given, unquote(value).encode()):
            segments[at] = self.placeholders[name]
        return "/".join(segments)

    def with_value(self, name: str, path: str, at: int) -> str:
        segments = path.split("/")
        if segments[at : at + 1] == [self.placeholders[name]]:
            segments[at] = self._values[name].decode()
        return "/".join(segments)

    def spellings(self, names: list[str]) -> list[bytes]:
        return [text for name in names for text in self._spellings[name] | self._earlier[name]]


def _spellings(value: bytes) -> set[bytes]:
    """Return the forms in which a server repeats a value unasked: as it is, and in a URL, JSON, HTML or base64."""
    text = value.decode()
    in_json = json.dumps(text)[1:-1]
    forms = {text, quote(value), quote(value, ""), quote_plus(value), in_json, in_json.replace("/", "\\/")}
    forms |= {_escaped(in_json, *escapes) for escapes in _JSON_ESCAPES}
    forms |= {json.dumps(text, ensure_ascii=False)[1:-1], html.escape(text), html.escape(text, quote=False)}
    # In Basic authentication it follows a name of any length. These are the characters that depend on it alone.
    for before in range(3):
        encoded = base64.b64encode(bytes(before) + value).decode()
        forms.add(encoded[(before * 4 + 2) // 3 : (before + len(value)) * 4 // 3])
    return set(map(str.encode, forms))


def _escaped(text: str, characters: str, form: str) -> str:
    return re.sub(characters, lambda found: form % ord(found[0]), text)


def _swap(key: bytes, value: bytes, old: bytes, new: bytes) -> bytes:
    if key in (b"host", *_FRAMING):
        return value
    if key == b"authorization" and value[:6].lower() == b"basic " and old not in value:  # as from git, or `curl -u`
        try:
            login = base64.b64decode(value[6:].strip(), validate=True)
        except binascii.Error:
            return value
        return b"Basic " + base64.b64encode(login.replace(old, new)) if old in login else value
    return value.replace(old, new)


class Scrubber:
    """Replaces given texts in a stream with asterisks, which keeps its length.

    It holds back the end of the last line, as far as the longest text could reach. Holding back only what starts a
    text would show in the sizes of chunks, and let a cell guess a secret byte by byte. If what is held is flushed and
    the rest of a text follows, the rest is still masked.
    """

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts: list[bytes] = []
        self._recent = b""  # the end of the stream so far, as it came
        self._held = b""  # the end of that which has not been returned, masked
        self.has_masked = False  # anything in the stream
        self.add(texts)

    def __bool__(self) -> bool:
        return bool(self._texts)

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, texts: Iterable[bytes]) -> None:
        self._texts = sorted({*self._texts, *texts}, key=len, reverse=True)

    def fresh(self) -> "Scrubber":
        """Return one for the same texts in another stream."""
        return Scrubber(self._texts)

    def whole(self, data: bytes) -> bytes:
        for text in self._texts:
            data = data.replace(text, b"*" * len(text))
        return data

    def headers(self, headers: Headers) -> Headers:
        if not self._texts:
            return headers
        return [
            (name, value) if name.lower() in (b":status", *_FRAMING) else self._header(name, value)
            for name, value in headers
        ]

    def _header(self, name: bytes, value: bytes) -> tuple[bytes, bytes]:
        if name.lower().endswith(b"-bin"):  # gRPC sends such a value, as for the details of an error, in base64.
            with suppress(binascii.Error):
                if (masked := self.whole(plain := base64.b64decode(value + b"=="))) != plain:
                    value = base64.b64encode(masked).rstrip(b"=")
        return self.whole(name), self.whole(value)

    def feed(self, data: bytes) -> bytes:
        window, masked = self._recent + data, bytearray(self._held + data)
        returned = len(window) - len(masked)
        for text in self._texts:
            end = max(0, len(self._recent) - len(text) + 1)
            while (at := window.find(text, end)) >= 0:
                start, end = max(at, returned), at + len(text)
                masked[start - returned : end - returned] = b"*" * (end - start)
                self.has_masked = True
        self._recent, self._held = window[-len(self._texts[0]) :] if self._texts else b"", bytes(masked)
        return self._release(keep=len(self._recent) - self._recent.translate(_CONTROLS_TO_ZERO).rfind(0) - 1)

    def pause(self) -> bytes:
        """Return what is held, up to the start of a text. The server has stopped, perhaps to wait for an answer."""
        start = min((_start_of_prefix(self._recent, text) for text in self._texts), default=0)
        return self._release(keep=len(self._recent) - start)

    def flush(self) -> bytes:
        return self._release(keep=0)

    def _release(self, keep: int) -> bytes:
        cut = max(0, len(self._held) - keep)
        released, self._held = self._held[:cut], self._held[cut:]
        return released


def _start_of_prefix(data: bytes, text: bytes) -> int:
    at, view = max(len(data) - len(text), -1), memoryview(data)
    while (at := data.find(text[:1], at + 1)) >= 0:
        if text.startswith(view[at:]):
            return at
    return len(data)
