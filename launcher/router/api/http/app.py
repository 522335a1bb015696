"""The ASGI application. It serves the protocols of `registry`."""

import re

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from launcher.router.api.exchange import error_response
from launcher.router.api.protocol import ErrorFormat, HttpProtocol
from launcher.router.api.registry import DEFAULT_ERROR_FORMAT, HTTP_PROTOCOLS
from launcher.router.api.security import check_key
from launcher.router.requests.errors import ErrorKind, Limit, RequestError, overloaded
from launcher.router.service import InferenceService

_MAX_QUOTED_PATH = 200


class HttpApp:
    """Every protocol's routes, behind the API key."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._paths_without_key: set[str] = set()
        self._error_formats: list[tuple[re.Pattern[str], ErrorFormat]] = []  # with the pattern of a route's path
        self._app = FastAPI(openapi_url=None)
        self._app.exception_handler(RequestError)(self._on_request_error)
        self._app.exception_handler(HTTPException)(self._on_no_route)
        for protocol in HTTP_PROTOCOLS:
            self._add(protocol)

    def _add(self, protocol: HttpProtocol) -> None:
        router = protocol.routes(self._service)
        self._app.include_router(router)
        self._paths_without_key.update(protocol.paths_without_key)
        for route in router.routes:
            if protocol.format_error and isinstance(route, Route):
                self._error_formats.append((route.path_regex, protocol.format_error))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            if path not in self._paths_without_key and not scope["state"]["record"].begun:
                self._check_may_enter(scope)
        except RequestError as error:
            refusal = self._refusal(path, error)
            if error.limit:
                self._service.metrics.note_refusal(error.limit, str(error))
                refusal.headers["connection"] = "close"
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_may_enter(self, scope: Scope) -> None:
        check_key(self._service.config.server, Headers(scope=scope).get("authorization", ""))
        if limit := scope["state"]["exceeded_connection_limit"]:
            raise overloaded(Limit.CONNECTIONS, limit)

    async def _on_request_error(self, request: Request, error: RequestError) -> Response:
        return self._refusal(request.scope["path"], error)

    async def _on_no_route(self, request: Request, error: HTTPException) -> Response:
        """For an unknown path, or a known one with the wrong method."""
        path = request.scope["path"]
        message = f"{request.method} {path[:_MAX_QUOTED_PATH]}: {error.detail}"
        response = self._refusal(path, RequestError(ErrorKind.NOT_FOUND, message))
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response

    def _refusal(self, path: str, error: RequestError) -> Response:
        for pattern, format_error in self._error_formats:
            if pattern.match(path):
                return error_response(error, format_error)
        return error_response(error, DEFAULT_ERROR_FORMAT)
