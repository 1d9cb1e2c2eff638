"""Putting layers and images into the store, wherever they come from."""

import errno
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from agentcelld.images import manifests, streams
from agentcelld.images.bounds import Budget, Damaged
from agentcelld.images.layers import Layer
from agentcelld.images.progress import Progress
from agentcelld.images.store import Record, Store, flush, write_flushed
from agentcelld.images.unpack import unpack
from agentcelld.images.workspace import Workspace, other_ids
from agentcelld.kernel.files import syncfs
from agentcelld.kernel.idmap import HostIds
from agentcelld.protocol.image_pins import locked


class Blob(NamedTuple):
    """A layer as it is shipped, which is usually compressed."""

    size: int
    read: Callable[[], Iterator[bytes]]  # It fails at the end if the blob has another digest than it should.
    prefetch: Callable[[str], None] = lambda label: None  # is called for each missing layer before any is read


def open_layer(store: Store, chain_id: str, ids: HostIds) -> Layer:
    return Layer(f"{store.layer(chain_id)}/root", ids, f"{store.layer(chain_id)}/owners")


class Installer:
    def __init__(self, work: Workspace, progress: Progress) -> None:
        self._work, self._store, self._progress, self._budget = work, work.store, progress, Budget()

    def install(self, config: bytes, blobs: Sequence[Blob]) -> str:
        """Store an image, and return its id. Only the layers that the store lacks are read."""
        diff_ids = manifests.read_config(config).rootfs.diff_ids or ()
        if len(diff_ids) != len(blobs):
            raise Damaged(f"the image's config names {len(diff_ids)} layers, and its manifest {len(blobs)}")
        chain, labels = manifests.chain_ids(diff_ids), [diff_id[7:19] for diff_id in diff_ids]
        self._work.hold(*chain)
        missing = [at for at, chain_id in enumerate(chain) if self._claim_if_missing(chain_id, labels[at])]
        self._budget.check(sum(blobs[at].size for at in missing))
        for at in missing:
            blobs[at].prefetch(labels[at])
        for at in missing:
            raw = self._progress.counting(blobs[at].read(), labels[at], "unpacking", blobs[at].size)
            try:
                draft, diff_id = self._unpack(streams.decompressed(raw), chain[:at])
            except Damaged:
                for _ in raw:  # If the blob has the wrong digest, that is the better explanation.
                    pass
                raise
            if diff_id != diff_ids[at]:
                raise Damaged(f"a layer does not match its digest in the image's config, {diff_ids[at]}")
            self._publish_layer(draft, chain[at])
            self._work.release(chain[at])
            self._progress.report(labels[at], "done", blobs[at].size, blobs[at].size)
        return self._record(config, is_step=False)

    def extend(
        self, parent: str, tar: Iterable[bytes] | None, config: dict[str, Any], created_by: str, *, from_cell: bool
    ) -> str:
        """Store an image that has `config`, and the layers of `parent` with that of `tar` on top."""
        self._work.hold(parent)
        inherited = manifests.decode(self._store.config(parent), dict[str, Any], "the image's config")
        diff_ids, now = list(inherited["rootfs"].get("diff_ids") or ()), time.strftime("%FT%TZ", time.gmtime())
        if tar:
            draft, diff_id = self._unpack(tar, manifests.chain_ids(diff_ids), from_cell and self._work.ids.is_single)
            diff_ids.append(diff_id)
            self._work.hold(chain_id := manifests.chain_ids(diff_ids)[-1])
            self._publish_layer(draft, chain_id)
        step = {"created": now, "created_by": created_by} | ({} if tar else {"empty_layer": True})
        history = inherited.get("history")
        history = history if isinstance(history, list) and history else [{}] * (len(diff_ids) - bool(tar))
        own = {"created": now, "rootfs": {"type": "layers", "diff_ids": diff_ids}, "history": [*history, step]}
        return self._record(msgspec.json.encode(inherited | config | own), is_step=True)

    def _claim_if_missing(self, chain_id: str, label: str) -> bool:
        if not os.path.isdir(self._store.layer(chain_id)):
            if not self._work.claim(chain_id, wait=False):
                self._progress.report(label, "waiting")
                self._work.claim(chain_id)
            if not os.path.isdir(self._store.layer(chain_id)):
                return True
            self._work.release(chain_id)
        self._progress.report(label, "present")
        return False

    def _unpack(self, tar: Iterable[bytes], below: list[str], inherit_owners: bool = False) -> tuple[str, str]:
        """Return the folder of a new layer, and the digest of its tar."""
        ids, digest = self._work.ids, hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for chunk in tar:
                digest.update(chunk)
                yield chunk

        os.mkdir(draft := self._work.new_path(), 0o755)
        with ExitStack() as stack:
            lower = [stack.enter_context(closing(open_layer(self._store, one, ids))) for one in reversed(below)]
            chunks = stack.enter_context(closing(streams.ahead(hashed())))
            size, owners = unpack(chunks, f"{draft}/root", ids, lower, self._budget, inherit_owners=inherit_owners)
        Path(draft, "owners").write_bytes(msgspec.msgpack.encode(owners))
        Path(draft, "size").write_text(str(size))
        return draft, f"sha256:{digest.hexdigest()}"

    def _publish_layer(self, draft: str, chain_id: str) -> None:
        syncfs(draft)
        with locked(self._store.path):
            if (header := self._store.header()) and header.ids != self._work.ids:
                raise other_ids(self._store, header.ids)
            _rename_unless_present(draft, self._store.layer(chain_id))

    def _record(self, text: bytes, *, is_step: bool) -> str:
        config = manifests.read_config(manifests.read_document([text], "the image's config"))
        self._work.hold(image_id := manifests.digest_of(text))
        if self._store.has(image_id):
            return image_id
        settings, chain = config.config or manifests.Settings(), manifests.chain_ids(config.rootfs.diff_ids or ())
        record = Record(
            layers=tuple(chain),
            env=tuple(pair for pair in settings.env or () if pair.find("=") > 0),
            workdir=settings.working_dir or "",
            user=settings.user or "",
            argv=settings.argv,
            size=sum(int(Path(self._store.layer(chain_id), "size").read_text()) for chain_id in chain),
            created=(config.created or "")[:64],
            is_step=is_step,
        )
        os.mkdir(draft := self._work.new_path(), 0o755)
        write_flushed(f"{draft}/config.json", text)
        write_flushed(f"{draft}/record.json", msgspec.json.encode(record))
        flush(draft)
        flush(f"{self._store.path}/layers")
        with locked(self._store.path):
            _rename_unless_present(draft, self._store.record_folder(image_id))
        flush(f"{self._store.path}/records")
        return image_id


def _rename_unless_present(draft: str, path: str) -> None:
    try:
        os.rename(draft, path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
