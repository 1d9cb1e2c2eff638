"""COPY, ADD, .dockerignore, and the cache of their steps."""

import bz2
import gzip
import json
import lzma
import os
import tarfile
from pathlib import Path

import pytest

import agentcell
from agentcell._build.archives import zstd
from agentcelld.protocol.copy_rules import changed_mode
from support import cli
from support import image_files as made
from support.builds import Project
from support.image_files import file, folder, hard_link, symlink, tar

pytestmark = pytest.mark.also_as_root
images = made.images


@pytest.fixture
def project(images, tmp_path):
    files = {"a.txt": "a", "b.txt": "b", ".dot": "dot", "src/x": "x", "src/sub/y": "y", "with space": "s"}
    return Project(tmp_path / "context", images).add(files)


@pytest.fixture
def base(tmp_path):
    accounts = file("etc/passwd", "ann:x:7:8::/:/bin/sh\n"), file("etc/group", "staff:x:50:\n")
    links = symlink("bin", "usr/bin"), symlink("up", "../../../outside"), symlink("loop", "loop")
    tools = file("usr/bin/tool", "tool", mode=0o4755, owner=(7, 8)), hard_link("usr/bin/same", "usr/bin/tool")
    lower = tar(*accounts, *links, *tools, file("usr/bin/gone"), folder("tmp", 0o1777))
    return made.layout(tmp_path / "base", lower, tar(file("usr/bin/.wh.gone"))).path


def top_layer(project, dockerfile):
    """The entries of the last step, as an export has them. Owners are there even with a single id."""
    agentcell.images.export(project.build(dockerfile), archive := project.path.with_name("export.tar"))
    with tarfile.open(archive) as outer:
        read = lambda digest: outer.extractfile("blobs/" + digest.replace(":", "/"))  # noqa: E731
        manifest = json.load(read(json.load(outer.extractfile("index.json"))["manifests"][0]["digest"]))
        with tarfile.open(fileobj=read(manifest["layers"][-1]["digest"])) as layer:
            return {one.name: (one.mode, one.uid, one.gid) for one in layer}


@pytest.mark.parametrize(
    ("lines", "texts"),
    [
        ("COPY a.txt /new/name", {"new/name": "a"}),
        ("COPY a.txt /new/", {"new/a.txt": "a"}),
        ("WORKDIR /w\nCOPY a.txt /w\nCOPY b.txt .\nCOPY src/x in/", {"w/a.txt": "a", "w/b.txt": "b", "w/in/x": "x"}),
        ("COPY src /d", {"d/x": "x", "d/sub/y": "y"}),
        ("COPY src/* /d/", {"d/x": "x", "d/y": "y"}),
        ("COPY ?.txt *dot none* /", {"a.txt": "a", "b.txt": "b", ".dot": "dot"}),
        ("COPY [^a].txt s*/s*/y /", {"b.txt": "b", "y": "y"}),
        ('COPY --link ["with space", "/to here/"]', {"to here/with space": "s"}),
        ("COPY ../../a.txt /b.txt /../", {"a.txt": "a", "b.txt": "b"}),
        (
            "ARG v=1\nCOPY <<one <<-'two' a.txt /\n\t'$v'\none\n\t$v\n\ttwo",
            {"one": "\t'1'\n", "two": "$v\n", "a.txt": "a"},
        ),
        ("COPY << EOF /f\ntext\nEOF", {"f": "text\n"}),
    ],
)
def test_where_files_go(project, lines, texts):
    assert project.texts(f"FROM scratch\n{lines}") == texts


def test_destinations_lead_through_the_images_links(project, base, tmp_path):
    project.add({"tree/bin/more": "m"})
    image = project.build(f"FROM {base}\nCOPY a.txt /bin\nCOPY tree /\nCOPY b.txt /up/")
    texts = project.store.texts(image)
    assert (texts["usr/bin/a.txt"], texts["usr/bin/more"], texts["outside/b.txt"]) == ("a", "m", "b")
    assert project.store.files(image)["bin"]["target"] == "usr/bin"
    assert not any((place / "outside").exists() for place in (tmp_path, *tmp_path.parents))


