"""The HTTP server, on the socket that the launcher holds."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.router.api import openai, probes, tgi
from launcher.router.api.exchange import error_response
from launcher.router.api.security import Certificate, check_key
from launcher.router.requests.errors import Kind, RequestError
from launcher.router.service import Service

_KEEP_ALIVE = 75  # longer than the idle timeout of common load balancers, which would otherwise race the close


def _refusal(path: str, error: RequestError) -> Response:
    return error_response(error, tgi.describe_error if path in tgi.PATHS else openai.describe_error)


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    for protocol in (probes, openai, tgi):
        app.include_router(protocol.routes(service))

    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return _refusal(request.scope["path"], error)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        response = _refusal(path, RequestError(Kind.NOT_FOUND, f"{request.method} {path[:200]}: {error.detail}"))
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        handler: ASGIApp = app
        try:
            if scope["path"] not in probes.OPEN:
                check_key(service.config.server, Headers(scope=scope).get("authorization", ""))
        except RequestError as error:
            handler = _refusal(scope["path"], error)
        await handler(scope, receive, send)

    return guarded


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket, certificate: Certificate | None) -> None:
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
        config.load()
        config.ssl = certificate.for_http if certificate else None
        super().__init__(config)
        self._listener = listener

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # stopping is the supervisor's decision

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])
