"""The generations that the router has loaded, their dispatchers, and which of them a new request gets."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from launcher.config import Config
from launcher.router.metrics import Metrics
from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.requests.served_model import Generation
from shard_proto.v1.control_pb2 import Report, RouterGenerations, View


class Fleet:
    def __init__(
        self, metrics: Metrics, report: Callable[[Report], None], config: Callable[[], Config], link_secret: bytes
    ) -> None:
        self._new_dispatcher, self._report = partial(Dispatcher, config, link_secret, metrics, report), report
        self._view, self._reported = View(), RouterGenerations()
        self.loaded: dict[int, Generation] = {}
        self._dispatchers: dict[int, Dispatcher] = {}
        self._users: Counter[int] = Counter()
        self._waiting = 0
        self._changed = asyncio.Event()
        metrics.held.set_function(lambda: self._waiting + sum(each.held for each in self._dispatchers.values()))

    @property
    def can_generate(self) -> bool:
        number = self._view.status.generation
        return number in self._dispatchers and self._dispatchers[number].can_generate

    def add(self, generation: Generation) -> None:
        self.loaded[generation.number] = generation
        self._dispatchers[generation.number] = self._new_dispatcher()
        self.update(self._view)

    def update(self, view: View) -> None:
        self._view = view
        for number, dispatcher in list(self._dispatchers.items()):
            dispatcher.update([each for each in view.routes if each.replica.generation == number], view.status.detail)
            # A plan comes before the first view that lists it.
            if number <= view.latest_generation and number not in (*view.generations, view.status.generation):
                del self.loaded[number], self._dispatchers[number]
        self._changed.set()
        self._changed = asyncio.Event()
        self.tell_supervisor()

    @asynccontextmanager
    async def admitted(self, patience: float) -> AsyncIterator[tuple[Generation, Dispatcher] | None]:
        """The generation for a request, kept alive inside the block and by its jobs. None if none comes in time."""
        self._waiting += 1
        try:
            async with asyncio.timeout(patience):
                while not self._open and not self._view.abort_reason:
                    await self._changed.wait()
        except TimeoutError:
            pass
        finally:
            self._waiting -= 1
        if not self._open:
            yield None
            return
        self._users[number := self._view.intake.generation] += 1
        try:
            yield self.loaded[number], self._dispatchers[number]
        finally:
            self._users -= Counter([number])

    @property
    def _open(self) -> bool:
        number = self._view.intake.generation
        return number in self.loaded and number in self._view.generations

    def tell_supervisor(self) -> None:
        intake = self._view.intake
        busy = (number for number, each in self._dispatchers.items() if number != intake.generation and each.busy)
        in_use = sorted({*self._users, *busy, intake.generation})
        if (
            router_generations := RouterGenerations(serial=intake.serial, loaded=self.loaded, in_use=in_use)
        ) != self._reported:
            self._reported = router_generations
            self._report(Report(router_generations=router_generations))
