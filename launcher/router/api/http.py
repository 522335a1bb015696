"""The HTTP server, on the socket that the launcher holds."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from launcher.router.api import openai, probes
from launcher.router.api.exchange import error_response
from launcher.router.errors import Kind, RequestError
from launcher.router.service import Service

_KEEP_ALIVE = 75  # longer than the idle timeout of common load balancers, which would otherwise race the close


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(probes.routes(service))
    app.include_router(openai.routes(service))

    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error, openai.describe_error)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        problem = RequestError(Kind.NOT_FOUND, f"{request.method} {request.url.path[:200]}: {error.detail}")
        response = error_response(problem, openai.describe_error)
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response

    return app


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket) -> None:
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        self._listener = listener

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # stopping is the supervisor's decision

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])
