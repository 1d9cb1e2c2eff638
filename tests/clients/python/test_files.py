"""Listing, removing and copying files and folders."""

import asyncio
import errno
import os
import pickle
import threading

import pytest
import trio

import agentcell
from agentcell import aio
from support import eventually, host, sh

LISTING = "find . -type l -printf '%p %l\\n' -o -printf '%p %y %m %T@\\n' | LC_ALL=C sort | cat -v; cksum sub/data"


@pytest.fixture
def source(tmp_path):
    (top := tmp_path / "src").mkdir()
    host("mkdir -p sub empty; touch nothing; echo x >run; chmod 751 run; ln -s /etc/passwd out; ln -s sub in", top)
    (top / "sub/data").write_bytes(os.urandom(3 << 20))
    (top / os.fsdecode(b"odd\xff")).touch()
    return top


def failure(call, *arguments, **options):
    with pytest.raises(agentcell.FileError) as caught:
        call(*arguments, **options)
    assert str(pickle.loads(pickle.dumps(caught.value)).message) == caught.value.message
    return caught.value.errno


def test_a_round_trip_keeps_modes_times_and_links(tier, source, tmp_path):
    with agentcell.Cell() as cell:
        cell.upload(source, "a/b/copy")
        cell.download("a/b/copy", tmp_path / "c/d")
        assert host(LISTING, source) == sh(LISTING, cell, cwd="a/b/copy") == host(LISTING, tmp_path / "c/d")
        assert [entry.name for entry in cell.list("a/b/copy")] == sorted(os.listdir(source))
        cell.remove("a")
        assert failure(cell.stat, "a") == errno.ENOENT


@pytest.mark.parametrize("changes", [None, "discard"])
def test_in_a_project(changes, source, tmp_path):
    (work := tmp_path / "work").mkdir()
    with agentcell.Cell(project=work, changes=changes) as cell:
        cell.upload(source, work / "copy")
        assert host(LISTING, source) == sh(LISTING, cell, cwd=work / "copy")
        assert (work / "copy").exists() == (not changes)
        cell.remove(work / "copy")
        assert cell.list(work) == os.listdir(work) == []


def test_a_shared_folder_is_not_copied_into_itself(source):
    with agentcell.Cell(project=source) as cell:
        for copy, *arguments in ((cell.upload, source, "sub/again"), (cell.download, ".", source / "sub/again")):
            with pytest.raises(agentcell.InvalidRequest, match="into itself"):
                copy(*arguments)
        cell.upload(source / "sub", "beside")
    assert os.listdir(source / "sub") == os.listdir(source / "beside") == ["data"]


def test_where_a_copy_goes(cell, source):
    cell.upload(source / "run")
    cell.upload(source / "run", "new/")
    cell.upload(source / "sub", "new")
    cell.write("merged/mine", "")
    for _ in range(2):
        cell.upload(f"{source}/sub/.", "merged")
    found = sh("find run new merged -type f | sort", cell).split()
    assert found == ["merged/data", "merged/mine", "new/run", "new/sub/data", "run"]


def test_list_and_stat(cell):
    sh("mkdir -p d/sub; printf abc >d/f; chmod 640 d/f; touch -d @5 d/f; ln -s f d/link; mkfifo d/pipe", cell)
    file, link, pipe, folder = cell.list("d")
    uid, gid = map(int, sh("id -u; id -g", cell).split())
    assert file == cell.stat("d/f") == agentcell.FileInfo("f", "d/f", "file", 3, 0o640, 5.0, uid, gid, None)
    assert (link.kind, link.target, pipe.kind, folder.kind) == ("link", "f", "special", "folder")
    assert (cell.stat("d/link"), cell.stat("d/link", follow_symlinks=True).size) == (link, 3)
    assert (failure(cell.list, "d/pipe"), failure(cell.list, "missing")) == (errno.ENOTDIR, errno.ENOENT)


