"""The generations that the router has loaded, and which of them a new request gets.

The supervisor decides the intake. It ends an old generation only once the router, following the latest intake, reports
that the generation is not in use.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from launcher.router.replicas.dispatcher import Dispatcher
from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.control_pb2 import Report, RouterGenerations, View


@dataclass(frozen=True)
class LoadedGeneration:
    model: ServedModel
    dispatcher: Dispatcher


class LoadedGenerations:
    def __init__(self, new_dispatcher: Callable[[], Dispatcher], report: Callable[[Report], None]) -> None:
        self._new_dispatcher = new_dispatcher
        self._report = report
        self._view = View()
        self._last_report = RouterGenerations()
        self._loaded: dict[int, LoadedGeneration] = {}  # by number
        # The generation of each call that has been given one and has yet to submit its jobs. No dispatcher knows of
        # such a call, but its generation is in use.
        self._preparing: list[int] = []
        self._waiting_for_intake = 0
        self._view_changed = asyncio.Event()  # set once and then replaced, so that nobody has to clear it

    @property
    def is_empty(self) -> bool:
        return not self._loaded

    @property
    def current(self) -> LoadedGeneration | None:
        """The one that /status describes."""
        return self._loaded.get(self._view.status.generation)

    @property
    def can_generate(self) -> bool:
        current = self.current
        return current is not None and current.dispatcher.can_generate

    def count_held(self) -> int:
        """How many wait in the router, for the intake to open or for a replica."""
        return self._waiting_for_intake + sum(each.dispatcher.held_count for each in self._loaded.values())

    def add(self, model: ServedModel) -> None:
        self._loaded[model.generation] = LoadedGeneration(model, self._new_dispatcher())
        self.update(self._view)

    def update(self, view: View) -> None:
        self._view = view
        for number, generation in list(self._loaded.items()):
            routes = [route for route in view.routes if route.replica.generation == number]
            generation.dispatcher.update_routes(routes, why_down=view.status.detail)
            if self._has_ended(number):
                del self._loaded[number]
        self._view_changed.set()
        self._view_changed = asyncio.Event()
        self.report_to_supervisor()

    def _has_ended(self, number: int) -> bool:
        view = self._view
        if number > view.latest_generation:
            return False  # a plan comes before the first view that lists its generation
        return number not in view.generations and number != view.status.generation

    @asynccontextmanager
    async def intake(self, max_wait: float) -> AsyncIterator[LoadedGeneration | None]:
        """Gives the generation for a new request, or None if the intake does not open within `max_wait` seconds.

        The generation counts as in use inside the block, and after it for as long as it has unfinished jobs.
        """
        await self._wait_for_intake(max_wait)
        if not self._is_intake_open:
            yield None
            return
        number = self._view.intake.generation
        self._preparing.append(number)
        try:
            yield self._loaded[number]
        finally:
            self._preparing.remove(number)

    async def _wait_for_intake(self, max_wait: float) -> None:
        self._waiting_for_intake += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(max_wait):
                    while not self._is_intake_open and not self._view.abort_reason:
                        await self._view_changed.wait()
        finally:
            self._waiting_for_intake -= 1

    @property
    def _is_intake_open(self) -> bool:
        number = self._view.intake.generation
        return number in self._loaded and number in self._view.generations

    def report_to_supervisor(self) -> None:
        """Says which generations are loaded and in use, if that has changed."""
        intake = self._view.intake
        in_use = {intake.generation, *self._preparing}
        for number, generation in self._loaded.items():
            if number not in in_use and generation.dispatcher.has_unfinished_jobs:
                in_use.add(number)
        report = RouterGenerations(serial=intake.serial, loaded=list(self._loaded), in_use=sorted(in_use))
        if report != self._last_report:
            self._last_report = report
            self._report(Report(router_generations=report))
