"""Importing, naming, extending, exporting and removing images."""

import errno
import gzip
import json
import os
import signal
import stat
from contextlib import closing
from pathlib import Path

import pytest
import trio

import agentcell
from agentcelld.images.jobs import AddStep
from agentcelld.images.manifests import ARCHITECTURE
from agentcelld.images.merged import Merged
from agentcelld.images.pack import pack
from agentcelld.images.service import ImageService
from agentcelld.images.steps import _Upper
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.caller.resolve import resolve
from agentcelld.protocol.image_pins import pin
from agentcelld.protocol.images import ImageStep
from agentcelld.protocol.policy import Caller
from support import cli, eventually, host
from support import image_files as made
from support.image_files import IDS, Layout, config_of, digest, file, folder, layout, tar, unique_layer

pytestmark = pytest.mark.also_as_root
images = made.images


def with_service(work, ids=IDS):
    async def main():
        async with trio.open_nursery() as nursery:
            try:
                return await work(ImageService(ids, nursery))
            except agentcell.Error as error:
                return error

    return trio.run(main)


def test_an_image_has_the_settings_of_its_config(images, tmp_path):
    settings = {"Env": ["A=1", "bare"], "WorkingDir": "/app", "User": "ann", "Entrypoint": ["env"], "Cmd": ["sh", "-x"]}
    source = layout(tmp_path, unique_layer(), **settings)
    image = with_service(lambda service: service.resolve(str(tmp_path), Caller()))
    assert (image.env, image.workdir, image.user, image.argv) == (("A=1",), "/app", "ann", ("env", "sh", "-x"))
    assert image.id == source.config["digest"] and images.call("config", image=image.id)["config"] == settings
    assert stat.S_IMODE(os.stat(images.store.path).st_mode) == 0o700


def test_a_path_is_imported_once_and_again_when_it_changes(images, tmp_path):
    source = layout(tmp_path, tar(file("a", "old")))
    first = images.resolve(tmp_path)
    source.file_of(source.config["digest"]).unlink()
    assert images.resolve(tmp_path) == first
    source.tag(source.image(tar(file("a", "new"))))
    assert images.texts(tmp_path) == {"a": "new"}


def test_images_share_their_layers_until_the_last_goes(images, tmp_path):
    images.call("prune", all=True)
    base = unique_layer()
    for name in ("one", "two"):
        agentcell.images.import_(layout(tmp_path / name, base, tar(file(name, name))).path)
    assert len(images.store.listing("layers")) == 3
    assert agentcell.images.remove("one").freed == 3
    assert set(images.texts("two")) == {"unique", "two"}
    assert agentcell.images.remove("two:latest").freed == 19
    assert not images.store.listing("layers") and not agentcell.images.ls()


@pytest.mark.needs("skopeo")
@pytest.mark.parametrize("form", ["oci-archive", "docker-archive"])
@pytest.mark.parametrize("compress", ["true", "gzip", "zstd -q --rm"])
def test_archives_that_skopeo_writes(images, tmp_path, form, compress):
    layout(tmp_path / "in", tar(file("a", text := form + compress), file("b")), tar(file(".wh.b")))
    host(f"skopeo copy -q --tmpdir . oci:in {form}:x.tar:example.com/team/app:1; {compress} x.tar", tmp_path)
    assert cli("image", "import", next(tmp_path.glob("x.tar*")).name, cwd=tmp_path).returncode == 0
    assert images.texts("example.com/team/app:1") == {"a": text}


def saved(path, *images_and_tags):
    """As an old `docker save` writes it, with a link for a layer that repeats."""
    entries, listing = [], []
    for layers, tags in images_and_tags:
        config, names = config_of(layers), [f"{os.urandom(4).hex()}/layer.tar" for _ in layers]
        entries.append(file(f"{digest(config)[7:]}.json", config))
        for at, (name, layer) in enumerate(zip(names, layers, strict=True)):
            first = layers.index(layer)
            entries.append(file(name, layer) if first == at else made.symlink(name, f"../{names[first]}"))
        listing.append({"Config": f"{digest(config)[7:]}.json", "RepoTags": tags, "Layers": names})
    path.write_bytes(tar(*entries, file("manifest.json", json.dumps(listing))))
    return path


