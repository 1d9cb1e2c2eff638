"""What a Dockerfile's instructions mean, and which are refused."""

import pytest

import agentcell
from agentcelld.images.manifests import ARCHITECTURE
from support import image_files as made
from support.builds import Project

images = made.images


@pytest.fixture
def project(images, tmp_path):
    return Project(tmp_path / "context", images)


def variables(settings):
    return dict(pair.split("=", 1) for pair in settings["Env"] if not pair.startswith("PATH="))


def test_variables_and_quoting(project):
    dockerfile = r"""
        FROM scratch
        ARG file=app.tar.gz empty= unset
        ENV a=1 b="two words" c=one\ more d='$a' e=$a
        ENV old the  "rest" of $a
        ENV a=2 before=$a
        ENV default=${unset:-x}${empty:-y}${empty-z} other=${a:+set}${unset:+no} escaped=\$a
        ENV cut=${file%%.*},${file%.*},${file#*.},${file##*.},${file/./_},${file//./_} \
            # a comment
            last=${unset:-${a}}
    """
    assert variables(project.settings(dockerfile)) == {
        "a": "2",
        "b": "two words",
        "c": "one more",
        "d": "$a",
        "e": "",
        "old": "the  rest of 1",
        "before": "1",
        "default": "xy",
        "other": "set",
        "escaped": "$a",
        "last": "2",
        "cut": "app,app.tar,tar.gz,gz,app_tar.gz,app_tar_gz",
    }


def test_the_scope_of_arguments(project):
    dockerfile = """
        ARG base=scratch shared=global hidden=global
        FROM --platform=$BUILDPLATFORM $base AS first
        ARG shared TARGETARCH given=default
        ENV given_then=$given given=env
        FROM first
        ENV seen=$shared,$hidden,$TARGETARCH,$given,$undeclared
        ARG given
        ENV later=$given
    """
    image = project.build(dockerfile, build_args={"given": "mine", "undeclared": "x"})
    seen = variables(project.store.call("config", image=image)["config"])
    assert seen == {"given_then": "mine", "given": "env", "seen": f"global,,{ARCHITECTURE},env,", "later": "mine"}


@pytest.mark.parametrize(
    "encode",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")],
)
def test_files_as_editors_save_them(project, encode):
    text = "# escape=`\n\nfrom scratch as Only\n  env a=c:\\x `\n\n b=2\ncopy <<END /f\n$b\nEND\ncopy . /c\n"
    project.add({"Dockerfile": encode(text), ".dockerignore": encode("*\n!kept\n"), "kept": "k", "other": ""})
    assert project.texts(target="ONLY") == {"f": "2\n", "c/kept": "k"}
    assert variables(project.settings()) == {"a": "c:\\x", "b": "2"}


@pytest.mark.parametrize(
    ("lines", "entrypoint", "command"),
    [
        ("", None, ["base"]),
        ("CMD echo $a", None, ["/bin/sh", "-c", "echo $a"]),
        ("CMD ['not', 'json']", None, ["/bin/sh", "-c", "['not', 'json']"]),
        ('ENTRYPOINT ["run"]', ["run"], None),
        ('CMD ["own"]\nENTRYPOINT ["run"]', ["run"], ["own"]),
        ('SHELL ["bash", "-ec"]\nENTRYPOINT run\nCMD []', ["bash", "-ec", "run"], []),
    ],
)
def test_the_command(project, lines, entrypoint, command):
    settings = project.settings(f'FROM scratch AS base\nCMD ["base"]\nFROM base\n{lines}')
    assert (settings.get("Entrypoint"), settings["Cmd"]) == (entrypoint, command)


def test_other_settings(project):
    lines = 'WORKDIR /a\nWORKDIR b/../c\nARG u=7\nUSER $u:8\nLABEL "a b"=$u\nEXPOSE 80 53-54/UDP\nMAINTAINER Ann'
    config = project.store.call("config", image=project.build(f"FROM scratch\n{lines}"))
    settings = config["config"]
    assert (settings["WorkingDir"], settings["User"], settings["Labels"]) == ("/a/c", "7:8", {"a b": "7"})
    assert (set(settings["ExposedPorts"]), config["author"]) == ({"80/tcp", "53/udp", "54/udp"}, "Ann")


def test_only_the_stages_that_are_needed_are_built(project):
    dockerfile = "FROM absent AS a\nRUN false\nFROM scratch AS b\nCOPY <<f /\nb\nf\nFROM a\n"
    assert project.texts(dockerfile, target="b") == {"f": "b\n"}
    with pytest.raises(agentcell.NotFound, match="no stage named 'zzz'"):
        project.build(target="zzz")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((f"{name} x", f"{name} is not supported") for name in ("VOLUME", "HEALTHCHECK", "ONBUILD", "STOPSIGNAL")),
        ("RUN --mount=type=cache,target=/x true", "RUN --mount is not supported"),
        ("RUN --network=host true", "RUN --network is not supported"),
        ("COPY --parents a /", "COPY --parents is not supported"),
        ("ADD https://example.com/a /", "ADD of a URL"),
        ("ADD ${u:-https://example.com/a} /", "ADD of a URL"),
        ("FROM --platform=linux/s390x scratch", "the platform linux/s390x"),
        ("FROM scratch AS", "this FROM is malformed"),
        ("FROM $nothing", "FROM names no image"),
        ("FETCH x", "unknown instruction: FETCH"),
        ("COPY a", "COPY needs a source and a destination"),
        ("COPY absent /", "the context has no 'absent'"),
        ("COPY --from=0 a /", "--from=0 is no earlier stage"),
        ("COPY --chmod=9 Dockerfile /", "--chmod=9 is no mode"),
        ("SHELL bash", "SHELL takes a JSON list"),
        ("ENV a", "ENV must have two arguments"),
        ("ENV a=${b:?wanted}", "b: wanted"),
        ('ENV a="b', "double-quote"),
        ("EXPOSE http", "http is no port"),
        ("RUN <<END", "unterminated heredoc"),
    ],
)
def test_a_refusal_names_its_line_before_any_step_runs(project, line, words):
    with pytest.raises(agentcell.Error) as refusal:
        project.build(f"FROM scratch\nRUN true\n{line}\n")
    assert str(refusal.value).startswith("Dockerfile:3: ") and words in str(refusal.value) and not project.log


@pytest.mark.parametrize(
    ("dockerfile", "options", "words"),
    [
        ("# nothing", {}, "has no FROM"),
        ("RUN true", {}, "comes before any FROM"),
        ("# syntax=example.com/other\nFROM scratch", {}, "the syntax example.com/other"),
        ("FROM scratch\n" + "#" * 2**20, {}, "larger than 1 MiB"),
        ("FROM scratch\nENV a=xx\n" + "ENV a=$a$a\n" * 60, {}, "expands to more than"),
        ("FROM scratch\nENV a=b", {"name": "Upper"}, "not the name of an image"),
        ("FROM scratch", {"user": "ann"}, "cannot take `user`"),
        ("FROM scratch", {"rw": ["/tmp"]}, "cannot take `rw`"),
        ("FROM scratch", {"file": "/absent"}, "cannot read /absent"),
    ],
    ids=range(9),
)
def test_other_refusals(project, dockerfile, options, words):
    with pytest.raises(agentcell.Error, match=words):
        project.build(dockerfile, **options)
    assert not project.log


def test_a_base_with_triggers_is_refused(project, tmp_path):
    made.layout(tmp_path / "base", made.unique_layer(), OnBuild=["RUN make"])
    with pytest.raises(agentcell.Unsupported, match="ONBUILD"):
        project.build("FROM ../base")
