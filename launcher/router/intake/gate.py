"""Lets calls in to their destinations, and tells the supervisor what is in use.

The supervisor decides the intake. It ends a generation or a worker only once the router, following the latest intake,
reports that it is not in use. It loads what the router reports to be awaited.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from launcher.router.intake.directory import Directory
from launcher.router.intake.visit import Visit
from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.control_pb2 import Destination, Report, RouterGenerations, View


class Gate:
    def __init__(self, report: Callable[[Report], None]) -> None:
        self.directory = Directory()
        self.models: dict[int, ServedModel] = {}  # by generation
        self.unloadable: dict[int, str] = {}  # by generation, why
        self.visits: set[Visit] = set()
        self.places: Counter[str] = Counter()  # by destination, those that are taken in its queue
        self.reported = RouterGenerations()
        self.answering_pids: dict[str, int] = {}  # by worker, its latest process that has answered a request
        self._let_in: Counter[str] = Counter()
        self._report = report
        self._view = View()
        self._view_changed = asyncio.Event()  # set once and then replaced, so that nobody has to clear it

    def add(self, model: ServedModel) -> None:
        self.models[model.generation] = model
        self.update(self._view)

    def update(self, view: View) -> None:
        if view.intake.serial != self._view.intake.serial:
            self.directory = Directory(view.intake.destinations)
        self._view = view
        self.models = {number: model for number, model in self.models.items() if not self.has_ended(number)}
        self.unloadable = {number: why for number, why in self.unloadable.items() if not self.has_ended(number)}
        self._view_changed.set()
        self._view_changed = asyncio.Event()

    def has_ended(self, generation: int) -> bool:
        # A plan comes before the first view that lists its generation.
        return generation <= self._view.latest_generation and generation not in self._view.generations

    def open_model(self, destination: Destination) -> ServedModel | None:
        """The one that its new requests get, unless they must wait."""
        return self.models.get(destination.generation) if destination.is_open else None

    def is_open(self, destination: Destination) -> bool:
        return destination.is_open if destination.url else self.open_model(destination) is not None

    async def next_view(self) -> None:
        """Also returns when a model has been added."""
        await self._view_changed.wait()

    @contextmanager
    def holding(self, visit: Visit) -> Iterator[None]:
        """A call takes one place from its arrival on, so that the queue's limit also bounds those that wait."""
        self.visits.add(visit)
        self.places[visit.name] += visit.places
        try:
            yield
        finally:
            self.places[visit.name] -= visit.places
            self.visits.remove(visit)

    def resize(self, visit: Visit, places: int) -> None:
        self.places[visit.name] += places - visit.places
        visit.places = places

    def rename(self, visit: Visit, name: str) -> None:
        self.places[visit.name] -= visit.places
        self.places[name] += visit.places
        visit.name = name

    def let_in(self, visit: Visit, generation: int) -> None:
        visit.is_inside = True
        visit.generation = generation
        self._let_in[visit.name] += 1

    def report_to_supervisor(self, answering: Iterable[ServedModel]) -> None:
        """Says what is loaded and in use, if that has changed. `answering` are the models that have live jobs."""
        inside = {(visit.name, visit.generation) for visit in self.visits if visit.is_inside}
        inside |= {(model.name, model.generation) for model in answering}
        open_generations = {each.generation for each in self.directory.all if each.is_open}
        report = RouterGenerations(
            serial=self._view.intake.serial,
            loaded=list(self.models),
            in_use=sorted((open_generations | {generation for _, generation in inside}) - {0}),
            unloadable=self.unloadable,
            busy=sorted({name for name, _ in inside}),
            awaited=sorted({visit.name for visit in self.visits if visit.is_waiting}),
            visits=self._let_in,
            answering_pids=self.answering_pids,
        )
        if report != self.reported:
            self.reported = report
            self._report(Report(router_generations=report))
