"""Layers, manifests and the names of images."""

import os
import tarfile
from contextlib import closing

from agentcelld.common.removal import remove_tree
from agentcelld.images import manifests, names, streams
from agentcelld.images.layers import Layer
from agentcelld.images.pack import pack
from agentcelld.images.unpack import unpack
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.errors import Error
from fuzzing.targets import cuts, line, scratch, target, text_of

OWN = HostIds((os.geteuid(), os.getegid()))


def _tar(text):
    """A line is a type, a name and a link's target. Mutating a tar itself would only break its checksums."""
    for row in text.split(b"\n"):
        kind, name, link, *_ = *row.split(b" "), b"", b""
        info = tarfile.TarInfo(text_of(name))
        info.type, info.linkname, info.mode = kind[:1] or b"0", text_of(link), 0o700
        yield info.tobuf()


@target(
    b"5 a\n0 a/f\n2 l ../a\n2 m /\n1 h l/f\n\n0 l/g\n1 i h\n0 m/a/.wh.f\n0 a/.wh..wh..opq\n5 l\n0 .wh.m\n6 p",
    b"2 a ../../..\n0 d/e/f\n\n0 a/x\n0 .wh..wh..opq\n0 d\n5 d\n3 d/c\n1 d/h x",
)
def image_layers(data):
    (inside := scratch() / "layers/inside").mkdir(parents=True)
    below, _, above = data.partition(b"\n\n")
    try:
        unpack(_tar(below), f"{inside}/0", OWN, [])
        with closing(Layer(f"{inside}/0", OWN)) as lower:
            unpack(_tar(above), f"{inside}/1", OWN, [lower])
        return True
    except Error:
        return None
    finally:
        assert os.listdir(inside.parent) == ["inside"] and set(os.listdir(inside)) <= {"0", "1"}
        remove_tree(str(inside.parent))


@target(b"".join(_tar("0 é\n2 l ü".encode())))
def image_tar(data):
    try:
        unpack(streams.decompressed(cuts(data)[1]), folder := f"{scratch()}/layer", OWN, [])
        with closing(Layer(folder, OWN)) as layer:
            return list(pack(layer))
    except Error:
        return None
    finally:
        remove_tree(f"{scratch()}/layer")


BLOB = {"digest": "sha256:" + "0" * 64, "size": 1}


@target(
    line({"config": BLOB, "layers": [BLOB]}),
    line({"manifests": [BLOB | {"platform": {"os": "linux"}}]}),
    line({"rootfs": {"diff_ids": [BLOB["digest"]]}, "config": {"Cmd": ["a"], "Env": None}}),
)
def image_documents(data):
    try:
        if b"rootfs" in data:
            return manifests.read_config(data)
        return manifests.choose(manifests.decode(data, manifests.Manifest, "it"), lambda _: data)
    except Error:
        return None


@target(b"example.com:5000/team/a_b:1.0", b"library/a@sha256:" + b"0" * 64)
def image_name(data):
    try:
        name = names.parse(text_of(data))
    except Error:
        return None
    assert str(names.parse(str(name))) == str(name) and ".." not in name.path.split("/")
    return name
