"""Layers come out as the image specification says, and a hostile one reaches nothing outside."""

import bz2
import gzip
import lzma
import os
import subprocess
import tarfile

import pytest

import agentcell
from support import ROOT, eventually, host
from support import image_files as made
from support.image_files import IDS, entry, file, folder, hard_link, layout, look_at, symlink, tar, unique_layer

pytestmark = pytest.mark.also_as_root
images = made.images

BASE = tar(
    folder("./"),
    folder("usr"), folder("usr/bin"), symlink("bin", "usr/bin"), symlink("abs", "/usr/bin"),
    symlink("up", "../../usr"), symlink("lib", "usr"),
    file("usr/bin/su", "su", mode=0o4755), file("usr/bin/wall", "wall", mode=0o2755, owner=(0, 5)),
    folder("tmp", 0o1777), folder("home"), folder("home/ann", 0o750, owner=(1000, 1001)),
    file("home/ann/note", "old", owner=(1000, 1001)), symlink("home/ann/link", "note", owner=(1000, 1001)),
    folder("opaque", 0o711), file("opaque/old"), folder("opaque/inner"), file("opaque/inner/old"),
    folder("again"), file("again/old"), folder("was-folder"), file("was-folder/old"), file("was-file"),
    folder("gone"), file("gone/old"), file("gone-file"), entry("fifo", tarfile.FIFOTYPE),
    file("one", "shared"), hard_link("two", "one"), file("closed", "secret", mode=0), folder("shut", 0),
    file("shut/in"), file("n" * 200, "long"), file("é \n", "odd"),
    file("precise", pax_headers={"mtime": "1000000.123456789"}),
)  # fmt: skip
CHANGES = tar(
    file("bin/through", "1"), file("abs/absolute", "2"), file("up/above", "3"), folder("lib"), file("lib/own"),
    file("tmp/implied"), file("home/ann/new", "new"), file("usr/bin/.wh.nothing"),
    folder("opaque", 0o711), folder("opaque/inner"), file("opaque/inner/new"), file("opaque/.wh..wh..opq"),
    file("opaque/.wh.old"), file(".wh.again"), folder("again"), file("again/new"),
    file("was-folder", "now a file"), folder("was-file"), file("was-file/in"), file(".wh.gone"), file(".wh.gone-file"),
    hard_link("three", "one"), folder("fresh"), file("fresh/.wh.nothing"), file("kept", "own"), file(".wh.kept"),
    file("twice", "first"), file("twice", "second"), file("bin/.wh.wall"),
)  # fmt: skip
REVIVED = tar(folder("gone"), file("gone/new"), folder("was-folder"), file("was-folder/new"))


def comparable(files):
    """umoci gives a folder that it only passes through the time of the unpacking, and needs root for owners."""
    ignored = {"xattrs"} | (set() if ROOT else {"owner"})
    return {
        path: {
            key: value for key, value in one.items() if key not in ignored and (key, one["mode"][0]) != ("mtime", "d")
        }
        for path, one in files.items()
    }


@pytest.mark.needs("umoci")
@pytest.mark.parametrize("layers", [[BASE], [BASE, CHANGES], [BASE, CHANGES, REVIVED, BASE]], ids=len)
def test_an_image_has_the_files_that_umoci_gives_it(images, tmp_path, layers):
    image = layout(tmp_path / "image", *layers).path
    rootless = [] if ROOT else ["--rootless"]
    subprocess.run(["umoci", "raw", "unpack", *rootless, "--image", image, tmp_path / "theirs"], check=True)
    assert comparable(images.files(image)) == comparable(look_at(tmp_path / "theirs"))
    (tmp_path / "theirs/shut").chmod(0o700)


def test_a_cell_sees_the_layers_and_holds_its_image(images, tmp_path):
    image = str(layout(tmp_path, BASE, CHANGES, *[tar(file(f"many/{number}")) for number in range(126)]).path)
    with agentcell.Cell(image=image) as cell:
        assert images.resolve(image) in agentcell.images.prune(all=True).held
        assert [cell.read(path) for path in ("/three", "/bin/through", "/many/0")] == [b"shared", b"1", b""]
        with pytest.raises(FileNotFoundError):
            cell.read("/opaque/inner/old")
    eventually(lambda: not agentcell.images.prune(all=True).held)
    assert not images.store.listing("layers")