def test_remove_follows_no_link_and_takes_any_depth(cell):
    sh(f"mkdir -p kept d/x d/{'a/' * 1200}; touch kept/f; ln -s ../kept d/link; ln -s kept link", cell)
    assert failure(cell.remove, "d", recursive=False) == errno.ENOTEMPTY
    assert {failure(cell.remove, path) for path in (".", "d/..", "/", "")} == {errno.EINVAL}
    cell.remove("link/"), cell.remove("d"), cell.remove("d", missing_ok=True)
    assert failure(cell.remove, "d") == errno.ENOENT
    assert sh("ls . kept", cell).split() == [".:", "kept", "kept:", "f"]


@pytest.mark.parametrize(("key", "code"), [("bind_ro", errno.EROFS), ("bind", None)])
def test_they_have_a_commands_rights(key, code, source, note):
    with agentcell.Cell(**{key: [source]}) as cell:
        assert failure(cell.stat, note) == errno.ENOENT
        for call, *arguments in ((cell.remove, source / "run"), (cell.upload, note, source)):
            assert (failure(call, *arguments) if code else call(*arguments)) == code
    assert ((source / "run").exists(), (source / "note").exists()) == (bool(code), not code)


def test_a_download_follows_no_link_that_an_earlier_one_left(cell, tmp_path, note):
    out = tmp_path / "out"
    sh(f"mkdir -p one two/dir; ln -s {tmp_path} one/dir; ln -s {note} one/file", cell)
    sh("echo after | tee two/file >two/dir/note", cell)
    cell.download("one", out)
    for target in ("dir/", "dir/.", "dir/note", "dir/new/note"):
        with pytest.raises(agentcell.Denied, match="copied out of a cell"):
            cell.download("two/dir/note", f"{out}/{target}")
    with pytest.raises(agentcell.Denied):
        cell.upload(out / "dir/note", "stolen")
    assert {failure(cell.download, "two/dir/note", out / target) for target in ("dir", "file")} == {errno.ELOOP}
    assert failure(cell.download, "two/.", out) == errno.ENOTDIR
    cell.download("two/file", out)
    assert (note.read_text(), (out / "file").read_text()) == ("before", "after\n")
    assert sorted(os.listdir(tmp_path)) == ["note", "out"]

    (tmp_path / "mine").symlink_to(tmp_path)
    cell.download("two/dir/note", tmp_path / "mine/note")
    assert note.read_text() == "after\n"


def test_a_failed_copy_loses_nothing(cell, note):
    sh("truncate -s 1T huge", cell)
    descriptors = failure(cell.download, "huge", note) and len(os.listdir("/proc/self/fd"))
    assert failure(cell.download, "huge", note) == errno.EFBIG
    assert failure(cell.download, "missing", note.parent / "a/b") == errno.ENOENT
    assert failure(cell.upload, note.parent / "missing", "a/b") == failure(cell.stat, "a") == errno.ENOENT
    for arguments in (("", "a"), (note, "a\0"), (5, "a")):
        with pytest.raises(agentcell.InvalidRequest):
            cell.upload(*arguments)
    with pytest.raises(agentcell.InvalidRequest):
        cell.upload(note, timeout=-1)
    assert (os.listdir(note.parent), note.read_text()) == (["note"], "before")
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("start", [trio.run, lambda main: asyncio.run(main())])
def test_the_async_api(start, source, tmp_path):
    async def main():
        async with aio.Cell() as cell:
            await cell.upload(source, "copy")
            await cell.download("copy", tmp_path / "back")
            assert await cell.list("copy/sub") == [await cell.stat("copy/sub/data")]
            await cell.remove("copy")
            with pytest.raises(FileNotFoundError):
                await cell.download("copy", tmp_path)

    start(main)
    assert host(LISTING, source) == host(LISTING, tmp_path / "back")


async def test_a_cancelled_download_leaves_no_part(tmp_path):
    threads = set(threading.enumerate())
    async with aio.Cell() as cell, trio.open_nursery() as nursery:
        await cell.run(["truncate", "-s", "4G", "large"])
        nursery.start_soon(cell.download, "large", tmp_path)
        while not os.listdir(tmp_path):  # noqa: ASYNC110
            await trio.sleep(0.001)
        nursery.cancel_scope.cancel()
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert os.listdir(tmp_path) == []
