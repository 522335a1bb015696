"""The router's process: starts the servers, follows the supervisor's orders, and leaves after a drain."""

import asyncio
import gc
import logging
import socket
from typing import Any

import uvloop

from launcher.config import Config
from launcher.errors import StartError
from launcher.router.api.grpc import GrpcServer
from launcher.router.api.http import HttpServer
from launcher.router.api.security import Certificate
from launcher.router.requests.served_model import Generation
from launcher.router.service import Service
from shard_proto.boot import Descriptor
from shard_proto.child import SupervisorLink
from shard_proto.progress import IDLE_TICK, Phase
from shard_proto.v1.control_pb2 import Order, Plan, Report

log = logging.getLogger(__name__)
_KEEP_ALIVE = 2.0
_GOODBYE = 2.0  # for finished responses to leave


def main(supervisor: SupervisorLink) -> None:
    # Not uvloop.run: its clean-up would wait for every task that a stuck client keeps alive.
    uvloop.new_event_loop().run_until_complete(_Router(supervisor).run())


class _Router:
    def __init__(self, supervisor: SupervisorLink) -> None:
        self._supervisor = supervisor
        self._setup = supervisor.wait_for_order().setup

    async def run(self) -> None:
        loop, supervisor = asyncio.get_running_loop(), self._supervisor
        self._failure: asyncio.Future[None] = loop.create_future()
        loop.set_exception_handler(self._on_stray_error)
        config = Config.model_validate_json(self._setup.config_json)
        self._service = Service(config, supervisor.progress, supervisor.report, self._setup.link_secret)
        self._service.tracing.send_to(config.log.otlp_endpoint)
        self._certificate = Certificate(config.server) if config.server.tls_cert else None
        self._grpc = GrpcServer(self._service, self._setup.grpc_address, self._certificate)
        http = HttpServer(self._service, socket.socket(fileno=Descriptor.LISTENER), self._certificate)
        await self._grpc.start()
        supervisor.progress.enter(Phase.WAITING)
        while not self._service.view.status.launcher_pid:  # clients in a restarted router's backlog must find it ready
            self._obey(supervisor.wait_for_order())
        self._obey()
        if not config.model.id:
            self._become_ready()
        loop.add_reader(supervisor.channel.socket, self._obey)
        serving = asyncio.create_task(http.run_until_stopped())
        gc.freeze()
        tasks: list[asyncio.Future[Any]] = [
            asyncio.create_task(each) for each in (self._service.drained.wait(), self._tick(), self._keep_alive())
        ]
        done, _ = await asyncio.wait([*tasks, serving, self._failure], return_when=asyncio.FIRST_COMPLETED)
        for each in done:
            each.result()
        http.should_exit = True
        await asyncio.wait([serving, asyncio.create_task(self._grpc.stop(_GOODBYE))], timeout=_GOODBYE)
        self._service.tracing.close(_GOODBYE)

    def _obey(self, *first: Order) -> None:
        for order in (*first, *self._supervisor.orders()):
            if order.HasField("setup"):
                self._reconfigure(Config.model_validate_json(order.setup.config_json))
            elif order.HasField("plan"):
                self._load(order.plan)
            else:
                self._service.update(order.view)
        self._grpc.publish_health()

    def _load(self, plan: Plan) -> None:
        def finish(loading: asyncio.Future[Generation]) -> None:
            if plan.generation in self._service.view.generations or not loading.exception():  # or it was abandoned
                self._service.fleet.add(loading.result())

        if self._service.fleet.loaded:  # streams are running
            asyncio.get_running_loop().run_in_executor(None, Generation, plan).add_done_callback(finish)
            return
        self._service.fleet.add(Generation(plan))
        self._become_ready()

    def _become_ready(self) -> None:
        self._supervisor.progress.enter(Phase.SERVING)
        self._supervisor.report(Report(ready=True))

    def _reconfigure(self, config: Config) -> None:
        self._service.config = config
        self._service.tracing.send_to(config.log.otlp_endpoint)
        try:
            if self._certificate:
                self._certificate.renew(config.server)
        except StartError as error:  # the files changed again after the reload had checked them
            log.error("the old certificate stays", extra={"reason": str(error)})

    def _on_stray_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An error in a callback may have lost a token, so its client would wait for ever. Better to be replaced."""
        in_callback = context["message"].startswith("Exception in callback")
        if in_callback and not self._failure.done():
            self._failure.set_exception(context["exception"])
        else:
            loop.default_exception_handler(context)

    async def _tick(self) -> None:
        while True:  # the event loop is the router's working thread, so its turning is progress
            self._supervisor.progress.advance()
            self._service.fleet.tell_supervisor()
            self._supervisor.flush()
            self._grpc.publish_health()  # a link comes and goes without an order
            await asyncio.sleep(IDLE_TICK)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE)
            self._service.nudge_quiet_streams(_KEEP_ALIVE)