def test_links_never_lead_out_of_the_context(project, tmp_path):
    (secret := tmp_path / "secret").write_text("secret")
    project.add({"d/absolute": secret, "d/relative": Path("../../secret"), "d/up": tmp_path, "own": Path("/a.txt")})
    for source in ("d/absolute", "d/relative", "d/up/secret"):
        with pytest.raises(agentcell.NotFound, match="the context has no"):
            project.build(f"FROM scratch\nCOPY {source} /")
    image = project.build("FROM scratch\nCOPY d own d/up/* /")
    assert project.store.texts(image) == {"own": "a"} and project.store.files(image)["absolute"]["target"] == str(
        secret
    )


def test_owners_and_modes(project, base):
    def last(line):
        return top_layer(project, f"FROM {base}\n{line}")

    (project.path / "a.txt").chmod(0o750)
    assert last("COPY a.txt /tmp/").items() >= {"tmp": (0o1777, 0, 0), "tmp/a.txt": (0o750, 0, 0)}.items()
    assert last("COPY --chown=ann a.txt /n/").items() >= {"n": (0o755, 7, 8), "n/a.txt": (0o750, 7, 8)}.items()
    assert last("COPY --chown=7 --chmod=0600 a.txt /")["a.txt"] == (0o600, 7, 7)
    assert last("COPY --chown=ann:staff --chmod=go+w src /tmp")["tmp/sub/y"] == (0o666, 7, 50)
    assert last(f"COPY --from={base} /bin/tool /")["tool"] == (0o4755, 7, 8)
    assert last("USER ann\nWORKDIR /tmp/w").items() >= {"tmp": (0o1777, 0, 0), "tmp/w": (0o755, 7, 8)}.items()


@pytest.mark.parametrize(
    ("change", "mode", "is_folder", "result"),
    [("+x", 0o644, False, 0o755), ("u=rwX,go=rX", 0o600, True, 0o755), ("a+X,o-r", 0o644, False, 0o640)],
)
def test_symbolic_modes(change, mode, is_folder, result):
    assert changed_mode(change, mode, is_folder) == result


def test_copying_from_stages_and_images(project, base):
    lines = f"FROM {base} AS one\nCOPY a.txt /bin/\nFROM scratch\nCOPY --from=one bin /b\nCOPY --from=0 /etc/g* /"
    files = project.store.files(project.build(lines))
    assert files.keys() - {"."} == {"b", "b/a.txt", "b/tool", "b/same", "group"}
    assert files["b/tool"]["same"] == files["b/same"]["same"]
    assert project.texts(f"FROM scratch\nCOPY --from={base} / /") == project.store.texts(base)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("COPY *.txt /one", "cannot all become /one"),
        ("COPY src /etc/passwd", "/etc/passwd is not a folder"),
        ("WORKDIR /etc/passwd/x", "/etc/passwd is not a folder"),
        ("COPY clash /", "cannot replace the image's folder /etc"),
        ("COPY a.txt /loop/", "Too many levels"),
        ("COPY a.txt /.wh.etc", "would mean a deletion"),
        ("COPY --chown=bob a.txt /", "no user named 'bob'"),
        ("COPY --from=scratch absent /", "has no 'absent'"),
        ("ADD climbs.tar /", "leads out of the archive"),
        ("ADD cut.tar /", "cut.tar is damaged"),
        ("ADD cut.tgz /", "cut.tgz is damaged"),
    ],
)
def test_what_cannot_be_copied(project, base, line, words):
    whole = tar(file("first", "1"), file("f", os.urandom(50_000)))
    project.add(
        {
            "clash/etc": "",
            "climbs.tar": tar(file("../x")),
            "cut.tar": whole[:1100],
            "cut.tgz": gzip.compress(whole)[:-30],
        }
    )
    with pytest.raises(agentcell.Error, match=f"^Dockerfile:2: .*{words}"):
        project.build(f"FROM {base}\n{line}")


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_add_extracts_archives_by_their_content(project, compress):
    entries = (
        folder("."),
        file("./d/f", "f", owner=(3, 4)),
        hard_link("h", "./d/f"),
        symlink("l", "/e"),
        file("l/g", "g"),
    )
    project.add({"archive": compress(tar(*entries)), "fake.tar": "text", "src/inner.tar": tar(file("no"))})
    texts = project.texts(lines := "FROM scratch\nCOPY archive /kept\nADD fake.tar src /\nADD archive /to")
    assert texts.keys() == {"kept", "fake.tar", "inner.tar", "x", "sub/y", "to/d/f", "to/h", "e/g"}
    assert texts["to/h"] == "f" and top_layer(project, lines)["to/d/f"] == (0o644, 3, 4)


