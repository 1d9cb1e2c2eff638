"""A cell has all of the system that programs need, and none of its credentials.

The tests' daemons have mounts of their own, in which folders of the test's take the place of the host's.
"""

import os
import shutil
from pathlib import Path

import pytest

import agentcell
from agentcelld.common.credentials import scrub
from support import host, sh
from support.mounts import with_own_mounts

SECRET = "hunter2hunter2hunter2"
PLANTED = {
    "etc/pip.conf": "[global]\nindex-url = https://me:{}@example.com/simple\ntimeout = 7",
    "etc/npmrc": "//example.com/:_authToken={}",
    "etc/uv/uv.toml": 'index-url = "https://example.com/{}/simple"',
    "usr/local/etc/npmrc": "_auth={}",
    "etc/apt/sources.list": "deb https://me:{}@example.com/debian stable main",
    "etc/apt/auth.conf.d/one.conf": "machine example.com login me password {}",
    "etc/apt/apt.conf.d/proxy": 'Acquire::http::Proxy "http://me:{}@example.com";',
    "etc/conda/.condarc": "channels:\n  - https://example.com/t/{}/main",
    "etc/maven/settings.xml": "<server><id>one</id><password>{}</password></server>",
    "etc/nuget/NuGet.Config": '<add key="ClearTextPassword" value="{}" />',
    "etc/environment": "ANYTHING={}",
    "etc/profile.d/mine.sh": "export ANYTHING={}",
    "etc/gitconfig": "[http]\n\textraHeader = Authorization: Bearer {}",
    "etc/machine-id": "{}",
    "etc/fstab": "//example.com/share /mnt cifs user=me,password={} 0 0",
    "etc/ssh/ssh_host_ed25519_key": "{}",
    "etc/ssl/certs/both.pem": "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----",
    "etc/docker/config.json": '{{"auths": {{"example.com": {{"auth": "{}"}}}}}}',
    "etc/cron.d/backup": "0 0 * * * root backup {}",
    "etc/.git/config": "{}",
    "etc/tool/token": "{}",
    "etc/tool/store.bin": "\0{}",
    "etc/tool/tool.yaml": "colour: blue\ndatabase:\n  password: {0}\napi_key: '{0}'\n# old_token: {0}",
    "etc/tool/tool.json": '{{"clientSecret": "{}", "colour": "blue"}}',
    "etc/tool/tool.php": "define('DB_PASSWORD', '{}');",
    "etc/tool/tool.conf": "requirepass {0}\nexport AWS_SECRET_ACCESS_KEY=/{0}\nanything ghp_{0}",
    "etc/tool/forms": 'proxy=me:{0}@proxy.test:3128\nproxy-user = "me:{0}"\nOPTIONS="--password {0}"\n'
    "requirepass {0} # why\npassword=${0}\nencryptionKey: {0}\nurl=https://example.com/?a=b&sig={0}",
    "etc/tool/block.yaml": "password: |\n  {}",
    "etc/tool/lines.xml": "<password>\n  {}\n</password>",
    "var/lib/tar/large": "x\n" * 2**16 + "password={}",
    "opt/served/server.key": "{}",
    "var/lib/cloud/instance/data": "{}",
    "var/lib/not-installed/state": "{}",
    "var/lib/perl/.env": "{}",
    "var/lib/grep/state": "token={}",
    "var/log/tool.log": "{}",
    "opt/unlinked/state": "{}",
    "opt/deployed/.env": "{}",
}
NEEDED = {"etc/tool/conf.d/plain": "plain", "var/lib/sed/data": "data", "opt/tool/bin/tool": "#!/bin/sh\necho tool"}


@pytest.fixture
def on_system(tmp_path):
    """Runs a script whose `agentcell` has a daemon of its own, on a system that has these files."""
    files = {name: text.format(SECRET) for name, text in PLANTED.items()} | NEEDED | {"etc/tool/closed": SECRET}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    shutil.copy("/etc/ld.so.cache", tmp_path / "etc")
    links = "ln -s /opt/tool/bin/tool /opt/deployed/bin/app /opt/served/bin/server usr/local/bin"
    host(f"mkdir run usr/local/bin; {links}; chmod -R 755 etc var opt usr; chmod 600 etc/tool/closed", tmp_path)
    arrange = "for folder in etc var opt usr/local; do mount --bind $folder /$folder; done"
    start = "export XDG_RUNTIME_DIR=$PWD/run AGENTCELL_SOCKET=$PWD/run/socket; trap 'agentcell stop' EXIT"
    return lambda script: with_own_mounts(arrange, f"{start}\n{script}", cwd=tmp_path)


