"""Telling which of the user's git settings may hold a credential, and so must stay out of a cell.

Other tools keep their own settings in git's files, so no list of names could be complete. A setting is therefore judged
by the words in its name, and by what its value looks like.
"""

import re

from agentcelld.git.settings import Setting

_LONGEST = 2**14  # characters. A longer setting is not examined, and counts as a credential.
_SECTIONS = ("credential", "imap")
_PEOPLE = ("name", "email", "signingkey")
_FREELY_NAMED = ("alias", "advice", "color", "pager", "pretty")  # Their keys name commands and the like.
_KEY = re.compile(
    r"token|pass(w|phrase|$)|pwd$|secret|credential|cookie|auth(?!or)|authoriz|key$|^pat$|extraheader|sslcert|smtpuser"
)
# A user's name in an ssh URL is no secret, but in any other it is often a token.
_URL = re.compile(r"(?<!ssh)(?<!ssh\+git)://[^/\s@]*@|://[^/\s:@]*:[^/\s@]*@|://[^\s?:]*(:\d[^\s?:]*)?\?\w+=")
_IN_TEXT = re.compile(
    r"""(token|passw(or)?d|passphrase|secret|(api|access|private)[_-]?key|authorization)["']?[ ]?[=:]
    | --?(token|pass(w(or)?d|phrase|in)?|secret|api-?key)[ ] | \bbearer[ ] | \bsshpass\b | PRIVATE[ ]KEY
    | [ ](-u|--user)[ =]?[^\s:]{1,256}:\S | \b(enc|aes-[\w-]{1,20})[ ][^|;]{0,256}(?<![^ ])-k[ ]
    | ^[\w.+-]+:[^\s/@]+@ | \b(gh[pousr]_|github_pat_|glpat-|xox[abprs]-)""",
    re.VERBOSE | re.IGNORECASE,
)
_PATH = re.compile(r"""(?<![^\s"'=!])~?/\S*""")
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{20,}")


def may_be_credential(setting: Setting) -> bool:
    section, subsection, key, value = setting
    if section in _SECTIONS or len(subsection) + len(value) > _LONGEST:
        return True
    if section in ("user", "author", "committer") and key in _PEOPLE:
        return "PRIVATE KEY" in value
    is_harmless = section in _FREELY_NAMED or (section, key) == ("trailer", "key") or value.lower() in ("true", "false")
    if not is_harmless and _KEY.search(key):
        return True
    return any(_URL.search(text) or _IN_TEXT.search(text) or _looks_random(text) for text in (subsection, value))


def _looks_random(text: str) -> bool:
    """Whether it has a long word of both letters and digits. Paths are left out, since stores name folders so."""
    return any(not word.isalpha() and not word.isdigit() for word in _LONG_WORD.findall(_PATH.sub("", text)))
