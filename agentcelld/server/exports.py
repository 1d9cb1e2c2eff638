"""The methods `changes.export` and `changes.import`. One worker handles the image, and another all the rest."""

import os
import stat
from types import NoneType

from msgspec.structs import replace

from agentcelld.changes.empty_layers import temporary_folder
from agentcelld.changes.storage.store import Store
from agentcelld.lease import LeaseManager
from agentcelld.plan.host import User
from agentcelld.protocol.changes import ChangesExport, ChangesImport, Export, Import, OnChangeset, Snapshot
from agentcelld.protocol.errors import InvalidRequest
from agentcelld.protocol.policy import Caller, Policy, check_path


async def export(leases: LeaseManager, params: ChangesExport) -> None:
    from agentcelld.changes.archive import IMAGE
    from agentcelld.images.export import replacing

    check_path("path", params.path)
    workers, changeset = leases.workers, Store(leases.workers.store).find(params.id)
    await workers.call("finalize", OnChangeset(id=changeset.id), NoneType)
    async with temporary_folder(workers.store) as work:
        with replacing(params.path) as file:
            if (root := changeset.header.root) and root.image:
                await leases.images.export(root.image, f"{work}/{IMAGE}")
            await workers.call("export", Export(id=changeset.id, work=work), NoneType, fds=[file.fileno()])


async def import_file(leases: LeaseManager, params: ChangesImport) -> Snapshot:
    for path in (params.path, *params.folders, *params.folders.values()):
        check_path("path", path)
    workers, fd = leases.workers, _open(params.path)
    try:
        async with temporary_folder(workers.store) as work:
            folders = {os.path.normpath(old): new for old, new in params.folders.items()}
            variables = dict(User.of(Policy(caller=Caller(env=params.env))).variables)
            job = Import(work=work, folders=folders, keep_policy=params.keep_policy, variables=variables)
            reference = await workers.call("import.image", job, object, fds=[fd])
            if isinstance(reference, str):  # An image that is found by its path takes none of the user's names.
                job = replace(job, image=await leases.images.resolve(reference, Caller()))
            return await workers.call("import", job, Snapshot, fds=[fd])
    finally:
        os.close(fd)


def _open(path: str) -> int:
    remedy = "Name a file that `agentcell changes export` made."
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}", remedy) from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise InvalidRequest(f"{path} is not a regular file", remedy)
    return fd
