"""The router's process: starts the servers, follows the supervisor's orders, and leaves after a drain."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

from launcher.config import Config
from launcher.errors import StartError
from launcher.router.api.certificate import Certificate
from launcher.router.api.grpc.server import GrpcServer
from launcher.router.api.http.server import HttpServer
from launcher.router.replicas.link import ZmqLink
from launcher.router.requests.memory import give_back_memory
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import InferenceService
from shard_proto.boot import Descriptor
from shard_proto.child import SupervisorLink
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import Order, Plan, Report, Setup, View

log = logging.getLogger(__name__)
_SWEEP_SECONDS = 1.0
_EXIT_GRACE_SECONDS = 2.0  # for finished responses, and then traces, to leave


def main(supervisor: SupervisorLink) -> None:
    setup = supervisor.wait_for_order().setup
    # Not uvloop.run: its clean-up would wait for every task that a stuck client keeps alive.
    uvloop.new_event_loop().run_until_complete(_run(supervisor, setup))


async def _run(supervisor: SupervisorLink, setup: Setup) -> None:
    router = _RouterProcess(supervisor, setup)
    await router.start()
    await router.serve_until_drained()


class _RouterProcess:
    def __init__(self, supervisor: SupervisorLink, setup: Setup) -> None:
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._callback_failure: asyncio.Future[None] = self._loop.create_future()
        self._loop.set_exception_handler(self._on_unhandled_error)

        config = Config.model_validate_json(setup.config_json)
        link_factory = partial(ZmqLink, secret=setup.link_secret)
        self._service = InferenceService(config, setup.router, supervisor.progress, supervisor.report, link_factory)
        self._service.tracing.send_to(config.log.otlp_endpoint)
        self._certificate = Certificate(config.server) if config.server.tls_cert else None
        self._grpc = GrpcServer(self._service, setup.grpc_address, self._certificate, setup.router.max_grpc_connections)
        self._http = HttpServer(self._service, socket.socket(fileno=Descriptor.SOCKET), setup.router, self._certificate)
        self._is_serving = False

    async def start(self) -> None:
        """Clients of a restarted router must find it ready, so neither server starts before the first view."""
        self._supervisor.progress.enter(Phase.WAITING)
        while not self._service.view.status.launcher_pid:
            self._handle_order(self._supervisor.wait_for_order())
        self._is_serving = True
        gc.freeze()  # what was loaded so far stays for good, and collections should not spend time on it
        await self._service.wait_for_links()
        await self._http.start(self._supervisor.progress)
        self._service.has_taken_over = True
        await self._grpc.start()
        if not self._waits_for_its_model:
            self._report_ready()
        self._loop.add_reader(self._supervisor.channel.socket, self._handle_pending_orders)
        self._handle_pending_orders()

    async def serve_until_drained(self) -> None:
        endings: list[asyncio.Future[Any]] = [
            asyncio.create_task(self._service.drained.wait()),
            asyncio.create_task(self._tick_forever()),
            asyncio.create_task(self._sweep_forever()),
            self._callback_failure,
        ]
        ended, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for ending in ended:
            ending.result()  # raises if it failed

        stopping = [asyncio.create_task(self._http.stop()), asyncio.create_task(self._grpc.stop(_EXIT_GRACE_SECONDS))]
        await asyncio.wait(stopping, timeout=_EXIT_GRACE_SECONDS)
        self._service.tracing.close(_EXIT_GRACE_SECONDS)

    def _handle_pending_orders(self) -> None:
        for order in list(self._supervisor.orders()):
            self._handle_order(order)
        self._grpc.publish_health()

    def _handle_order(self, order: Order) -> None:
        if order.HasField("setup"):
            self._reconfigure(Config.model_validate_json(order.setup.config_json))
        elif order.HasField("plan"):
            self._load_model(order.plan)
        else:
            self._follow(order.view)

    def _reconfigure(self, config: Config) -> None:
        self._service.configure(config)
        if not self._certificate:
            return
        try:
            self._certificate.renew(config.server)
        except StartError as error:  # the files changed again after the reload had checked them
            log.error("the old certificate stays", extra={"reason": str(error)})

    @property
    def _waits_for_its_model(self) -> bool:
        """A router that can do nothing without its one model is not ready until it has that."""
        config = self._service.config
        return config.is_plain and bool(config.models) and not self._service.gate.models

    def _load_model(self, plan: Plan) -> None:
        if not self._is_serving:
            self._add_model(plan.generation, partial(ServedModel, plan))
        elif self._waits_for_its_model:
            self._service.gate.add(ServedModel(plan))
            gc.freeze()
            self._report_ready()
        else:  # streams are running, and a large tokenizer would hold them up
            loading = self._loop.run_in_executor(None, ServedModel, plan)
            loading.add_done_callback(lambda _: self._add_model(plan.generation, loading.result))

    def _add_model(self, generation: int, load: Callable[[], ServedModel]) -> None:
        """A reload's model that cannot be loaded, or one of several, fails alone."""
        gate = self._service.gate
        try:
            gate.add(load())
        except Exception as error:
            if self._waits_for_its_model:
                raise
            gate.unloadable[generation] = f"the router cannot load the tokenizer or the template: {error}"
        self._service.report_use()

    def _follow(self, view: View) -> None:
        names = {model.name for model in self._service.gate.models.values()}
        self._service.update(view)
        if names - {model.name for model in self._service.gate.models.values()}:
            give_back_memory()

    def _report_ready(self) -> None:
        self._supervisor.progress.enter(Phase.SERVING)
        self._supervisor.report(Report(ready=True))

    def _on_unhandled_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An error in a callback may have lost a token, so its client would wait for ever. Better to be replaced."""
        is_in_callback = context["message"].startswith("Exception in callback")
        if is_in_callback and not self._callback_failure.done():
            self._callback_failure.set_exception(context["exception"])
        else:
            loop.default_exception_handler(context)

    async def _tick_forever(self) -> None:
        while True:
            self._supervisor.progress.advance()  # the event loop is the working thread, so its turning is progress
            self._service.report_use()
            self._http.tick()
            self._supervisor.flush()
            self._grpc.publish_health()  # a link comes and goes without an order
            await asyncio.sleep(IDLE_TICK)

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._service.sweep(_SWEEP_SECONDS)
            self._http.sweep()
