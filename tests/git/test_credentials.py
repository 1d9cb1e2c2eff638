"""Which of the user's settings stay out of a cell."""

import pytest

from agentcelld.git.config import entries
from agentcelld.git.credentials import may_be_credential

WITHHELD = r"""
[credential] helper = store
[credential "https://example.com"] username = me
[http] extraHeader = X-Auth: abc
[http "https://example.com"] cookieFile = ~/jar
[http] sslKey = ~/client.key
[http] proxy = me:word@proxy.example.com:80
[url "https://abc@example.com/"] insteadOf = https://example.com/
[url "ssh://me:word@example.com/"] insteadOf = work:
[remote "x"] url = https://example.com/x?private=abc
[lfs] url = https://me:word@example.com/lfs
[sendemail] smtpPass = word
[forge] oauth-token = abc
[tracker] apiKey = abc
[tracker] login = 4f9a1c77e0b2d4f6a8c0e2b4d6f8
[alias] api = !curl -u me:word example.com
[alias] up = !FORGE_TOKEN=abc forge push
[alias] pr = !curl -H 'Authorization: abc' example.com
[core] sshCommand = sshpass -p word ssh
[filter "crypt"] clean = openssl enc -aes-256-cbc -k word
"""
CARRIED = r"""
[user] email = 1234567+abcdefghijklmnopqrst1@users.example.com
[user] signingKey = 0123456789ABCDEF0123456789ABCDEF01234567
[author] name = Token Secret
[alias] authors = shortlog -s
[alias] pass = !git add -u && git push -u origin HEAD
[url "git@example.com:"] insteadOf = https://example.com/
[url "ssh://git@example.com/"] pushInsteadOf = https://example.com/
[filter "lfs"] process = git-lfs filter-process
[filter "secret"] clean = /nix/store/0c7c5xw1fmz9a2k3l4p5q6r7s8v9w0x1-crypt/bin/crypt clean
[core] excludesFile = ~/.cache/0c7c5xw1fmz9a2k3l4p5q6r7s8v9w0x1/ignore
[gpg "ssh"] defaultKeyCommand = ssh-add -L
[trailer "sign"] key = Signed-off-by
[interactive] singleKey = true
[blame] markUnblamableLines = true
[format] pretty = format:%h %an <%ae> %s
"""


@pytest.mark.parametrize("line", [*WITHHELD.strip().splitlines(), *CARRIED.strip().splitlines()])
def test_verdict(line):
    [setting] = entries(line.encode())
    assert may_be_credential(setting) == (line in WITHHELD)
