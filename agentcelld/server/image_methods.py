"""The methods `image.*`."""

import os
from collections.abc import Callable

from msgspec import UNSET
from msgspec.structs import asdict

from agentcelld import rpc
from agentcelld.images.service import ImageService
from agentcelld.images.workers import OnNotice
from agentcelld.protocol import images, jsonrpc, limits
from agentcelld.protocol.images import ImageProgress
from agentcelld.protocol.jsonrpc import Call
from agentcelld.protocol.policy import Caller
from agentcelld.server.peers import Peer


def progress_to(connection: rpc.Connection, call: Call) -> Callable[[ImageProgress], None]:
    """Return what sends a request's `image.progress`. A client that does not read misses some."""

    def send(notice: ImageProgress) -> None:
        if call.id is not UNSET and connection.stream.backlog < limits.STREAM_BACKLOG:
            connection.post(jsonrpc.request("image.progress", {"request": call.id, **asdict(notice)}))

    return send


async def serve(
    service: ImageService, connection: rpc.Connection, peer: Peer, call: Call, params: images.ImageParams
) -> None:
    if isinstance(params, images.ImageImport | images.ImageExport):
        peer.check_paths([os.path.dirname(params.path)])
    call.reply(await _answer(service, params, progress_to(connection, call) if params.progress else None))


async def _answer(service: ImageService, params: images.ImageParams, notify: OnNotice) -> object:
    match params:
        case images.ImagePull():
            return (await service.describe([await service.pull(params.reference, params.variables, notify)]))[0]
        case images.ImageImport():
            return await service.describe(await service.import_path(params.path, params.name, params.variables, notify))
        case images.ImageResolve():
            image = await service.resolve(params.image, Caller(images=params.variables), notify)
            return (await service.describe([image.id]))[0]
        case images.ImageList():
            return await service.listing(params.all)
        case images.ImageConfig():
            return service.config(params.image)
        case images.ImageTag():
            return (await service.describe([await service.tag(params.image, params.name)]))[0]
        case images.ImageExport():
            await service.export(params.image, params.path, notify)
        case images.ImageRemove():
            return await service.remove(params.images)
        case images.ImagePrune():
            return await service.prune(params.all)
        case images.ImageCached():
            return service.cached(params.key)
        case images.ImageRemember():
            service.remember(params.key, params.image)
    return None
