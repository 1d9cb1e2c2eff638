"""RUN: its cell, its policy, and what it leaves in the image."""

import asyncio
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import trio

import agentcell
from support import BIN, eventually, sh
from support import image_files as made
from support.builds import DEBIAN, Project

pytestmark = [pytest.mark.also_as_root, pytest.mark.needs(str(DEBIAN))]
images = made.images


@pytest.fixture
def project(images, tmp_path):
    agentcell.images.tag(images.resolve(DEBIAN), "debian")
    return Project(tmp_path / "context", images)


def leftovers(store):
    changesets = [name for name in os.listdir(store.state / "changes") if not name.endswith(".lock")]
    return changesets + store.store.listing("work") + store.workers()


def test_commands_have_the_stages_settings(project):
    dockerfile = """
        FROM debian
        ARG word=arg
        ENV kept=env
        RUN useradd -m ann && echo $word $kept $HOME >/tmp/log && chmod 666 /tmp/log && rm -r /usr/share/perl5
        WORKDIR /home/ann
        USER ann
        RUN ["python3", "-c", "import sys; print(sys.argv[1], file=open('/tmp/log', 'a'))", "$word"]
        SHELL ["/bin/bash", "-c"]
        RUN echo $(whoami) $HOME $PWD ${BASH_VERSION:+bash} >>/tmp/log; touch own
    """
    seen = sh(
        "cat /tmp/log; echo $word$kept; stat -c %U own; test ! -e /usr/share/perl5", image=project.build(dockerfile)
    )
    assert seen == "arg env /root\n$word\nann /home/ann /home/ann bash\nenv\nann\n"


def test_here_documents(project):
    dockerfile = """
        FROM debian
        ENV v=1
        RUN <<EOF
        # a comment
        echo plain $v >/log
        EOF
        RUN <<-EOF
        \t#!/usr/bin/env python3
        \tprint("python", file=open("/log", "a"))
        \tEOF
        RUN cat <<A >>/log && cat <<'B' >>/log
        $v
        A
        $v
        B
    """
    assert sh("cat /log", image=project.build(dockerfile)) == "plain 1\npython\n1\n$v\n"


def test_a_failure_keeps_the_steps_before_it(project):
    dockerfile = "FROM debian\nRUN echo first | rev\nARG code\nRUN echo why >&2; exit $code"
    with pytest.raises(agentcell.images.BuildFailed, match="Dockerfile:4: RUN exited with status 3") as failure:
        project.build(dockerfile, "failing", build_args={"code": "3"})
    assert (failure.value.line, failure.value.exit_code, failure.value.output) == (4, 3, "why\n")
    assert "tsrif\n" in project.log and not project.store.store.find("failing")
    image = project.build(build_args={"code": "0"})
    assert project.cached() == [True, False]
    assert project.build(build_args={"code": "0", "http_proxy": "x", "unused": "y"}) == image
    project.build(build_args={"code": "00"})
    assert project.cached() == [True, False]


def test_a_step_past_a_limit(project):
    with pytest.raises(agentcell.images.BuildFailed, match="--changes-size"):
        project.build("FROM debian\nRUN head -c 4M /dev/zero >/f; sleep 60", changes_size="1M")
    with pytest.raises(agentcell.images.BuildFailed, match="took too long"):
        project.build("FROM debian\nRUN sleep 60", timeout=0.1)


def test_the_network_needs_a_rule(project):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(418)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        line = f"exec 3<>/dev/tcp/127.0.0.1/{server.server_port} && printf 'GET / HTTP/1.0\\n\\n' >&3"
        line += " && cat <&3 >/got"
        with pytest.raises(agentcell.images.BuildFailed) as failure:
            project.build(f'FROM debian\nSHELL ["bash", "-c"]\nRUN {line}')
        assert "Connection refused" in failure.value.output
        assert "418" in sh("cat /got", image=project.build(host_port=[server.server_port]))
        server.shutdown()
    with pytest.raises(agentcell.images.BuildFailed, match=r"--egress files\.example\.test"):
        project.build("FROM debian\nRUN getent hosts files.example.test", egress=["other.test"])


def test_a_step_that_went_on_after_a_refusal_is_taken_again_under_other_rules(project):
    project.build("FROM debian\nRUN touch /offline\nRUN getent hosts files.example.test || true")
    assert "--egress files.example.test" in project.log
    project.build()
    assert project.cached() == [True, True]
    project.build(egress=["other.test"])
    assert project.cached() == [True, False]


def test_nothing_of_the_policy_stays_in_the_image(project, note, home, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    (home / ".npmrc").write_text("registry=https://packages.example.test/\n")
    monkeypatch.setenv("npm_config_registry", "https://packages.example.test/")
    policy = {"secret": ["TOKEN@api.example.test"], "ro": [note], "env": {"GIVEN": "1"}, "registries": True}
    line = 'test "$TOKEN$GIVEN" != 1 && cp /mnt/note /made && echo x | tee -a /etc/hosts /etc/resolv.conf "$npmrc"'
    line = f"npmrc=$(find /var/cache -name npmrc); {line}; test -s /made -a -s $npmrc"
    image = project.build(f"FROM debian\nARG hidden\nRUN {line}", build_args={"hidden": "hunter3"}, **policy)
    top = made.look_at(project.store.store.image(image).layers[0])
    assert {path for path in top if path not in (".", "etc", "var", "var/cache")} == {"made"}
    config, base = (project.store.call("config", image=one) for one in (image, "debian"))
    assert config["config"] == base["config"] and "hunter" not in str(config)


def test_a_background_job_ends_with_its_step(project):
    image = project.build("FROM debian\nRUN touch /log; while :; do echo more >>/log; done &\nRUN cp /log /copy")
    assert sh("cmp /log /copy && echo same", image=image) == "same\n"


def test_builds_at_once_and_in_event_loops(project):
    project.add({"Dockerfile": f"FROM debian\nCOPY . /c\nRUN echo {project.path} >/f"})
    builds = [project.build, lambda: trio.run(agentcell.aio.build_image, project.path).id]
    builds.append(lambda: asyncio.run(agentcell.aio.build_image(project.path)).id)
    with ThreadPoolExecutor() as pool:
        for image in pool.map(lambda build: build(), builds):
            assert sh("cat /f", image=image) == f"{project.path}\n"
    eventually(lambda: not leftovers(project.store))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_nothing(project, number):
    project.add({"Dockerfile": "FROM debian\nRUN touch /half; echo started; sleep 60"})
    before = agentcell.images.ls(all=True)
    command = ["env", "--default-signal=INT", BIN / "agentcell", "image", "build", project.path]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as build:
        assert b"started\n" in iter(build.stderr.readline, b"")
        build.send_signal(number)
        assert b"Traceback" not in build.stderr.read()
    eventually(lambda: not leftovers(project.store))
    assert {one.id for one in agentcell.images.ls(all=True)} == {one.id for one in before}


def test_a_job_that_is_killed_in_a_rename_leaves_the_folder_whole(project):
    listing = "cd /usr; [ -e share ] || mv moved share; find share | sort | cksum"
    line = "cd /usr; mv share moved & until [ -e moved ] || ls .agentcell-*/* >/dev/null 2>&1; do :; done"
    assert sh(listing, image=project.build(f"FROM {DEBIAN}\nRUN {line}")) == sh(listing, image=DEBIAN)