def test_add_refuses_a_header_that_would_fill_the_memory(project):
    project.add({"archive": gzip.compress(tar(file("f", pax_headers={"comment": "x" * 2**21})))})
    with pytest.raises(agentcell.InvalidRequest, match="1 MiB of headers"):
        project.build("FROM scratch\nADD archive /")


@pytest.mark.parametrize("settings", [{"Labels": ["a"]}, {"Shell": 1}, {"ExposedPorts": "80"}])
def test_a_base_with_odd_settings_is_refused(project, settings):
    made.layout(project.path / "base", tar(file("f")), **settings)
    with pytest.raises(agentcell.InvalidRequest, match="config is malformed"):
        project.build("FROM ./base\nLABEL a=b\nEXPOSE 80\nCMD x")


def test_dockerignore(project):
    project.add({".dockerignore": "# comment\n*.txt\n!b.txt\n**/*.pyc\n/src\n!src/sub/y\n.d*\nDockerfile\nwith*"})
    project.add({"d/c.txt": "c", "d/e/z.pyc": "", "link": Path("a.txt")})
    assert project.texts("FROM scratch\nCOPY . /").keys() == {"b.txt", "src/sub/y", "d/c.txt"}
    for source in ("a.txt", "link"):
        with pytest.raises(agentcell.NotFound, match="dockerignore"):
            project.build(f"FROM scratch\nCOPY {source} /")
    project.add({"ci/Other": "FROM scratch\nCOPY . /", "ci/Other.dockerignore": "*\n!a.txt"})
    assert project.texts(file=project.path / "ci/Other") == {"a.txt": "a"}


def test_a_step_is_taken_again_only_if_its_files_or_an_earlier_step_changed(project):
    project.add({"a.txt": str(project.path), ".dockerignore": "src/ignored"})
    first = project.build("FROM scratch\nCOPY a.txt /\nCOPY src /\nCOPY b.txt /")
    os.utime(project.path / "a.txt", (1, 1))
    assert project.add({"src/ignored": ""}).build() == first and project.cached() == [True] * 3
    for change in (lambda: project.add({"src/x": "z"}), lambda: (project.path / "src/x").chmod(0o755)):
        change()
        assert project.texts()["x"] == "z" and project.cached() == [True, False, False]
    project.build(cache=False)
    assert project.cached() == [False] * 3


def test_a_changed_stage_matters_only_if_what_is_copied_from_it_changed(project):
    first = project.build("FROM scratch AS a\nCOPY *.txt /\nFROM scratch\nCOPY --from=a /a.txt /\nCOPY src /")
    assert project.add({"b.txt": "new"}).build() == first
    assert project.add({"a.txt": "new"}).texts()["a.txt"] == "new"


def test_the_command_line(project):
    project.add({"ci/file": "FROM scratch AS a\nARG A B\nCOPY <<f /\n$A$B\nf\nFROM absent"})
    flags = "-t", "one", "--tag=two:2", "-f", "ci/file", "--target", "a", "--build-arg", "A=1", "--build-arg", "B"
    done = cli("image", "build", *flags, "--no-cache", ".", cwd=project.path, env=os.environ | {"B": "2"})
    assert done.stdout.split()[1:] == ["one:latest", "two:2"] and "[3/3] COPY <<f /" in done.stderr
    assert project.store.texts("one") == {"f": "12\n"}
    assert "--build-arg" in cli("help", "image", "build").stdout
    failed = cli("image", "build", project.path)
    assert (failed.returncode, "cannot read" in failed.stderr, "Traceback" in failed.stderr) == (125, True, False)
