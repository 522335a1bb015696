"""The process that does the costly part of taking a request in, in forks of itself. See launcher/router/helpers/."""

import secrets
import socket
from collections.abc import Sequence

from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from shard_proto.local_sockets import socket_name
from shard_proto.v1.control_pb2 import Models, Order, Plan

_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",  # a fork would wait for ever for its parent's threads
    "RUST_BACKTRACE": "0",  # printing one takes memory, and deadlocks in a fork that has run out of it
}


class HelperUnit(Unit):
    """Its socket listens here and outlives it, so while it is being replaced the router only waits."""

    role = "helper"
    gives_up = False  # small requests are served without it

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.address = socket_name(secrets.token_hex(), "helper")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen()
        self._sent_generations: list[int] | None = None

    def inform(self, plans: Sequence[Plan]) -> None:
        generations = sorted(plan.generation for plan in plans)
        if generations == self._sent_generations:
            return
        for child in self.children:
            self._sent_generations = generations
            child.send(Order(models=Models(plans=plans)))

    def poll(self, *, may_start: bool = True) -> None:
        super().poll(may_start=may_start)
        if self.ready:
            self.tell_policy(restart_policy.FinishedRequest())  # requests run in its forks, and cannot end it

    def _launch(self) -> None:
        self._sent_generations = None
        entry = "launcher.router.helpers.main:main"
        self.children.append(
            self.host.children.start(self.role, entry, _ENVIRONMENT, own_socket=self._listener.fileno())
        )
