"""Places one generation's jobs on its replicas, and places them again when a replica is lost.

A job is submitted again, as a new attempt that goes on from its journal, in exactly three cases:

- Its replica was lost, and the job is not blamed for that. It is held until a replica is free.
- A suspect needs its replica to itself. It is held likewise.
- One of its tokens went missing. It is sent at once to the same replica.

Every token carries its request, attempt and position. A job takes only the token of its latest attempt at the end of
its journal, so no token is ever lost or repeated.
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
from launcher.router.replicas.link import Link, LinkCallbacks, LinkFactory
from launcher.router.replicas.quarantine import Quarantine
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.job import Job
from shard_proto.v1.control_pb2 import Blame, ReplicaId, Report, Route
from shard_proto.v1.engine_pb2 import Command, StepOutput, Token

log = logging.getLogger(__name__)
# In choosing a replica, so many cached tokens of the prompt make up for one more running request.
_TOKENS_WORTH_A_REQUEST = 256


@dataclass
class _LinkedReplica:
    """What the dispatcher knows about one start of a replica. A restarted replica gets a new one."""

    id: ReplicaId
    endpoint: str
    key: bytes
    seen_prefixes: SeenPrefixes
    link: Link = field(init=False)
    # By number, the jobs whose latest attempt was sent here. It is empty while the link is down.
    jobs: dict[int, Job] = field(default_factory=dict)
    # The fingerprints of jobs withdrawn since the replica's last step. One of them may be what hangs the next step.
    just_withdrawn: set[int] = field(default_factory=set)
    # The fingerprint of the suspect that runs alone here. While it is set, no other job is placed here.
    isolated_suspect: int | None = None
    has_finished_a_job: bool = False

    @property
    def index(self) -> int:
        return self.id.index

    def is_at(self, route: Route) -> bool:
        return route.endpoint == self.endpoint and route.key == self.key

    def cost_of(self, job: Job) -> int:
        """The job goes to the replica for which this is lowest."""
        return len(self.jobs) * _TOKENS_WORTH_A_REQUEST - self.seen_prefixes.match(job.prompt)

    def submit(self, job: Job) -> None:
        self.jobs[job.number] = job
        self.link.send(Command(submit=job.next_attempt()))

    def cancel(self, job: Job) -> None:
        del self.jobs[job.number]
        self.link.send(Command(cancel=job.number))


class Dispatcher:
    def __init__(
        self, config: Callable[[], Config], new_link: LinkFactory, metrics: Metrics, report: Callable[[Report], None]
    ) -> None:
        self._config = config
        self._new_link = new_link
        self._metrics = metrics
        self._report = report
        self._quarantine = Quarantine()

        # By index, every replica that the supervisor gives an endpoint for. Each has an open link.
        self._linked: dict[int, _LinkedReplica] = {}
        # Those of `_linked` whose link is up. Only they have jobs.
        self._up: dict[int, _LinkedReplica] = {}
        self._lost_at: dict[int, float] = {}  # by index, until the replica is up again
        self._why_down = ""

        # By number, the jobs that wait for a replica. Until it is over or withdrawn, a job is in exactly one place:
        # here, or in the `jobs` of one replica.
        self._held: dict[int, Job] = {}
        # By number, when to give up on a held job. The timers run only while no replica is up, since a job that
        # waits behind a suspect is sure to get its turn.
        self._recovery_timers: dict[int, asyncio.TimerHandle] = {}

    @property
    def can_generate(self) -> bool:
        return bool(self._up)

    @property
    def held_count(self) -> int:
        return len(self._held)

    @property
    def has_unfinished_jobs(self) -> bool:
        """A job that is over needs no replica, however slowly its client reads."""
        places = [self._held, *(replica.jobs for replica in self._up.values())]
        return any(not job.over for jobs in places for job in jobs.values())

    def submit(self, job: Job) -> None:
        """The caller must withdraw the job in the end, however it went."""
        self._held[job.number] = job
        self._place_held_jobs()

    def withdraw(self, job: Job) -> None:
        """Forgets a job, wherever it is, and frees what it holds in a shard."""
        self._held.pop(job.number, None)
        self._stop_recovery_timer(job)
        for replica in self._up.values():
            if job.number in replica.jobs:
                replica.cancel(job)
                replica.just_withdrawn.add(job.fingerprint)

    # Replicas come and go.

    def update_routes(self, routes: Iterable[Route], why_down: str) -> None:
        """Follows the supervisor's list of replicas. `why_down` is what a job is told if it waits in vain."""
        self._why_down = why_down
        route_by_index = {route.replica.index: route for route in routes}
        for index, replica in list(self._linked.items()):
            route = route_by_index.get(index, Route())
            if not replica.is_at(route):
                del self._linked[index]
                replica.link.close()
                self._lose(replica, requests_suspected=route.requests_suspected)
        for index, route in route_by_index.items():
            if route.endpoint and index not in self._linked:
                self._link_to(route)
        self._place_held_jobs()

    def _link_to(self, route: Route) -> None:
        replica = _LinkedReplica(route.replica, route.endpoint, route.key, SeenPrefixes(route.prefix_tokens))
        callbacks = LinkCallbacks(
            on_output=partial(self._on_output, replica),
            on_up=partial(self._on_link_up, replica),
            on_down=partial(self._on_link_down, replica),
            on_unreachable=partial(self._report, Report(unreachable=route.replica)),
        )
        replica.link = self._new_link(route, callbacks, self._config().cluster.node_timeout)
        self._linked[replica.index] = replica
        replica.link.open()

    def _on_link_up(self, replica: _LinkedReplica) -> None:
        self._up[replica.index] = replica
        if lost_at := self._lost_at.pop(replica.index, None):
            self._metrics.recovery.observe(time.monotonic() - lost_at)
        # Not at once: `update_routes` may have more replicas to link to, which should get their share.
        asyncio.get_running_loop().call_soon(self._place_held_jobs)

    def _on_link_down(self, replica: _LinkedReplica) -> None:
        self._lose(replica, requests_suspected=False)
        self._place_held_jobs()

    def _lose(self, replica: _LinkedReplica, *, requests_suspected: bool) -> None:
        """Holds the replica's jobs for another attempt, and fails those that are to blame for its crash."""
        if replica.index not in self._up:
            return
        del self._up[replica.index]
        self._lost_at[replica.index] = time.monotonic()
        self._metrics.forget_replica(replica.id)

        crashes_by_culprit = self._blame(replica) if requests_suspected else {}
        for job in replica.jobs.values():
            if crashes := crashes_by_culprit.get(job.fingerprint):
                message = f"this request crashed {crashes} shards, the last two while running alone; do not resend it"
                job.fail(RequestError(ErrorKind.FAILED, message))
            else:
                self._held[job.number] = job
                self._metrics.migrated.inc()
        if resuming := sum(not job.over for job in replica.jobs.values()):
            log.info("requests will resume", extra={"replica": replica.index, "count": resuming})

        replica.jobs = {}
        replica.just_withdrawn = set()
        replica.isolated_suspect = None

    def _blame(self, replica: _LinkedReplica) -> dict[int, int]:
        """Counts a crash against all the jobs that it had. Returns how many crashes each culprit has caused.

        The supervisor is told of those crashes, so that it does not hold them against the replicas.
        """
        present = {job.fingerprint for job in replica.jobs.values()} | replica.just_withdrawn
        crashes_by_culprit = {}
        for fingerprint in present:
            alone = replica.isolated_suspect == fingerprint
            if crashed := self._quarantine.note_crash(fingerprint, replica.index, alone=alone):
                ids = [ReplicaId(generation=replica.id.generation, index=index) for index in crashed]
                self._report(Report(blame=Blame(replicas=ids)))
                crashes_by_culprit[fingerprint] = len(crashed)
        return crashes_by_culprit

    # Jobs are placed.

    def _place_held_jobs(self) -> None:
        for job in sorted(self._held.values(), key=self._suspects_first_then_by_arrival):
            if not self._up:
                self._start_recovery_timer(job)
                continue
            self._stop_recovery_timer(job)
            replica = self._choose_replica(job)
            if replica is None:
                continue
            replica.seen_prefixes.add(job.prompt)
            displaced = self._isolate(job, replica) if self._is_suspect(job) else []
            del self._held[job.number]
            replica.submit(job)
            if displaced:
                self._place_held_jobs()  # from the start, since they are held too and may have arrived earlier
                return

    def _suspects_first_then_by_arrival(self, job: Job) -> tuple[bool, int]:
        return not self._is_suspect(job), job.number

    def _is_suspect(self, job: Job) -> bool:
        return self._quarantine.is_suspect(job.fingerprint)

    def _choose_replica(self, job: Job) -> _LinkedReplica | None:
        free = [replica for replica in self._up.values() if replica.isolated_suspect is None]
        is_any_isolated = len(free) < len(self._up)
        if is_any_isolated and self._is_suspect(job):
            return None  # suspects take turns on one replica, so that the others serve on
        return min(free, key=lambda replica: replica.cost_of(job), default=None)

    def _isolate(self, suspect: Job, replica: _LinkedReplica) -> list[Job]:
        """Empties a replica for a suspect. Returns the jobs that this displaces, which are held."""
        replica.isolated_suspect = suspect.fingerprint
        displaced = list(replica.jobs.values())
        for job in displaced:
            replica.cancel(job)
            self._held[job.number] = job
        return displaced

    def _start_recovery_timer(self, job: Job) -> None:
        if job.number in self._recovery_timers:
            return
        timeout = self._config().supervisor.recovery_timeout
        loop = asyncio.get_running_loop()
        self._recovery_timers[job.number] = loop.call_later(timeout, self._give_up, job, timeout)

    def _stop_recovery_timer(self, job: Job) -> None:
        if timer := self._recovery_timers.pop(job.number, None):
            timer.cancel()

    def _give_up(self, job: Job, timeout: float) -> None:
        self.withdraw(job)
        message = f"no replica returned within supervisor.recovery_timeout ({timeout:g} s): {self._why_down}"
        job.fail(RequestError(ErrorKind.UNAVAILABLE, message))

    # Tokens arrive.

    def _on_output(self, replica: _LinkedReplica, output: StepOutput) -> None:
        self._metrics.observe_step(replica.id, output)
        replica.just_withdrawn.clear()
        advanced = self._deliver_tokens(replica, output.tokens)

        is_suspect_cleared = False
        for job in advanced:
            is_clear = self._quarantine.note_step(job.fingerprint, finished=job.over)
            if is_clear and job.fingerprint == replica.isolated_suspect:
                is_suspect_cleared = True
            if job.over:
                self._finish(replica, job)

        if replica.isolated_suspect is not None and (is_suspect_cleared or not replica.jobs):
            replica.isolated_suspect = None
            self._place_held_jobs()

    def _deliver_tokens(self, replica: _LinkedReplica, tokens: Iterable[Token]) -> set[Job]:
        """Returns the jobs that got a token or an error."""
        advanced = set()
        for token in tokens:
            job = replica.jobs.get(token.request)
            if job is None or job.over or token.attempt != job.attempt:
                continue
            next_position = len(job.generated)
            if token.position == next_position:
                self._deliver(job, token)
                advanced.add(job)
            elif token.position > next_position:
                replica.submit(job)
        return advanced

    def _deliver(self, job: Job, token: Token) -> None:
        if token.error:
            kind = ErrorKind.INVALID if token.is_client_error else ErrorKind.FAILED
            job.fail(RequestError(kind, token.error))
        else:
            self._metrics.observe_token(job)
            job.accept(token)

    def _finish(self, replica: _LinkedReplica, job: Job) -> None:
        replica.cancel(job)  # after a stop string, the shard does not know that the job is over
        replica.seen_prefixes.add(job.prompt + job.generated)
        if not replica.has_finished_a_job:
            replica.has_finished_a_job = True
            self._report(Report(request_finished=replica.id))
