"""The method `image.step`, which joins a cell's changes or a client's files to the image store.

The cell stays open meanwhile. Its changes are therefore never kept as a changeset, and a build that is interrupted
leaves none behind.
"""

import trio
from msgspec.structs import replace

from agentcelld.changes.storage.store import ROOT_LAYER
from agentcelld.images.jobs import AddStep
from agentcelld.images.service import ImageService
from agentcelld.lease import Lease, LeaseManager
from agentcelld.plan.spec import File, Folder, Link
from agentcelld.protocol.errors import CellLost, InvalidRequest
from agentcelld.protocol.images import ImageStep
from agentcelld.protocol.jsonrpc import Call
from agentcelld.protocol.messages import Usage


async def serve(service: ImageService, leases: LeaseManager, call: Call, step: ImageStep) -> None:
    step = replace(step, parent=service.find(step.parent))
    if step.cell is not None:
        if step.copy:
            raise InvalidRequest("a step has a `cell` or a `copy`", "Make two steps.")
        return call.reply(await _add_changes(service, leases, leases.find_open(step.cell), step))
    source = None
    if step.copy and step.copy.image:
        step.copy.image = service.find(step.copy.image)
    elif step.copy:
        call.check_pipes()
        source = call.fds[0]
    return call.reply(await service.add_step(AddStep(step), source))


async def _add_changes(service: ImageService, leases: LeaseManager, lease: Lease, step: ImageStep) -> str:
    root, users = lease.policy.root, lease.plan.spec.users
    if not (root and users and lease.changeset) or root.image.id != step.parent or root.kept or users.is_swapped:
        raise InvalidRequest("that cell is not root's, on `parent` alone", "Open it with that `image`, and user=0.")
    await lease.kill_commands()
    while not (await lease.cell.call("monitor.usage", {}, Usage)).is_idle:  # noqa: ASYNC110
        await trio.sleep(0.002)
    generated = tuple(one.dst for one in lease.plan.spec.root if isinstance(one, File | Link))
    folders = tuple(one.dst for one in lease.plan.spec.root if isinstance(one, Folder))
    upper = f"{leases.workers.store}/{lease.changeset.id}/{ROOT_LAYER}/upper"
    image_id = await service.add_step(AddStep(step, upper, generated, folders), None)
    if lease.cell.gone.is_set():  # Its files may have been removed while they were read.
        raise CellLost("the cell ended before its changes were stored", "Build again.")
    return image_id
