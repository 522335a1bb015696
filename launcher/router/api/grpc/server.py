"""The gRPC server, with health checking, reflection and the API key."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListResponse  # type: ignore[attr-defined]
from grpc_reflection.v1alpha import reflection

from launcher.router.api.certificate import Certificate
from launcher.router.api.grpc.errors import CallContext, abort
from launcher.router.api.grpc.inference import SERVICE_NAME, InferenceMethods
from launcher.router.requests.errors import RequestError
from launcher.router.requests.key import NOBODY
from launcher.router.service import InferenceService
from shard_proto.causes import Cause
from shard_proto.child import EXIT_TEMPORARY, Fault

_HEALTH_NAMES = ("", SERVICE_NAME)  # the first is for the whole server
_NO_LIMIT = 1 << 20
_IDLE_CONNECTION_MS = 300_000  # a client connects again by itself at its next call


class GrpcServer:
    def __init__(
        self, service: InferenceService, address: str, certificate: Certificate | None, max_connections: int
    ) -> None:
        self._service = service
        client_timeout_ms = int(min(service.config.server.client_timeout, _NO_LIMIT) * 1000)
        options = [
            ("grpc.so_reuseport", 0),  # by default a second server would share the port in silence
            ("grpc.max_receive_message_length", service.config.server.max_request_bytes),
            # By default gRPC cancels calls in a large burst, but refusing them is the job of server.max_queue.
            ("grpc.server.max_pending_requests", _NO_LIMIT),
            ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
            ("grpc.server_max_unrequested_time_in_server", _NO_LIMIT),
            ("grpc.max_allowed_incoming_connections", max_connections),
            ("grpc.server_handshake_timeout_ms", client_timeout_ms),
            ("grpc.max_connection_idle_ms", _IDLE_CONNECTION_MS),
        ]
        self._server = grpc.aio.server(options=options, interceptors=[_KeyInterceptor(service)])
        self._health = _HealthServicer()
        self._published_health: bool | None = None
        self._publishing: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._server.add_generic_rpc_handlers([InferenceMethods(service).handler()])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        self._listen(address, certificate)

    def _listen(self, address: str, certificate: Certificate | None) -> None:
        try:
            if certificate:
                self._server.add_secure_port(address, certificate.for_grpc)
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise Fault(Cause.PORT_IN_USE, f"cannot listen for gRPC on {address}", EXIT_TEMPORARY) from None

    async def start(self) -> None:
        await self._set_health()
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    def publish_health(self) -> None:
        if self._service.health.is_good == self._published_health:
            return
        task = asyncio.create_task(self._set_health())
        self._publishing.add(task)
        task.add_done_callback(self._publishing.discard)

    async def _set_health(self) -> None:
        self._published_health = self._service.health.is_good
        for name in _HEALTH_NAMES:
            status = HealthCheckResponse.SERVING if self._published_health else HealthCheckResponse.NOT_SERVING
            await self._health.set(name, status)


class _HealthServicer(health.aio.HealthServicer):
    async def List(self, _request: object, context: CallContext) -> HealthListResponse:
        statuses = {name: await self.Check(HealthCheckRequest(service=name), context) for name in _HEALTH_NAMES}
        return HealthListResponse(statuses=statuses)


class _KeyInterceptor(grpc.aio.ServerInterceptor):
    """Every call but a health check needs a key."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        is_health_check = details.method.startswith(f"/{health.SERVICE_NAME}/")
        if not is_health_check:
            try:
                self._service.keys.identify(dict(details.invocation_metadata))
            except RequestError as error:
                self._service.metrics.note_error(error, details.method, NOBODY)
                return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return await continuation(details)


async def _refuse(error: RequestError, _requests: object, context: CallContext) -> None:
    await abort(context, error)
