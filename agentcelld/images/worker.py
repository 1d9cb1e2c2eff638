"""The process that does one job on the store. It ends as soon as the daemon closes its socket."""

import errno
import os
import socket
import threading
from contextlib import closing

import msgspec

from agentcelld.images import archives, jobs, manifests, removal, steps
from agentcelld.images.export import replacing, write_archive
from agentcelld.images.install import Installer
from agentcelld.images.progress import Progress
from agentcelld.images.store import Store
from agentcelld.images.workspace import Workspace
from agentcelld.kernel import subids
from agentcelld.protocol import jsonrpc
from agentcelld.protocol.errors import Error, Unsupported


def main() -> None:
    daemon, sending = socket.socket(fileno=0), threading.Lock()

    def send(line: bytes) -> None:
        with sending:
            daemon.sendall(line + b"\n")

    def end_with_daemon() -> None:
        try:
            daemon.recv(1)
        finally:
            os.killpg(0, 9)

    os.umask(0o022)
    order = msgspec.json.decode(daemon.makefile("rb").readline(), type=jobs.Order)
    try:
        _take_rights(order)
        threading.Thread(target=end_with_daemon, daemon=True).start()
        with closing(Workspace(Store(order.store), order.ids)) as work:
            result = _run(order.job, work, Progress(lambda notice: send(jsonrpc.request("image.progress", notice))))
        send(msgspec.json.encode({"id": 0, "result": result}))
    except Error as error:
        send(jsonrpc.failure(0, error))
    except OSError as error:
        send(jsonrpc.failure(0, _explain(error, order.store)))
    os._exit(0)


def _take_rights(order: jobs.Order) -> None:
    try:
        subids.take_rights_over(order.ids)
    except OSError as error:
        raise Unsupported(f"images need a user namespace: {error.strerror}", "Run `agentcell doctor`.") from None


def _explain(error: OSError, store: str) -> Error:
    remedy = "Check that file and its mode."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Free some space, as with `agentcell image prune`, or set XDG_STATE_HOME to a larger disk."
    elif error.errno in (errno.EOPNOTSUPP, errno.EPERM, errno.EROFS):
        remedy = f"{store} has to be on a file system such as ext4, XFS or Btrfs. XDG_STATE_HOME moves it."
    place = f" ({os.fsdecode(error.filename)[:300]!r})" if isinstance(error.filename, str | bytes) else ""
    return Unsupported(f"cannot work on the image: {error.strerror}{place}", remedy)


def _run(job: jobs.Job, work: Workspace, progress: Progress) -> object:
    work.sweep()
    work.adopt_ids()
    installer = Installer(work, progress)
    match job:
        case jobs.Scratch():
            return installer.install(manifests.SCRATCH, [])
        case jobs.Pull():
            from agentcelld.images.pull import pull  # Its libraries are slow to load.

            return pull(work, installer, progress, job.reference)
        case jobs.Import():
            return _import(job, work, installer)
        case jobs.AddStep():
            return steps.add_step(job, work, installer)
        case jobs.Export():
            with replacing(job.file) as file:
                write_archive(work, progress, job.image, job.name, file)
        case jobs.Remove():
            return removal.remove(work, job.references)
        case jobs.Prune():
            return removal.prune(work, job.named_too)
    return None


def _import(job: jobs.Import, work: Workspace, installer: Installer) -> list[str]:
    found = archives.import_images(work, installer, job.source, several=job.named and not job.name)
    for image_id, own_names in found.items():
        for name in [job.name] if job.name else own_names * job.named:
            work.store.name(image_id, name)
        if len(found) == 1:
            work.store.put("sources", job.source.key, image_id, job.source.stamp)
    return list(found)
