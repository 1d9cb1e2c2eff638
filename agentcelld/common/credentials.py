"""Recognising credentials among the host's files, by a file's name and by its content.

Every repetition here is bounded or stops at the end of its line, so the time taken is linear.
"""

import fnmatch
import os
import re

_NAMES = """
    *secret* *credential* *passw* *token *tokens *token.* *shadow* *.key *[_-]key *apikey* id_[dre]* *.p12 *.pfx *.jks
    *keytab* *.kdbx *netrc .env .env.* *.env auth.conf* auth.json *pgpass private *kubeconfig* *user-data* debian.cnf
    .aws .azure .ssh .gnupg .kube .docker .git
"""
_STRONG = rb"passw(?:or)?d|passphrase|pass|secret|(?<!publickey)token|credentials?|authorization|masterauth|psk"
_STRONG += rb"|(?:bind|root)pw|api-?key"
_NAME = rb"(?:%b|(?<![a-z])(?:pwd?|auth)|(?:[_.]|^[ \t]{0,64}|access-?|secret-?|private-?)key" % _STRONG
_NAME += rb"|(?-i:[a-z](?<!public)Key))(?:[_-]?(?:id|base|hash|value|string|\d{1,2}))?"
_QUOTED = rb"\"[^\"\n]{0,8192}\"|'[^'\n]{0,8192}'"
_EQUALS = rb"[\"']?[ \t]{0,64}(?:=>|[=:]|(?<=[\"']),)[ \t]{0,64}"
_WORD = rb"[^\s=\"'<;&][^\s\"'<;&]{0,8192}"
# In each, the group `value` is what is taken out. It runs to the end of the line only if its name begins the line.
_ASSIGNMENTS = [
    rb"^[^=\"'<]{0,128}?%b%b(?P<value>%b|[^\s=].*)" % (_NAME, _EQUALS, _QUOTED),
    rb"%b%b(?P<value>%b|%b)" % (_NAME, _EQUALS, _QUOTED, _WORD),
    rb"%b[\"'] {1,8}value=(?P<value>%b)" % (_NAME, _QUOTED),
    rb"<[\w.-]{0,64}?(?:%b|key)>(?P<value>[^<]{1,8192})(?=<)" % _STRONG,
    rb"^[ \t#;]{0,64}(?:\w{1,32}[_-]|require)?(?:%b)[ \t]{1,64}(?P<value>%b|[^\s=]{1,1024})(?=;?\s{0,64}(?:#|$))"
    % (_STRONG, _QUOTED),
    rb"--[\w-]{0,32}?(?:%b) {1,8}(?P<value>%b|(?!-)%b)" % (_STRONG, _QUOTED, _WORD),
]
_TOKEN_PREFIX = rb"(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abps]-|npm_|pypi-|hf_|AKIA|AIza)"
_ANYWHERE = [
    rb"(?<!ssh)://(?P<value>[^/\s\"']{1,1024}@)",
    rb"(?:[=\s\"']|://)(?!mailto)[\w.%-]{1,64}(?P<value>:[^/\s\"'@]{1,256})@\w",
    rb"user(?:name)?\s{0,8}=?\s{0,8}\"?[\w.@-]{1,64}(?P<value>:[^\s\"]{1,256})",  # as curl has it
    rb"[?&](?:key|sig|[\w-]{0,16}signature)=(?P<value>%b)" % _WORD,
    rb"://[^/\s]{1,256}(?P<value>/t/[\w-]{8,256})",  # as conda has it
    rb"\b(?:Bearer|Basic) (?P<value>(?=\w{0,64}?[\d_.=-])[\w.~+/=-]{8,8192})",
    rb"(?-i:\b(?P<value>%b[\w-]{16,1024}))" % _TOKEN_PREFIX,
]
_PLAIN_VALUE = rb"(?i:true|false|yes|no|on|off|none|null)|\d|[\[{(]|%\w|\$[A-Z_\d]{1,64}|\$\w{1,64}/.*|\$[{(].*"
# A value that spans lines cannot be emptied line by line.
_PRIVATE_KEY = rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n){1,16}[\w+/=:-]{8}"
_BLOCK_VALUE = rb"(?im)(?:%b|key)(?:: {1,8}[|>][+-]?\s{0,8}$|>\s{0,8}$\s{1,128}[^\s<]{1,8192}\s{0,128}</)" % _STRONG
# Only lines that have one of these are looked at closely.
_HINTS = rb"pass|secret|token|credential|auth|pw|psk|key|://|@|user|sig|bearer|basic|gh[pousr]_|_pat_|glpat|sk-|xox|npm_|pypi-|hf_|akia|aiza"
# In the path of a package index's URL
_ANNOUNCED = r"(?a)/(?:t|auth|tokens?|key)/([\w.~=+-]{8,})(?=/|$)"
_WORDS = r"(?:[A-Z]?[a-z]{1,19}(?:[A-Z][a-z]{3,19})*|[A-Z]{2,15})\d{0,4}|[a-zA-Z]?\d{1,8}|"
_SHORTEST_TOKEN = 12