def test_folders_and_owners_are_as_the_layers_say(images, tmp_path):
    files = images.files(layout(tmp_path, BASE, CHANGES, tar(file("far", owner=(2**31, 7)))).path)
    assert files["tmp"] == {"mode": "drwxrwxrwt", "owner": "0:0", "mtime": 10**15}
    assert files["home/ann"]["mode"] == "drwxr-x---"
    owners = [files[path]["owner"] for path in ("home/ann", "home/ann/link", "far")]
    assert owners == (["0:0"] * 3 if IDS.is_single else ["1000:1001", "1000:1001", "65534:7"])


def test_a_link_to_a_lower_file_leaves_that_layer_alone(images, tmp_path):
    files = images.files(layout(tmp_path, BASE, CHANGES).path)
    assert {files[name]["same"] for name in ("one", "two", "three")} == {"one"}
    assert os.stat(f"{images.store.image(images.resolve(tmp_path)).layers[1]}/one").st_nlink == 2


def test_an_opaque_top_hides_all_below(images, tmp_path):
    top = tar(file("usr/bin/new", "1"), file(".wh..wh..opq"), file("bin/after", "2"))
    files = images.files(layout(tmp_path, BASE, top).path)
    assert list(files) == ["bin", "bin/after", "usr", "usr/bin", "usr/bin/new"]


def test_an_image_may_repeat_a_layer_or_have_none(images, tmp_path):
    first, second, empty = tar(file("a", "1")), tar(file("a", "2"), file("b")), tar()
    assert images.texts(layout(tmp_path / "a", first, second, empty, empty, first).path) == {"a": "1", "b": ""}
    assert images.files(layout(tmp_path / "b").path) == images.files("scratch") == {}


def test_an_image_has_128_layers_at_most(images, tmp_path):
    layers = [tar(file(f"d/{number}"), file(f"d/.wh.{number - 2}")) for number in range(129)]
    assert "129 layers" in images.refusal("resolve", image=str(layout(tmp_path / "a", *layers).path))
    assert list(images.texts(layout(tmp_path / "b", *layers[:128]).path)) == ["d/126", "d/127"]


def test_devices_and_instructions_to_overlayfs_are_dropped(images, tmp_path):
    names = ("user.note", "user.overlay.metacopy", "trusted.overlay.redirect", "security.capability")
    top = tar(
        entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
        entry("disk", tarfile.BLKTYPE, devmajor=8),
        folder("d", pax_headers={"SCHILY.xattr.user.overlay.opaque": "y"}),
        file("marked", pax_headers={f"SCHILY.xattr.{name}": "y" for name in names}),
    )
    assert list(images.files(layout(tmp_path, tar(file("d/old")), top).path)) == ["d", "d/old", "marked"]
    assert os.listxattr(f"{images.store.image(images.resolve(tmp_path)).layers[0]}/marked") == ["user.note"]


def zstd(data):
    return subprocess.check_output(["zstd"], input=data)


def in_pieces(compress):
    return lambda data: compress(data[:700]) + compress(data[700:])


@pytest.mark.needs("zstd")
@pytest.mark.parametrize(
    "compress", [bytes, in_pieces(gzip.compress), in_pieces(zstd), bz2.compress, lzma.compress], ids=range(5)
)
def test_a_layer_may_be_compressed_in_any_usual_way(images, tmp_path, compress):
    text = os.urandom(8).hex() * 200_000
    layer = tar(file("d" * 90 + "/" + "f" * 90, text, owner=(2**22, 0)), format=tarfile.GNU_FORMAT)
    assert list(images.texts(layout(tmp_path, layer, compress=compress).path).values()) == [text]


