"""Gradle in a cell finds what it fetched outside. It starts slowly, so only `make compat` runs this."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import host, sh
from support.homes import leaks, plant, put

POM = "<project><groupId>example</groupId><artifactId>library</artifactId><version>1</version></project>"
BUILD = """
repositories { maven { url "http://127.0.0.1:%d" } }
configurations { needed }
dependencies { needed "example:library:1" }
task show { doLast { println configurations.needed.singleFile.text } }
"""


@pytest.mark.needs("gradle")
def test_gradle_builds_offline(home, tmp_path):
    project = tmp_path / "project"
    put(home / "www/example/library/1/library-1.pom", POM)
    put(home / "www/example/library/1/library-1.jar", "fetched")
    plant(home, [".gradle/gradle.properties"])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=home / "www")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            put(project / "build.gradle", BUILD % server.server_port)
            assert host(f"gradle -q --no-daemon -g {home}/.gradle show", project).split() == ["fetched"]
        finally:
            server.shutdown()
    assert sh("gradle -q --no-daemon --offline show", project=project).split() == ["fetched"]
    assert leaks(home, project=project) == []
