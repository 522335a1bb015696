"""How a RequestError ends a gRPC call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import RequestError

CallContext = Any  # grpc.aio.ServicerContext, which is generic only in its stubs
_MAX_MESSAGE = 2000  # it travels in a trailer, and clients limit the size of those


async def abort(context: CallContext, error: RequestError) -> None:
    await context.abort(STATUSES[error.kind].grpc, str(error)[:_MAX_MESSAGE])


@asynccontextmanager
async def errors_as_status(context: CallContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await abort(context, error)