def test_an_archive_with_several_images(images, tmp_path):
    one, two = tar(file("a", "1")), tar(file("a", "2"))
    path = saved(tmp_path / "a:b.tar", ([one, one], ["app:1", "app:old"]), ([two], ["app:2"]))
    assert "app:1, app:old, app:2" in images.refusal("resolve", image=str(path))
    assert "not_found" in images.refusal("resolve", image=f"{path}:3")
    assert (images.texts(f"{path}:app:1"), images.texts(f"{path}:2")) == ({"a": "1"}, {"a": "2"})
    assert [one.names for one in agentcell.images.import_(path)] == [["app:1", "app:old"], ["app:2"]]


def test_a_layout_with_several_tags_and_platforms(images, tmp_path):
    source = Layout(tmp_path)
    foreign, ours = source.image(tar(file("a", "s390x")), architecture="s390x"), source.image(tar(file("a", "ours")))
    source.tag(source.index(s390x=foreign, **{ARCHITECTURE: ours}), "both")
    source.tag(source.index(s390x=foreign), "index").tag(foreign, "plain")
    assert images.texts(f"{tmp_path}:both") == {"a": "ours"}
    for tag in ("index", "plain"):
        assert f"linux/s390x, not for linux/{ARCHITECTURE}" in images.refusal("resolve", image=f"{tmp_path}:{tag}")


def test_untagged_images_are_not_taken_for_one_another(images, tmp_path):
    source = Layout(tmp_path)
    entries = [source.image(unique_layer()), source.image(unique_layer())]
    (tmp_path / "index.json").write_text(json.dumps({"manifests": entries}))
    assert "several images" in images.refusal("resolve", image=str(tmp_path))
    assert [one.names for one in agentcell.images.import_(tmp_path)] == [[], []]


def test_a_compressed_archive_is_refused_at_an_oversized_header(images, tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(made.entry("a", size=2**40)[0].tobuf() + bytes(2**20)))
    assert "more than 64G" in images.refusal("resolve", image=str(tmp_path / "bomb"))


@pytest.mark.parametrize("part", ["layer", "config", "manifest"])
def test_a_changed_blob_is_refused(images, tmp_path, part):
    source = layout(tmp_path, unique_layer())
    described = {"layer": source.layers[0], "config": source.config, "manifest": source.entries[0]}[part]
    data = (path := source.file_of(described["digest"])).read_bytes()
    path.write_bytes(data[:30] + bytes([data[30] ^ 1]) + data[31:])
    assert "does not match its digest" in images.refusal("resolve", image=str(tmp_path))
    path.write_bytes(data)
    assert "unique" in images.texts(tmp_path)


def test_a_changed_plain_layer_is_refused(images, tmp_path):
    source = layout(tmp_path, layer := tar(file("a", "before")), compress=bytes)
    source.file_of(digest(layer)).write_bytes(layer.replace(b"before", b"after!"))
    assert "does not match its digest" in images.refusal("resolve", image=str(tmp_path))


def test_a_layer_cannot_pass_for_another(images, tmp_path):
    true, false = tar(file("a", "true")), tar(file("a", "false"))
    liar = layout(tmp_path / "liar", false, config=config_of([true]))
    assert "does not match its digest" in images.refusal("resolve", image=str(liar.path))
    assert images.texts(layout(tmp_path / "honest", true).path) == {"a": "true"}


