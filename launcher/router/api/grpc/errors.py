"""How a RequestError ends a gRPC call."""

from typing import Any

from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import RequestError

CallContext = Any  # grpc.aio.ServicerContext, which is generic only in its stubs
_MAX_MESSAGE = 2000  # it travels in a trailer, and clients limit the size of those


async def abort(context: CallContext, error: RequestError) -> None:
    """The trailer tells the server's own UNAVAILABLE from that of a connection that broke."""
    trailers = (*(context.trailing_metadata() or ()), ("x-error-kind", error.kind.label))
    await context.abort(STATUSES[error.kind].grpc, str(error)[:_MAX_MESSAGE], trailers)