@pytest.mark.parametrize("isolation", ["full", "landlock"])
@pytest.mark.also_as_root
def test_planted_credentials_stay_out_and_the_rest_is_there(on_system, isolation):
    paths = " ".join(f"/{name}" for name in [*PLANTED, "etc/tool/closed"])
    search = f"grep -ls {SECRET} {paths} || true"
    needed = "cat /etc/tool/conf.d/plain /var/lib/sed/data; tool"
    said = on_system(f"({search}) | wc -l; agentcell run --isolation {isolation} -- sh -c '{search}; {needed}'")
    assert said.split() == [str(len(PLANTED) + 1), "plain", "data", "tool"]


def test_a_scrubbed_file_keeps_its_other_settings(on_system):
    program = 'import json; print(json.load(open("/etc/tool/tool.json")), open("/etc/pip.conf").read())'
    said = on_system(f"agentcell run -- python3 -ISc '{program}'")
    assert "{'clientSecret': '', 'colour': 'blue'}" in said and "https://example.com/simple\ntimeout = 7" in said


def test_the_next_cell_has_what_the_host_changed_and_a_running_one_has_not(on_system):
    said = on_system("""
        agentcell create --name early >/dev/null
        echo edited >/etc/tool/conf.d/plain; agentcell run -- cat /etc/tool/conf.d/plain
        mkdir -m 755 /etc/new; echo new >/etc/new/file; chmod 644 /etc/new/file; agentcell run -- cat /etc/new/file
        chmod 600 /etc/new/file; agentcell run -- sh -c 'cat /etc/new/file || echo private'
        agentcell exec early -- cat /etc/tool/conf.d/plain
        rm -r run/agentcell/system; agentcell run -- cat /etc/tool/conf.d/plain
    """)
    assert said.split() == ["edited", "new", "private", "plain", "edited"]


def test_a_copy_is_used_again_unless_it_has_lost_a_file(on_system):
    said = on_system("""
        sleep 1.1
        for turn in 1 2; do agentcell run --standalone -- true; stat -c %i run/agentcell/system/*/etc/tool; done
        rm run/agentcell/system/*/etc/tool/conf.d/plain; agentcell run --standalone -- cat /etc/tool/conf.d/plain
    """).split()
    assert said == [said[0], said[0], "plain"]


@pytest.mark.parametrize("dst", ["/etc/hosts", "/etc/services", "/etc/new", "/etc/ssl/new/file", "/etc/mtab.d/file"])
def test_a_file_can_be_granted_anywhere_in_etc(note, dst):
    said = sh(f"cat {dst}; echo; id -un; ls /etc/ssl/certs | wc -l", bind_ro=[f"{note}:{dst}"], uid=0)
    assert said.split() == ["before", "root", sh("ls /etc/ssl/certs | wc -l").strip()]


@pytest.mark.parametrize(
    "line",
    [
        b"always-auth=true",
        b"keystore.type=pkcs12",
        b"private_key = $dir/private/key.pem",
        b"password_file = /etc/tool/file",
        b"kpasswd\t\t464/tcp",
        b'[ "$token" == other ]',
        b"bind-key -n C-a send-prefix",
        b"QUJDREVGtoken==",
        b"""<delegate command="gs '-sPDFPassword=%a' -q"/>""",
        b'<add type="A, PublicKeyToken=b77a5c561934e089" />',
        b"metalink=https://example.com/metalink?repo=a&arch=$basearch",
        b"url = ssh://git@example.com/a",
    ],
)
def test_what_is_no_credential_is_left_as_it_is(line):
    assert scrub(line) == line


@pytest.mark.needs("dpkg-query", "chromium", "mvn", "php")
@pytest.mark.parametrize("line", ["dpkg-query -W dpkg", "chromium --version", "mvn -v | head -1", "php -m"])
@pytest.mark.also_as_root
def test_programs_that_keep_their_settings_or_data_there(line):
    assert sh(line) == host(f"env -i PATH=/usr/bin:/bin HOME={os.environ['HOME']} {line}", "/") != ""


def test_the_machine_is_not_named():
    identity = agentcell.run(["cat", "/etc/machine-id", "/etc/hostname"], text=True).stdout.split()
    assert (len(identity[0]), identity[1]) == (32, "agentcell")
    assert not Path("/etc/machine-id").exists() or identity[0] != Path("/etc/machine-id").read_text().strip()
