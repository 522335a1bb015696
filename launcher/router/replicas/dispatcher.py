"""Places requests on replicas, and places them again when a replica is lost.

Every token carries (request, attempt, position). One from an earlier attempt is dropped and a gap starts a new
attempt, so none is ever lost or repeated.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from launcher.config import Config
from launcher.router.metrics import Metrics
from launcher.router.replicas.affinity import SeenPrefixes
from launcher.router.replicas.link import Credentials, Link, Listener, RemoteLink
from launcher.router.replicas.quarantine import Suspicions
from launcher.router.requests.errors import Kind, RequestError
from launcher.router.requests.job import Job
from shard_proto.v1.control_pb2 import Blame, ReplicaId, Report, Route
from shard_proto.v1.engine_pb2 import Command, StepOutput, Token

log = logging.getLogger(__name__)
_TOKENS_WORTH_A_REQUEST = 256  # a replica may have one more request than another for each such run of cached tokens


@dataclass
class _Replica:
    id: ReplicaId
    address: tuple[str, bytes]
    seen: SeenPrefixes
    link: Link = field(init=False)
    jobs: dict[int, Job] = field(default_factory=dict)
    leaving: set[int] = field(default_factory=set)  # fingerprints cancelled since its last step, which they may hang
    isolating: int | None = None  # the fingerprint of the suspect that has it to itself
    finished_one: bool = False

    @property
    def index(self) -> int:
        return self.id.index


class Dispatcher:
    """Of one generation."""

    def __init__(
        self, config: Callable[[], Config], link_secret: bytes, metrics: Metrics, report: Callable[[Report], None]
    ) -> None:
        self._config, self._link_secret, self._metrics, self._report = config, link_secret, metrics, report
        self._known: dict[int, _Replica] = {}
        self._replicas: dict[int, _Replica] = {}  # those whose link is up
        self._held: dict[int, Job] = {}
        self._deadlines: dict[int, asyncio.TimerHandle] = {}
        self._suspicions = Suspicions()
        self._lost_at: dict[int, float] = {}
        self._why_down = ""

    @property
    def can_generate(self) -> bool:
        return bool(self._replicas)

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def busy(self) -> bool:
        """A job that is over needs no replica, however slowly its client reads."""
        places = (self._held, *(replica.jobs for replica in self._replicas.values()))
        return any(not job.over for jobs in places for job in jobs.values())

    def submit(self, job: Job) -> None:
        self._held[job.number] = job
        self._place()

    def withdraw(self, job: Job) -> None:
        """Forgets a job, wherever it is, and frees what it holds in a shard."""
        self._held.pop(job.number, None)
        self._stop_waiting(job)
        for replica in self._replicas.values():
            if replica.jobs.pop(job.number, None):
                replica.link.send(Command(cancel=job.number))
                replica.leaving.add(job.fingerprint)

    def update(self, routes: Iterable[Route], why_down: str) -> None:
        self._why_down = why_down
        wanted = {route.replica.index: route for route in routes}
        for index, known in list(self._known.items()):
            if ((route := wanted.get(index, Route())).endpoint, route.key) != known.address:
                self._known.pop(index).link.close()
                self._lose(known, suspected=route.requests_suspected)
        for index, route in wanted.items():
            if route.endpoint and index not in self._known:
                self._link_to(route)
        self._place()

    def _link_to(self, route: Route) -> None:
        replica = _Replica(route.replica, (route.endpoint, route.key), SeenPrefixes(route.prefix_tokens))

        def on_up() -> None:
            self._replicas[replica.index] = replica
            if lost_at := self._lost_at.pop(replica.index, None):
                self._metrics.recovery.observe(time.monotonic() - lost_at)
            asyncio.get_running_loop().call_soon(self._place)

        def on_down() -> None:
            self._lose(replica, suspected=False)
            self._place()

        listener = Listener(
            partial(self._receive, replica), on_up, on_down, partial(self._report, Report(unreachable=route.replica))
        )
        credentials = Credentials(self._link_secret, self._config().cluster.node_timeout)
        replica.link = RemoteLink(route, listener, credentials) if route.key else Link(route, listener)
        self._known[replica.index] = replica
        replica.link.open()

    def _lose(self, replica: _Replica, *, suspected: bool) -> None:
        if not self._replicas.pop(replica.index, None):
            return
        self._lost_at[replica.index] = time.monotonic()
        self._metrics.forget(replica.id)
        on_board = {job.fingerprint for job in replica.jobs.values()} | replica.leaving
        guilty = {each: self._charge(each, replica) for each in on_board} if suspected else {}
        for job in replica.jobs.values():
            if crashes := guilty.get(job.fingerprint):
                message = f"this request crashed {crashes} shards, the last two while running alone; do not resend it"
                job.fail(RequestError(Kind.FAILED, message))
            else:
                self._held[job.number] = job
                self._metrics.migrated.inc()
        if resumed := sum(not job.over for job in replica.jobs.values()):
            log.info("requests will resume", extra={"replica": replica.index, "count": resumed})
        replica.jobs, replica.leaving, replica.isolating = {}, set(), None

    def _charge(self, fingerprint: int, replica: _Replica) -> int:
        """How many crashes the request is convicted of, if it is."""
        crashed = self._suspicions.note_crash(fingerprint, replica.index, alone=replica.isolating == fingerprint)
        if crashed:
            ids = [ReplicaId(generation=replica.id.generation, index=index) for index in crashed]
            self._report(Report(blame=Blame(replicas=ids)))
        return len(crashed)

    def _place(self) -> None:
        for job in sorted(self._held.values(), key=lambda job: (not self._is_suspect(job), job.number)):
            if not self._replicas:
                self._start_waiting(job)
                continue
            self._stop_waiting(job)
            free = [replica for replica in self._replicas.values() if replica.isolating is None]
            # Suspects take turns on one replica, and the others serve on.
            if not free or (self._is_suspect(job) and len(free) < len(self._replicas)):
                continue
            replica = min(free, key=lambda each: len(each.jobs) * _TOKENS_WORTH_A_REQUEST - each.seen.match(job.prompt))
            replica.seen.add(job.prompt)
            evicted = self._isolate(replica, job) if self._is_suspect(job) else False
            replica.jobs[job.number] = self._held.pop(job.number)
            replica.link.send(Command(submit=job.next_attempt()))
            if evicted:
                self._place()
                return

    def _is_suspect(self, job: Job) -> bool:
        return self._suspicions.must_run_alone(job.fingerprint)

    def _isolate(self, replica: _Replica, suspect: Job) -> bool:
        """Empties a replica for a suspect. Returns whether that displaced anyone."""
        displaced, replica.jobs, replica.isolating = replica.jobs, {}, suspect.fingerprint
        for number in displaced:
            replica.link.send(Command(cancel=number))
        self._held |= displaced
        return bool(displaced)

    def _start_waiting(self, job: Job) -> None:
        patience = self._config().supervisor.recovery_timeout

        def give_up() -> None:
            self.withdraw(job)
            message = f"no replica returned within supervisor.recovery_timeout ({patience:g} s)"
            job.fail(RequestError(Kind.UNAVAILABLE, f"{message}: {self._why_down}"))

        if job.number not in self._deadlines:
            self._deadlines[job.number] = asyncio.get_running_loop().call_later(patience, give_up)

    def _stop_waiting(self, job: Job) -> None:
        if deadline := self._deadlines.pop(job.number, None):
            deadline.cancel()

    def _receive(self, replica: _Replica, output: StepOutput) -> None:
        self._metrics.observe_step(replica.id, output)
        replica.leaving.clear()
        moved = set()
        for token in output.tokens:
            job = replica.jobs.get(token.request)
            if job is None or job.over or token.attempt != job.attempt:
                continue
            if token.position == len(job.generated):
                self._deliver(job, token)
                moved.add(job)
            elif token.position > len(job.generated):
                replica.link.send(Command(submit=job.next_attempt()))
        cleared = {job.fingerprint for job in moved if self._suspicions.note_step(job.fingerprint, finished=job.over)}
        for job in moved:
            if job.over:
                self._finish(replica, job)
        if replica.isolating is not None and (replica.isolating in cleared or not replica.jobs):
            replica.isolating = None
            self._place()

    def _deliver(self, job: Job, token: Token) -> None:
        if token.error:
            job.fail(RequestError(Kind.INVALID if token.error_is_the_requests else Kind.FAILED, token.error))
        else:
            self._metrics.observe_token(job)
            job.accept(token)

    def _finish(self, replica: _Replica, job: Job) -> None:
        del replica.jobs[job.number]
        replica.link.send(Command(cancel=job.number))  # after a stop string, the shard does not know
        replica.seen.add(job.prompt + job.generated)
        if not replica.finished_one:
            replica.finished_one = True
            self._report(Report(request_finished=replica.id))