# This changes whenever the rules do.
RULES = repr((_NAMES, _ASSIGNMENTS, _ANYWHERE, _PLAIN_VALUE, _PRIVATE_KEY, _BLOCK_VALUE, _HINTS, _ANNOUNCED, _WORDS))

_is_named = re.compile("|".join(map(fnmatch.translate, _NAMES.split())), re.IGNORECASE).match


def is_credential_name(name: str) -> bool:
    return bool(_is_named(name))


def has_key_or_token(content: bytes) -> bool:
    """Whether a text has a private key, or a token of a well-known service. Unlike `scrub`, this suits source code."""
    token = rb"%b(?=[\w-]{0,64}\d)(?=[\w-]{0,64}[A-Za-z\d]{16})" % _TOKEN_PREFIX
    # A search that starts with `\b` is slow, so the start of the word is checked afterwards.
    before = (content[: found.start()][-1:] for found in re.finditer(token, content))
    return bool(re.search(_PRIVATE_KEY, content)) or not all(map(bytes.isalnum, before))


def token_in_path(path: str, has_login: bool = False) -> str:
    """Return the segment of an index's path that follows a word such as `auth`, or that is not made of words."""
    if announced := re.search(_ANNOUNCED, path):
        return announced[1]
    segments = (one for one in path.split("/") if len(one) >= _SHORTEST_TOKEN and not has_login)
    return next((one for one in segments if not all(re.fullmatch(_WORDS, it) for it in re.split("[-_.+@~]", one))), "")


def scrub_paths(content: bytes) -> bytes:
    """Take the tokens out of the URLs in a package manager's settings."""
    for path in re.findall(rb"//[^/\s]{1,256}(/[^\s\"',|:]{1,1024})", content):
        if token := token_in_path(os.fsdecode(path)):
            content = content.replace(os.fsencode(token), b"")
    return content


def cannot_be_scrubbed(content: bytes) -> bool:
    return bool(re.search(_PRIVATE_KEY, content) or re.search(_BLOCK_VALUE, content))


def scrub(content: bytes) -> bytes:
    """Empty the values in a text that look like credentials, and leave its syntax as it is."""
    has_hint = re.compile(_HINTS).search
    if not has_hint(content.lower()):
        return content
    return b"\n".join(_scrub_line(line) if has_hint(line.lower()) else line for line in content.split(b"\n"))


def _scrub_line(line: bytes) -> bytes:
    for pattern in _ANYWHERE:
        line = re.sub(pattern, _without_value, line, flags=re.IGNORECASE)
    for pattern in _ASSIGNMENTS:
        line = re.sub(pattern, _without_secret, line, flags=re.IGNORECASE)
    return line


def _without_secret(found: re.Match[bytes]) -> bytes:
    """A switch, a variable or a path is not the credential itself."""
    value = found["value"].strip().strip(b"\"',;")
    is_path = value.startswith(b"/") and os.path.isdir(b"/".join(value.split(b"/", 2)[:2]))
    return found[0] if is_path or re.fullmatch(_PLAIN_VALUE, value) else _without_value(found)


def _without_value(found: re.Match[bytes]) -> bytes:
    start, end = (place - found.start() for place in found.span("value"))
    quote = found["value"][:1]
    return found[0][:start] + quote * 2 * (quote in b"\"'") + found[0][end:]