def test_what_is_no_image_is_refused(images, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for name, data in {"text": b"text" * 200, "empty": b"", "tree.tar": tar(file("bin/sh"))}.items():
        (tmp_path / name).write_bytes(data)
    for name in ("fifo", "text", "empty", "tree.tar", "missing", ""):
        assert "docker save" in images.refusal("resolve", image=str(tmp_path / name))
    for index in ("[" * 5000, "{", '{"manifests": [{"digest": "sha256:../../x", "size": 1}]}'):
        (tmp_path / "index.json").write_text(index)
        assert "malformed" in images.refusal("resolve", image=str(tmp_path))
    assert "lower case" in images.refusal("resolve", image="Not A Name")
    assert "image ls" in images.refusal("resolve", image="absent") and "image ls" in images.refusal(
        "resolve", image="0" * 64
    )


def test_the_command_line(images, tmp_path):
    images.call("prune", all=True)
    short = layout(tmp_path / "box", unique_layer()).config["digest"][7:19]
    assert cli("image", "import", "box", "first", cwd=tmp_path).stdout == f"{short} first:latest\n"
    assert cli("image", "tag", short[:6], "second:2").returncode == 0
    assert [line.split()[:2] for line in cli("image", "ls").stdout.splitlines()[1:]] == [
        ["first:latest", short],
        ["second:2", short],
    ]
    assert "second:2" in cli("__complete", "run", "--image", "").stdout.split()
    assert cli("image", "rm", "first", "absent").returncode == 125
    assert cli("image", "rm", "first").stdout == "removed the name first:latest\nfreed 0B\n"
    assert cli("image", "prune").stdout == "freed 0B\n"
    assert cli("image", "rm", short).stdout == f"removed the name second:2\nremoved {short}\nfreed 16B\n"
    assert json.loads(cli("image", "ls", "--json").stdout) == []
    assert "Usage: agentcell image pull REFERENCE" in cli("image", "pull").stderr


def test_the_key_tells_paths_from_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_CONFIG", "logins")
    (tmp_path / "python").mkdir()
    layout(tmp_path / "sub/box")
    (tmp_path / "sub/p.toml").write_text('image = "box:1"')
    for name in ("python", "python:3", "example.com:5000/a/b:1", "oci:latest"):
        assert resolve({"image": name})["image"] == name
    paths = {"./python": "python", Path("python"): "python", "a.tar:x/y:1": "a.tar:x/y:1", "oci:sub/box": "sub/box"}
    for given, path in paths.items():
        assert resolve({"image": given})["image"] == f"{tmp_path}/{path}"
    policy = resolve({"profile": "sub/p.toml"})
    assert policy["image"] == f"{tmp_path}/sub/box:1"
    assert ("DOCKER_CONFIG", f"{tmp_path}/logins") in policy["caller"]["images"]


@pytest.mark.parametrize("kind", ["changes", "warm"])
def test_a_pinned_image_loses_only_its_name(images, tmp_path, kind):
    (image,) = agentcell.images.import_(layout(tmp_path, unique_layer()).path, "pinned")
    (holder := images.state / kind / "0123abcd").mkdir(parents=True)
    pin(str(holder), image.id)
    assert agentcell.images.remove("pinned").held == {image.id: ["a cell" if kind == "warm" else "changeset 0123abcd"]}
    assert image.id not in agentcell.images.prune(all=True).images and "unique" in images.texts(image.id)
    (holder / "image").unlink()
    assert agentcell.images.prune().images == [image.id]
    with pytest.raises(agentcell.NotFound):
        pin(str(holder), image.id)
    holder.rmdir()


def test_an_upper_folder_becomes_a_layer(images, tmp_path):
    below = tar(file("gone"), file("emptied/old"), file("kept", "1"), folder("home", owner=(7, 7)))
    parent = images.resolve(layout(tmp_path / "parent", below, User="ann").path)
    host("mkdir upper; cd upper; mkdir emptied home; echo new >a; ln a b; chmod 4750 a; ln -s /etc/passwd l", tmp_path)
    os.mknod(tmp_path / "upper/gone", stat.S_IFCHR, 0)
    os.mknod(tmp_path / "upper/socket", stat.S_IFSOCK)
    os.setxattr(tmp_path / "upper/emptied", "user.overlay.opaque", b"y")

    async def build(service):
        step = await service.add_step(AddStep(ImageStep(parent=parent), str(tmp_path / "upper")), None)
        settings = ImageStep(parent=step, config={"config": {"Cmd": ["x"]}}, created_by="CMD x")
        return map(service.store.image, (step, await service.add_step(AddStep(settings), None)))

    step, image = with_service(build)
    assert (step.user, image.user, image.argv, image.layers) == ("ann", "", ("x",), step.layers)
    files = images.files(image.id)
    assert list(files) == ["a", "b", "emptied", "home", "kept", "l"]
    assert (files["b"]["mode"], files["b"]["same"]) == ("-rwsr-x---", "a")
    config = images.call("config", image=image.id)
    assert config["rootfs"]["diff_ids"][:-1] == [digest(below)]
    assert config["history"][-1]["created_by"] == "CMD x" and len(config["history"]) == 3

    images.call("remember", key="step", image=step.id)
    assert images.call("cached", key="step") == step.id
    assert step.id not in {one.id for one in agentcell.images.ls()}
    assert step.id in agentcell.images.prune().images and images.call("cached", key="step") is None


def test_a_cells_folder_that_becomes_a_link_is_not_followed(tmp_path):
    host("mkdir -p upper/d/e outside/e; echo own >upper/d/e/f; echo secret >outside/e/f", tmp_path)
    job = AddStep(ImageStep(parent="any"), str(tmp_path / "upper"))
    with closing(_Upper(job, HostIds((os.getuid(), os.getgid())), Merged([]))) as upper:
        assert b"own" in b"".join(pack(upper))
        host("mv upper/d upper/old; ln -s ../outside upper/d", tmp_path)
        for act in (upper.open, upper.stat, upper.target):
            with pytest.raises(OSError, check=lambda error: error.errno == errno.ELOOP):
                act(b"d/e/f")


@pytest.mark.needs("skopeo")
def test_an_exported_image_has_the_same_files(images, tmp_path):
    base = tar(folder("d", 0o700, owner=(5, 6)), file("d/a", "1", mode=0), made.hard_link("b", "d/a"), file("e/f"))
    top = tar(file(".wh.b"), file("e/.wh..wh..opq"), file("n" * 200, pax_headers={"SCHILY.xattr.user.a": "b"}))
    agentcell.images.import_(layout(tmp_path / "in", base, top, Cmd=["x"]).path, "out:1")
    before = images.files("out:1")
    assert cli("image", "export", "out:1", "out.tar", cwd=tmp_path).returncode == 0
    host("skopeo copy -q --tmpdir . oci-archive:out.tar:1 oci:checked:1", tmp_path)
    assert images.files(tmp_path / "checked") == before
    (again,) = agentcell.images.import_(tmp_path / "out.tar")
    assert again.names == ["out:1"] and images.call("config", image=again.id)["config"] == {"Cmd": ["x"]}
    assert "cannot write" in images.refusal("export", image="out:1", path=f"{tmp_path}/missing/x")


def test_a_store_of_a_single_id_gets_its_owners_later(daemon, tmp_path):
    layer = tar(folder("d", owner=(7, 8)), file("d/f", mode=0o6755, owner=(9, 10)), made.hard_link("g", "d/f"))
    path, single = str(layout(tmp_path, layer).path), HostIds(IDS.root)
    with made.own_store() as own:
        image = with_service(lambda service: service.resolve(path, Caller()), single)
        assert os.stat(f"{image.layers[0]}/g").st_uid == IDS.root[0]
        files = own.files(image.id)
        assert files["g"]["mode"] == "-rwsr-sr-x"
        assert [one["owner"] for one in files.values()] == (["0:0"] * 3 if IDS.is_single else ["7:8", "9:10", "9:10"])
        if not IDS.is_single:
            assert "/etc/subuid" in str(with_service(lambda service: service.resolve(path, Caller()), single))


def test_a_store_of_a_later_format_is_refused(images):
    images.resolve("scratch")
    text = (header := Path(images.store.path, "store.json")).read_text()
    header.write_text('{"format": 2}')
    try:
        for method, params in (("resolve", {"image": "scratch"}), ("list", {}), ("prune", {})):
            assert "format 2" in images.refusal(method, **params)
    finally:
        header.write_text(text)


def test_a_killed_worker_leaves_the_store_sound(images, tmp_path):
    layer = tar(*(file(f"d/{number}", str(tmp_path)) for number in range(5000)))
    layout(tmp_path, layer)
    before = images.store.listing("layers")
    with images.client() as client:
        client.send("image.resolve", image=str(tmp_path))
        eventually(lambda: any(Path(images.store.path).glob("work/*/*/root/d")))
        os.kill(images.workers()[0], signal.SIGKILL)
        assert "died" in client.receive()["error"]["message"]
    eventually(lambda: not images.store.listing("work") and not images.workers())
    assert images.store.listing("layers") == before and len(images.texts(tmp_path)) == 5000
