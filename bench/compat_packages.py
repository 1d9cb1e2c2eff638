"""Smoke tests of Debian packages of many families, inside a cell and outside. It fails on a difference.

Each is chosen for something that it keeps outside its own program: settings in /etc, data in /var, or plug-ins. The
packages are in smoke-packages.txt. Arguments choose some of them.
"""

import os
import subprocess
import sys
import tempfile

from measure import private_daemon

import agentcell

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin", "LANG": "C.UTF-8", "TERM": "xterm", "USER": "agent"}
TIME_LIMIT = 120
SMOKE_TESTS = {
    "dpkg": "dpkg-query -W coreutils; dpkg -S /usr/bin/env; dpkg-architecture -q DEB_HOST_ARCH",
    "apt": "apt-cache policy coreutils | head -3; apt-mark showmanual | wc -l",
    "php-cli": 'php -m; php -r \'echo ini_get("error_reporting"), ctype_alpha("a");\'',
    "ruby": "ruby -ryaml -ropenssl -e 'puts({a: 1}.to_yaml, Gem.default_dir)'; gem list 2>&1 | wc -l",
    "perl": 'perl -MNet::Config -MPOSIX -e \'print scalar(getservbyname("kpasswd", "tcp")), scalar %NetConfig\'',
    "python3": 'python3 -c \'import mimetypes, sitecustomize, ssl; print(mimetypes.guess_type("a.odt"), '
    "len(ssl.create_default_context().get_ca_certs()))'",
    "tcl": "echo 'puts [clock format 0 -timezone :Asia/Tokyo]' | tclsh",
    "lua5.4": "lua5.4 -e 'print(package.path)'",
    "guile-3.0": 'guile -c \'(display (getservbyname "http" "tcp"))\'',
    "nodejs": "node -p 'require(\"crypto\").getCiphers().length + Intl.DateTimeFormat().resolvedOptions().timeZone'",
    "default-jre-headless": "keytool -list -cacerts -storepass changeit | grep -c trustedCertEntry",
    "maven": "mvn -v | sed -n 1,3p",
    "gcc": "echo 'int main() {}' | gcc -xc - && ./a.out && ldconfig -p | wc -l",
    "cmake": "echo 'project(a C)' >CMakeLists.txt; cmake . 2>/dev/null | grep -c done",
    "gdb": "gdb -batch -ex 'show version' -ex 'info functions ^main$' /usr/bin/env | head -1",
    "chromium": "chromium --version 2>/dev/null",
    "imagemagick": "convert -size 40x20 -pointsize 9 label:a a.png; identify -format %wx%h a.png; convert -list policy",
    "graphviz": "echo 'digraph { a -> b }' | dot -Tsvg | grep -c text",
    "ghostscript": "gs -q -sDEVICE=bbox -c '/Helvetica 9 selectfont 9 9 moveto (a) show showpage quit' 2>&1; paperconf",
    "fontconfig": "fc-match serif; fc-list | wc -l",
    "texlive-base": "pdftex '\\relax a\\bye' >/dev/null; test -s texput.pdf; kpsewhich -engine=pdftex pdftex.fmt",
    "man-db": "man -P cat ls | wc -l; whatis ls",
    "aspell-en": "echo 'helo world' | aspell list",
    "libxml2-utils": "xmlcatalog /etc/xml/catalog '-//OASIS//DTD XML Catalogs V1.0//EN'",
    "file": "file /usr/bin/env /etc/services",
    "sqlite3": "sqlite3 a.db 'select sqlite_version()'",
    "postgresql": "pg_config --version || psql --version; pg_lsclusters -h | cut -d' ' -f1-3",
    "nginx-light": "echo 'pid pid; events {} http { include /etc/nginx/mime.types; }' >a.conf; "
    "nginx -T -q -e stderr -p . -c $PWD/a.conf 2>&1 | grep -c text/html",
    "dbus": "dbus-run-session -- dbus-send --session --print-reply=literal --dest=org.freedesktop.DBus / "
    "org.freedesktop.DBus.ListNames 2>/dev/null",
    "gnupg": "echo a | gpg -q --batch --passphrase b -c >a; gpg -q --batch --passphrase b -d a; gpgconf --kill all",
    "openssl": "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a.test -keyout key 2>/dev/null "
    "| openssl x509 -noout -ext basicConstraints",
    "vim": "vim -es -u /etc/vim/vimrc -c 'redir >out | set runtimepath? | q'; grep -c /etc/vim out",
    "zsh": "zsh -c 'autoload -U compinit; compinit -D -u; print ${#_comps}'",
    "iproute2": "ip -o addr show lo | grep -o 'scope [a-z]*' | head -1",
}


def compare(line: str) -> list[tuple[int, bytes]]:
    """The exit status and the output, outside and in a cell."""
    argv = ["sh", "-ec", line]
    with tempfile.TemporaryDirectory() as there, tempfile.TemporaryDirectory() as here:
        environment = ENVIRONMENT | {"HOME": there}
        outside = subprocess.run(
            argv, cwd=there, env=environment, input=b"", capture_output=True, timeout=TIME_LIMIT, check=False
        )
        inside = agentcell.run(argv, workspace=here, env=ENVIRONMENT, timeout=TIME_LIMIT)
    return [
        (outside.returncode, (outside.stdout + outside.stderr).replace(there.encode(), b"~")),
        (inside.exit_code, (inside.stdout + inside.stderr).replace(b"/home/agent", b"~")),
    ]


def main() -> None:
    if os.geteuid() == 0:
        sys.exit("Run this as an ordinary user: root's results would differ for other reasons than the cell.")
    packages, wrong = sys.argv[1:] or list(SMOKE_TESTS), 0
    with private_daemon():
        for package in packages:
            outside, inside = compare(SMOKE_TESTS[package])
            verdict = (
                "fails outside" if outside[0] or not outside[1] else "the same" if outside == inside else "differs"
            )
            print(f"{package:<24}{verdict}", flush=True)
            if verdict != "the same":
                wrong += 1
                print(f"    outside: {outside!r:.400}\n    in a cell: {inside!r:.400}")
    print(f"{len(packages)} packages, {wrong} different")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
