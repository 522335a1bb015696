"""The ASGI application. It serves the protocols of `registry`."""

import re
from collections.abc import Callable
from functools import lru_cache, partial

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.router.api.exchange import Exchanges, error_response
from launcher.router.api.protocol import ErrorFormat, HttpProtocol
from launcher.router.api.registry import DEFAULT_ERROR_FORMAT, HTTP_PROTOCOLS
from launcher.router.api.security import check_key
from launcher.router.requests.errors import ErrorKind, Limit, RequestError, overloaded
from launcher.router.service import InferenceService

_MAX_QUOTED_PATH = 200
_OPERATORS_PATHS = ("/", "/livez", "/health", "/ping", "/status", "/metrics")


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
            if isinstance(route, Route):
                self._error_formats.append((route.path_regex, protocol.format_error or DEFAULT_ERROR_FORMAT))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origins = self._service.config.server.cors_origins
        app = _with_cors(self._serve, origins) if origins else self._serve
        await app(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["send"] = send
        path = self._apply_root_path(scope)
        try:
            if path not in self._paths_without_key and not scope["state"]["record"].begun:
                self._check_may_enter(scope)
        except RequestError as error:
            refusal = self._refusal(scope, error)
            if error.limit:
                refusal.headers["connection"] = "close"
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _apply_root_path(self, scope: Scope) -> str:
        """Returns the route's own path. A request may have the prefix or lack it, but a redirect must have it."""
        path: str = scope["path"]
        root = self._service.config.server.root_path
        if not root:
            return path
        has_prefix = path == root or path.startswith(f"{root}/")
        if has_prefix and not any(pattern.match(path) for pattern, _ in self._error_formats):
            path = path.removeprefix(root) or "/"
        scope["root_path"] = root
        scope["path"] = root + path
        return path

    def _check_may_enter(self, scope: Scope) -> None:
        check_key(self._service.config.server, Headers(scope=scope))
        if limit := scope["state"]["exceeded_connection_limit"]:
            raise overloaded(Limit.CONNECTIONS, limit)

    async def _on_request_error(self, request: Request, error: RequestError) -> Response:
        error.is_counted = error.kind is ErrorKind.UNAVAILABLE  # a question about a model that loads is only a probe
        if error.kind is ErrorKind.NOT_FOUND:  # such as a stored response, which a worker may have
            return self._forward_or(request.scope, partial(self._refusal, request.scope, error))
        return self._refusal(request.scope, error)

    async def _on_no_route(self, request: Request, error: HTTPException) -> Response:
        """For an unknown path, or a known one with the wrong method."""
        return self._forward_or(request.scope, partial(self._no_route, request, error))

    def _forward_or(self, scope: Scope, refuse: Callable[[], Response]) -> Response:
        if not self._service.config.routed_workers or _own_path(scope) in _OPERATORS_PATHS:
            return refuse()
        return Exchanges(self._service, self._error_format(scope)).forward_or(refuse)

    def _no_route(self, request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = f"{request.method} {path[:_MAX_QUOTED_PATH]}: {error.detail}"
        response = self._refusal(request.scope, RequestError(ErrorKind.NOT_FOUND, message))
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response

    def _refusal(self, scope: Scope, error: RequestError) -> Response:
        self._service.metrics.note_error(error, scope["path"])
        return error_response(error, self._error_format(scope))

    def _error_format(self, scope: Scope) -> ErrorFormat:
        path = _own_path(scope)
        return next((each for pattern, each in self._error_formats if pattern.match(path)), DEFAULT_ERROR_FORMAT)


def _own_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope["root_path"])


@lru_cache(maxsize=1)
def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """It stands outside the check of the key, since a browser's preflight carries none."""
    return CORSMiddleware(app, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
