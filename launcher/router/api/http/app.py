"""The ASGI application. It serves the protocols of `registry`."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.datastructures import URL, Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.router.api.exchange import Exchanges, error_response
from launcher.router.api.operator.guard import why_not_admin
from launcher.router.api.protocol import ErrorFormat, HttpProtocol, key_of
from launcher.router.api.registry import DEFAULT_ERROR_FORMAT, HTTP_PROTOCOLS
from launcher.router.requests.errors import ErrorKind, Limit, RequestError, overloaded
from launcher.router.requests.key import NOBODY
from launcher.router.service import InferenceService

_MAX_QUOTED_PATH = 200
_OPERATORS_PATHS = ("/", "/status", "/status/live", "/access", "/incidents")  # beside those that need no key
_ADMIN_FOLDER = "/admin"
_PAGE_FOLDER = "/ui"


class HttpApp:
    """Every protocol's routes, behind the keys."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._paths_without_key: set[str] = set()
        self._routes: list[Route] = []
        self._admin_routes: list[re.Pattern[str]] = []
        self._error_formats: list[tuple[re.Pattern[str], ErrorFormat]] = []  # with the pattern of a route's path
        self._app = FastAPI(openapi_url=None, redirect_slashes=False)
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
                self._routes.append(route)
                self._error_formats.append((route.path_regex, protocol.format_error or DEFAULT_ERROR_FORMAT))
                if protocol.needs_admin:
                    self._admin_routes.append(route.path_regex)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._apply_root_path(scope)
        origins = self._service.config.server.cors_origins
        is_shared = origins and not self._needs_admin(_own_path(scope))
        app = _with_cors(self._serve, origins) if is_shared else self._serve
        await app(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["send"] = send
        begun = scope["state"]["record"].begun
        scope["state"]["key"] = begun.key if begun else NOBODY
        try:
            if not begun and self._needs_key(scope):
                self._check_may_enter(scope)
        except RequestError as error:
            refusal = self._refusal(scope, error)
            if error.limit:
                refusal.headers["connection"] = "close"
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _apply_root_path(self, scope: Scope) -> None:
        """A request may have the prefix or lack it, but a redirect must have it."""
        path: str = scope["path"]
        root = self._service.config.server.root_path
        if not root:
            return
        if _is_in(root, path) and not self._has_route(path):
            path = path.removeprefix(root) or "/"
        scope["root_path"] = root
        scope["path"] = root + path

    def _has_route(self, path: str) -> bool:
        return any(pattern.match(path) for pattern, _ in self._error_formats)

    def _needs_key(self, scope: Scope) -> bool:
        """A browser cannot send one for a page, so the page asks for it."""
        path = _own_path(scope)
        if path == "/" and scope["method"] in ("GET", "HEAD"):
            return "text/html" not in Headers(scope=scope).get("accept", "")
        return path not in self._paths_without_key and not _is_in(_PAGE_FOLDER, path)

    def _needs_admin(self, path: str) -> bool:
        return _is_in(_ADMIN_FOLDER, path) or any(pattern.match(path) for pattern in self._admin_routes)

    def _check_may_enter(self, scope: Scope) -> None:
        try:
            self._check_key(scope)
        except RequestError:
            if not any(each.is_excepted and each.is_excepted(self._service, scope) for each in HTTP_PROTOCOLS):
                raise
        if limit := scope["state"]["exceeded_connection_limit"]:
            raise overloaded(Limit.CONNECTIONS, limit)

    def _check_key(self, scope: Scope) -> None:
        scope["state"]["key"] = self._service.keys.identify(Headers(scope=scope))
        if self._needs_admin(_own_path(scope)) and (reason := why_not_admin(scope)):
            raise RequestError(ErrorKind.FORBIDDEN, reason)

    async def _on_request_error(self, request: Request, error: RequestError) -> Response:
        error.is_counted = error.kind is ErrorKind.UNAVAILABLE  # a question about a model that loads is only a probe
        if error.kind is ErrorKind.NOT_FOUND:  # such as a stored response, which a worker may have
            return self._forward_or(request.scope, partial(self._refusal, request.scope, error))
        return self._refusal(request.scope, error)

    async def _on_no_route(self, request: Request, error: HTTPException) -> Response:
        """For an unknown path, or a known one with the wrong method."""
        path = _own_path(request.scope)
        tidy_path = path.rstrip("/")
        if tidy_path != path and self._has_route(tidy_path):
            return _redirect(request.scope, tidy_path)
        return self._forward_or(request.scope, partial(self._no_route, request, error))

    def _forward_or(self, scope: Scope, refuse: Callable[[], Response]) -> Response:
        path = _own_path(scope)
        is_for_operators = path in _OPERATORS_PATHS or not self._needs_key(scope) or self._needs_admin(path)
        if is_for_operators or not self._service.config.routed_workers:
            return refuse()
        return Exchanges(self._service, self._error_format(scope)).forward_or(refuse)

    def _no_route(self, request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = f"{request.method} {path[:_MAX_QUOTED_PATH]}: {error.detail}"
        response = self._refusal(request.scope, RequestError(ErrorKind.NOT_FOUND, message))
        response.status_code = error.status_code
        if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
            response.headers["allow"] = ", ".join(self._methods_of(_own_path(request.scope)))
        return response

    def _methods_of(self, path: str) -> list[str]:
        """Starlette names only those of the first route that has the path."""
        routes = [route for route in self._routes if route.path_regex.match(path)]
        return sorted({method for route in routes for method in route.methods or ()})

    def _refusal(self, scope: Scope, error: RequestError) -> Response:
        self._service.metrics.note_error(error, scope["path"], key_of(scope))
        return error_response(error, self._error_format(scope))

    def _error_format(self, scope: Scope) -> ErrorFormat:
        path = _own_path(scope)
        return next((each for pattern, each in self._error_formats if pattern.match(path)), DEFAULT_ERROR_FORMAT)


def _own_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope["root_path"])


def _redirect(scope: Scope, path: str) -> Response:
    """It names no scheme and no host, since a proxy may have others."""
    return RedirectResponse(URL(path=scope["root_path"] + path, query=scope["query_string"].decode("latin-1")))


def _is_in(folder: str, path: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


@lru_cache(maxsize=1)
def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """It stands outside the check of the key, since a browser's preflight carries none."""
    return CORSMiddleware(app, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
