"""Descriptors besides stdio: those that the CLI's arguments name, and the SDK's `pass_fds`."""

import os
import subprocess

import pytest

import agentcell
from support import BIN

TIERS = pytest.mark.parametrize("isolation", ["full", "landlock"])


def bash(line, cwd):
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run(["bash", "-c", line], cwd=cwd, env=env, check=False, **options)


@TIERS
@pytest.mark.also_as_root
def test_process_substitution_works_both_ways(isolation, tmp_path):
    run = f"agentcell run --isolation {isolation} --"
    done = bash(f"seq 200000 | {run} grep --file=<(echo ^77$) - <(seq 100000) -h", tmp_path)
    assert (done.stdout, done.stderr) == ("77\n77\n", "")
    done = bash(f"{run} cp <(seq 100000) >(wc -l >count); wait $!; cat count", tmp_path)
    assert (done.stdout, done.stderr) == ("100000\n", "")


@TIERS
def test_files_arrive_as_pipes_at_their_own_numbers(isolation, tmp_path):
    """These numbers are also those of the launcher's socket, and of the pipes as it receives them."""
    for number in range(3, 12):
        (tmp_path / str(number)).write_text(f"{number} ")
    names = " ".join(f"/proc/self/fd/{number}" for number in range(3, 12))
    opens = " ".join(f"{number}<{number}" for number in range(3, 12))
    line = f"test -p /dev/fd/3 && cat {names} >/dev/fd/40"
    with agentcell.Cell(isolation=isolation, audit=["exec"]) as cell:
        done = bash(f"agentcell exec {cell.name} -- sh -c '{line}' {opens} 40>out", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "out").read_text() == "3 4 5 6 7 8 9 10 11 "


def test_only_named_descriptors_of_the_callers_enter(note):
    line = "ls /proc/$$/fd; : /dev/fd/3 /dev/fd/4 /dev/fd/8 /dev/fd/70; cat $GIVEN"
    done = bash(f"agentcell run --env GIVEN=/dev/fd/9 -- sh -c '{line}' 7<note 8<note 9<note", note.parent)
    assert done.stdout.split() == ["0", "1", "2", "8", "9", "before"]


def test_a_command_cannot_write_to_what_it_was_given_to_read(note):
    line = "exec 5< <(echo first); agentcell run -- sh -c 'cat /dev/fd/5; echo planted >/dev/fd/5'; cat <&5"
    assert bash(line, note.parent).stdout == "first\n"


@pytest.mark.parametrize(("opening", "cause"), [("5<>note", "both reading and writing"), ("5<.", "a folder")])
def test_what_no_pipe_can_stand_for_stays_out_with_a_message(note, opening, cause):
    done = bash(f"agentcell run -- test -e /dev/fd/5 {opening}", note.parent)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


def test_the_sdk_passes_descriptors(note, cell):
    with note.open() as file:
        assert agentcell.run(["cat", f"/dev/fd/{file.fileno()}"], pass_fds=[file.fileno()]).stdout == b"before"
    reader, writer = os.pipe()
    process = cell.spawn(["sh", "-c", f"echo done >/dev/fd/{writer}; read line"], pass_fds=[writer])
    os.close(writer)
    with open(reader) as file:
        assert file.readline() == "done\n"
    process.communicate()
    with pytest.raises(agentcell.InvalidRequest, match="pass_fds"):
        cell.run(["true"], pass_fds=[60000])


@pytest.mark.parametrize("numbers", [[2], [5, 5], [5, 6], [5]])
def test_a_bad_request_is_refused_and_leaves_no_descriptor_behind(endpoint, note, numbers):
    reader, writer = os.pipe()
    with note.open() as file:
        more = [file.fileno()] if numbers == [5] else [reader]
        reply = endpoint.ask("exec", pipes=[reader, writer, writer, *more], argv=["true"], fds=True, pass_fds=numbers)
    assert reply["error"]["data"]["kind"] == agentcell.InvalidRequest.kind
    endpoint.call("exec", pipes=[reader, writer, writer], argv=["echo", "next"], fds=True)
    assert os.read(reader, 10) == b"next\n"
    os.close(reader), os.close(writer)