def test_a_layer_may_lack_its_padding(images, tmp_path):
    layer = tar(file("d" * 90 + "/" + "f" * 90, "text"), format=tarfile.USTAR_FORMAT)[:516]
    assert images.texts(layout(tmp_path, layer).path) == {"d" * 90 + "/" + "f" * 90: "text"}


def test_links_lead_nowhere_outside_the_image(images, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "note").write_text("before")
    before = look_at(outside), outside.stat().st_mode
    links = symlink("abs", str(outside)), symlink("rel", "../" * 30 + str(outside)), symlink("f", f"{outside}/note")
    writes = file("abs/new", "1"), file("rel/note", "2"), file("f", "3"), file(f"{outside}/named", "4")
    rest = file("abs/.wh.other"), file("rel/.wh..wh..opq"), hard_link("copy", "abs"), file("copy/more", "5")
    inside = str(outside)[1:]
    wanted = {"f": "3", f"{inside}/new": "1", f"{inside}/note": "2", f"{inside}/named": "4", f"{inside}/more": "5"}
    for name, layers in (("one", [tar(*links, *writes, *rest)]), ("two", [tar(*links), tar(*writes, *rest)])):
        assert images.texts(layout(tmp_path / name, *layers).path) == wanted
    for target in (f"{outside}/note", "abs/note"):
        image = layout(tmp_path / os.urandom(4).hex(), tar(*links, hard_link("stolen", target))).path
        assert "no file in the image" in images.refusal("resolve", image=str(image))
    assert (look_at(outside), outside.stat().st_mode) == before and (outside / "note").stat().st_nlink == 1


HOSTILE = {
    "leads out": tar(file("a/../../escaped")),
    "out of the image": tar(hard_link("a", "../../../store.json")),
    "symbolic links": tar(symlink("a", "b"), symlink("b", "a"), file("a/x")),
    "not a folder": tar(file("a"), file("a/x")),
    "top is not": tar(symlink(".", "/")),
    "names no file": tar(file("a/.wh...")),
    "no file in the image": tar(folder("d"), hard_link("a", "d")),
    "that file's folder": tar(file("d/f"), hard_link("d", "d/f")),
    "name too long": tar(file("n" * 256)),
    "too long": tar(file("d/" * 3000 + "f")),
    "MiB of headers": tar(file("a", pax_headers={"comment": "x" * 2**20})),
    "ends too soon": tar(file("a", "x" * 5000))[:2000],
    "no tar": b"not a tar\n" * 100,
    "unknown type": tar(entry("a", b"Z")),
    "more than 64G": entry("a", size=2**40)[0].tobuf(tarfile.GNU_FORMAT),
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_hostile_layer_is_refused_and_leaves_nothing(images, tmp_path, cause):
    before = images.store.listing("layers")
    assert cause in images.refusal("resolve", image=str(layout(tmp_path, HOSTILE[cause]).path))
    assert images.store.listing("layers") == before


def test_the_unpacked_size_has_a_limit(images, tmp_path):
    image = str(layout(tmp_path, tar(file("a", bytes(2**21))), unique_layer() + bytes(2**21)).path)
    assert "more than 3M" in images.refusal("resolve", image=image, variables=[["AGENTCELL_IMAGE_MAX_SIZE", "3M"]])
    assert images.call("resolve", image=image, variables=[["AGENTCELL_IMAGE_MAX_SIZE", "5M"]])["size"] == 2**21 + 16


def test_a_deep_tree_can_be_stored_and_removed(images, tmp_path):
    image = images.resolve(layout(tmp_path, tar(file("d/" * 1500 + "f", "deep"))).path)
    assert images.call("remove", images=[image])["freed"] >= 4 and not images.store.listing("work")


def test_a_sparse_file_is_refused_by_name(images, tmp_path):
    host("truncate -s 1M holes; echo x >>holes; tar -cSf gnu holes; tar --posix -cSf pax holes", tmp_path)
    for form in ("gnu", "pax"):
        image = layout(tmp_path / f"{form}.oci", (tmp_path / form).read_bytes()).path
        assert "holes' is a sparse file" in images.refusal("resolve", image=str(image))
