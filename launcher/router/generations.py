"""The generations that the router has loaded, and which of them a new request gets.

The supervisor decides the intake. It ends an old generation only once the router, following the latest intake, reports
that the generation is not in use.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.control_pb2 import Report, RouterGenerations, View


class LoadedGenerations:
    def __init__(self, report: Callable[[Report], None]) -> None:
        self.models: dict[int, ServedModel] = {}  # by number
        self.unloadable: dict[int, str] = {}  # by number, why
        self._report = report
        self._view = View()
        self._last_report = RouterGenerations()
        # The generation of each call that has been given one and is being prepared.
        self._preparing: list[int] = []
        self.waiting_for_intake = 0
        self._view_changed = asyncio.Event()  # set once and then replaced, so that nobody has to clear it

    @property
    def current(self) -> ServedModel | None:
        """The one that /status describes."""
        return self.models.get(self._view.status.generation)

    @property
    def open(self) -> ServedModel | None:
        """The one that new requests get, unless they must wait."""
        number = self._view.intake.generation
        return self.models.get(number) if number in self._view.generations else None

    def add(self, model: ServedModel) -> None:
        self.models[model.generation] = model
        self.update(self._view)

    def update(self, view: View) -> None:
        self._view = view
        self.models = {number: model for number, model in self.models.items() if not self._has_ended(number)}
        self.unloadable = {number: why for number, why in self.unloadable.items() if not self._has_ended(number)}
        self._view_changed.set()
        self._view_changed = asyncio.Event()

    def _has_ended(self, number: int) -> bool:
        view = self._view
        if number > view.latest_generation:
            return False  # a plan comes before the first view that lists its generation
        return number not in view.generations and number != view.status.generation

    @asynccontextmanager
    async def intake(self, max_wait: float) -> AsyncIterator[ServedModel | None]:
        """Gives the model for a new request, or None if the intake does not open within `max_wait` seconds.

        Its generation counts as in use inside the block.
        """
        if self.open is None:
            await self._wait_for_intake(max_wait)
        model = self.open
        if model is None:
            yield None
            return
        self._preparing.append(model.generation)
        try:
            yield model
        finally:
            self._preparing.remove(model.generation)

    async def _wait_for_intake(self, max_wait: float) -> None:
        self.waiting_for_intake += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(max_wait):
                    while self.open is None and not self._view.abort_reason:
                        await self._view_changed.wait()
        finally:
            self.waiting_for_intake -= 1

    def report_to_supervisor(self, answering: Iterable[int]) -> None:
        """Says which generations are loaded and in use, if that has changed. `answering` are those with live jobs."""
        intake = self._view.intake
        report = RouterGenerations(
            serial=intake.serial,
            loaded=list(self.models),
            in_use=sorted({intake.generation, *self._preparing, *answering}),
            unloadable=self.unloadable,
        )
        if report != self._last_report:
            self._last_report = report
            self._report(Report(router_generations=report))
