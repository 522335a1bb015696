"""Places each job on a replica of its generation, and places it again when a replica is lost.

A job is submitted again, as a new attempt that goes on from its tokens so far, in exactly three cases:

- Its replica was lost or stopped, and the job is not blamed for that. It is held until a replica is free.
- A suspect needs its replica to itself. It is held likewise.
- One of its tokens went missing. It is sent at once to the same replica.

Every token carries its request, attempt and position. A job takes only the token of its latest attempt at its next
position, so no token is ever lost or repeated.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

from launcher.config import Config
from launcher.router.answers.job import Job
from launcher.router.metrics import Metrics
from launcher.router.replicas.input_job import AnyJob, count_requests
from launcher.router.replicas.link import LinkCallbacks, LinkFactory
from launcher.router.replicas.linked_replica import LinkedReplica
from launcher.router.replicas.quarantine import Quarantine
from launcher.router.requests.errors import ErrorKind, RequestError
from shard_proto.v1.control_pb2 import Blame, Report, Route, View
from shard_proto.v1.engine_pb2 import StepOutput, Token

log = logging.getLogger(__name__)
_SUPERVISOR_GOES_FIRST_BY = 2.0  # seconds. If a replica is silent because it has stalled, that is the better diagnosis.


class Dispatcher:
    def __init__(
        self, config: Callable[[], Config], new_link: LinkFactory, metrics: Metrics, report: Callable[[Report], None]
    ) -> None:
        self._config = config
        self._new_link = new_link
        self._metrics = metrics
        self._report = report
        self._quarantine = Quarantine()

        # By fingerprint. The supervisor has the list, and this router's own blames count until they are in that.
        self._blames: dict[int, Blame] = {}
        self._unlisted_blames: dict[int, Blame] = {}

        # By endpoint, every replica that the supervisor gives one for. Each has an open link.
        self._linked: dict[str, LinkedReplica] = {}
        # Those of `_linked` whose link is up. Only they have jobs.
        self._up: dict[str, LinkedReplica] = {}
        self._lost_at: dict[tuple[int, int], float] = {}  # by generation and index, until the replica is up again
        self._why_down = ""

        # By number, the jobs that wait for a replica. Until it is over or withdrawn, a job is in exactly one place:
        # here, or in the `jobs` of one replica.
        self._held: dict[int, AnyJob] = {}
        # By number, when to give up on a held job. The timers run only while its generation has no replica up, since
        # a job that waits behind a suspect, or behind a closed replica's last jobs, is sure to get its turn.
        self._recovery_timers: dict[int, asyncio.TimerHandle] = {}

    @property
    def is_connecting(self) -> bool:
        return len(self._up) < len(self._linked)

    def can_generate(self, generation: int) -> bool:
        return any(replica.link.is_connected for replica in self._replicas_of(generation))

    def count_held(self, generations: Collection[int]) -> int:
        return count_requests([job for job in self._held.values() if job.generation in generations])

    def count_replicas(self, generation: int) -> int:
        return len(self._replicas_of(generation))

    def check_not_blamed(self, fingerprint: int) -> None:
        if blame := self._blames.get(fingerprint) or self._unlisted_blames.get(fingerprint):
            raise _blamed(blame)

    def submit(self, job: AnyJob) -> None:
        """The caller must withdraw the job in the end, however it went."""
        self._held[job.number] = job
        if self._place(job):
            self._place_held_jobs()

    def withdraw(self, job: AnyJob) -> None:
        """Forgets a job, wherever it is, and frees what it holds in a shard."""
        self._held.pop(job.number, None)
        self._stop_recovery_timer(job)
        for replica in self._up.values():
            if job.number in replica.jobs:
                replica.cancel(job)
                replica.just_withdrawn.add(job.fingerprint)

    # Replicas come and go.

    def update(self, view: View) -> None:
        """Follows the supervisor's list of replicas."""
        self._why_down = view.status.detail
        self._blames = {blame.fingerprint: blame for blame in view.blames}
        for fingerprint in self._blames:
            self._unlisted_blames.pop(fingerprint, None)

        serving = [route for route in view.routes if route.endpoint]
        for replica in list(self._linked.values()):
            if not any((route.endpoint, route.key) == (replica.endpoint, replica.key) for route in serving):
                del self._linked[replica.endpoint]
                replica.link.close()
                self._lose(replica, _route_of(replica, view))
        for replica in self._linked.values():
            replica.generations = {route.replica.generation for route in serving if route.endpoint == replica.endpoint}
        for route in sorted(serving, key=lambda route: route.replica.generation):
            replica = self._linked.get(route.endpoint) or self._link_to(route)
            replica.generations.add(route.replica.generation)
            replica.metrics = self._metrics.of(route.model)  # a reload may rename the model of one that it keeps
            replica.is_closed = route.is_closed
            self._report_if_emptied(replica)
        self._lost_at = {key: at for key, at in self._lost_at.items() if key[0] in view.generations}
        self._place_held_jobs()

    def call_rolls(self, seconds_since_last: float) -> None:
        """Makes sure that each job is being worked on. Time is counted in calls, so a paused router accuses nobody."""
        timeout = self._config().supervisor.stall_timeout + _SUPERVISOR_GOES_FIRST_BY
        for replica in self._up.values():
            replica.call_roll(seconds_since_last)
            self._report_if_emptied(replica)  # its last job may have been withdrawn
            if replica.jobs and replica.silent_for > timeout:
                self._report(Report(silent=replica.id))

    def _report_if_emptied(self, replica: LinkedReplica) -> None:
        is_emptied = replica.is_closed and not replica.jobs
        if is_emptied and not replica.is_reported_emptied:
            self._report(Report(emptied=replica.id))
        replica.is_reported_emptied = is_emptied

    def _replicas_of(self, generation: int) -> list[LinkedReplica]:
        return [replica for replica in self._up.values() if generation in replica.generations]

    def _link_to(self, route: Route) -> LinkedReplica:
        replica = LinkedReplica(route, self._metrics.of(route.model))
        callbacks = LinkCallbacks(
            on_output=partial(self._on_output, replica),
            on_up=partial(self._on_link_up, replica),
            on_down=partial(self._on_link_down, replica),
            on_unreachable=lambda: self._report(Report(unreachable=replica.id)),
        )
        config = self._config()
        timeout = config.cluster.node_timeout if route.key else config.supervisor.stall_timeout
        replica.link = self._new_link(route, callbacks, timeout)
        replica.generations.add(route.replica.generation)
        self._linked[replica.endpoint] = replica
        replica.link.open()
        return replica

    def _on_link_up(self, replica: LinkedReplica) -> None:
        self._up[replica.endpoint] = replica
        if lost_at := self._lost_at.pop((replica.id.generation, replica.index), None):
            replica.metrics.recovery.observe(time.monotonic() - lost_at)
        # Not at once: other links may come up in this turn of the loop, and their replicas should get their share.
        asyncio.get_running_loop().call_soon(self._place_held_jobs)

    def _on_link_down(self, replica: LinkedReplica) -> None:
        self._lose(replica, Route())
        self._place_held_jobs()

    def _lose(self, replica: LinkedReplica, route: Route) -> None:
        """Holds the replica's jobs for another attempt, and fails those that are to blame for its crash."""
        if replica.endpoint not in self._up:
            return
        del self._up[replica.endpoint]
        if not (replica.is_closed or route.is_closed):
            self._lost_at[replica.id.generation, replica.index] = time.monotonic()
        replica.metrics.forget_replica(replica.number, replica.endpoint)

        if route.requests_suspected:
            self._count_crash(replica, route)
        for job in replica.jobs.values():
            self._held[job.number] = job
        for job in list(self._held.values()):  # a call's other choices may have the culprit's fingerprint
            if blame := self._unlisted_blames.get(job.fingerprint):
                del self._held[job.number]
                job.fail(_blamed(blame))
        if resuming := count_requests([job for job in replica.jobs.values() if not job.over]):
            replica.metrics.migrated.add(resuming)
            log.info("requests will resume", extra={"replica": replica.number, "count": resuming})
        replica.forget_jobs()

    def _count_crash(self, replica: LinkedReplica, route: Route) -> None:
        """Counts it against all the jobs that it had. The supervisor is told of a culprit, and judges anew."""
        for fingerprint in {job.fingerprint for job in replica.jobs.values()} | replica.just_withdrawn:
            if blame := self._quarantine.note_crash(fingerprint, route, alone=replica.isolated_suspect == fingerprint):
                self._unlisted_blames[fingerprint] = blame
                self._report(Report(blame=blame))

    # Jobs are placed.

    def _place_held_jobs(self) -> None:
        for job in sorted(self._held.values(), key=self._suspects_first_then_in_turn):
            if self._place(job):
                self._place_held_jobs()  # from the start, since the displaced are held too and may have come earlier
                return

    def _place(self, job: AnyJob) -> bool:
        """Sends a held job to a replica, if one can take it. Returns whether that displaced other jobs."""
        if job.over:
            return False
        replicas = self._replicas_of(job.generation)
        if not replicas:
            self._start_recovery_timer(job)
            return False
        self._stop_recovery_timer(job)
        replica = self._choose_replica(job, replicas)
        if replica is None:
            return False
        if isinstance(job, Job):
            replica.seen_prefixes.add(job.prompt)
        displaced = self._isolate(job, replica) if self._is_suspect(job) else []
        del self._held[job.number]
        replica.submit(job)
        return bool(displaced)

    def _suspects_first_then_in_turn(self, job: AnyJob) -> tuple[bool, int, int]:
        return not self._is_suspect(job), job.priority, job.number

    def _is_suspect(self, job: AnyJob) -> bool:
        return self._quarantine.is_suspect(job.fingerprint)

    def _choose_replica(self, job: AnyJob, replicas: list[LinkedReplica]) -> LinkedReplica | None:
        free = [replica for replica in replicas if replica.isolated_suspect is None]
        is_any_isolated = len(free) < len(replicas)
        if is_any_isolated and self._is_suspect(job):
            return None  # suspects take turns on one replica, so that the others serve on
        open_ones = [replica for replica in free if not replica.is_closed]
        return min(open_ones, key=lambda replica: replica.cost_of(job), default=None)

    def _isolate(self, suspect: AnyJob, replica: LinkedReplica) -> list[AnyJob]:
        """Empties a replica for a suspect. Returns the jobs that this displaces, which are held."""
        replica.isolated_suspect = suspect.fingerprint
        displaced = list(replica.jobs.values())
        for job in displaced:
            replica.cancel(job)
            self._held[job.number] = job
        return displaced

    def _start_recovery_timer(self, job: AnyJob) -> None:
        if job.number in self._recovery_timers:
            return
        timeout = self._config().supervisor.recovery_timeout
        loop = asyncio.get_running_loop()
        self._recovery_timers[job.number] = loop.call_later(timeout, self._give_up, job, timeout)

    def _stop_recovery_timer(self, job: AnyJob) -> None:
        if timer := self._recovery_timers.pop(job.number, None):
            timer.cancel()

    def _give_up(self, job: AnyJob, timeout: float) -> None:
        self.withdraw(job)
        message = f"no replica returned within supervisor.recovery_timeout ({timeout:g} s): {self._why_down}"
        job.fail(RequestError(ErrorKind.UNAVAILABLE, message))

    # Tokens arrive.

    def _on_output(self, replica: LinkedReplica, output: StepOutput) -> None:
        replica.metrics.observe_step(replica.number, replica.endpoint, output)
        replica.just_withdrawn.clear()
        advanced = self._deliver_tokens(replica, output.tokens)

        is_suspect_cleared = False
        for job in advanced:
            is_clear = self._quarantine.note_step(job.fingerprint, finished=job.over)
            if is_clear and job.fingerprint == replica.isolated_suspect:
                is_suspect_cleared = True
            if job.over:
                self._finish(replica, job)

        if output.HasField("roll_call") and replica.lacks_a_job(output.roll_call):
            self._report(Report(unattended=replica.id))
        if replica.isolated_suspect is not None and (is_suspect_cleared or not replica.jobs):
            replica.isolated_suspect = None
            self._place_held_jobs()
        self._report_if_emptied(replica)

    def _deliver_tokens(self, replica: LinkedReplica, tokens: Iterable[Token]) -> set[AnyJob]:
        """Returns the jobs that got a token or an error."""
        advanced = set()
        for token in tokens:
            job = replica.jobs.get(token.request)
            if job is None or job.over or token.attempt != job.attempt:
                continue
            next_position = len(job.generated)
            if token.position == next_position:
                self._deliver(replica, job, token)
                advanced.add(job)
            elif token.position > next_position:
                replica.submit(job)
        return advanced

    def _deliver(self, replica: LinkedReplica, job: AnyJob, token: Token) -> None:
        if token.error:
            kind = ErrorKind.INVALID if token.is_client_error else ErrorKind.FAILED
            job.fail(RequestError(kind, token.error))
        else:
            if isinstance(job, Job):
                replica.metrics.observe_token(job)
            job.accept(token)

    def _finish(self, replica: LinkedReplica, job: AnyJob) -> None:
        if isinstance(job, Job):
            replica.cancel(job)  # after a stop string, the shard does not know that the job is over
            replica.seen_prefixes.add(job.prompt, job.generated)
        else:
            del replica.jobs[job.number]
        if not replica.has_finished_a_job:
            replica.has_finished_a_job = True
            self._report(Report(request_finished=replica.id))


def _route_of(replica: LinkedReplica, view: View) -> Route:
    """What the view says about a replica that has left its endpoint."""
    for route in view.routes:
        if route.replica.index == replica.index and route.replica.generation in replica.generations:
            return route
    return Route()


def _blamed(blame: Blame) -> RequestError:
    message = f"this request crashed {len(blame.crashes)} shards, the last two while running alone; do not resend it"
    return RequestError(ErrorKind.FAILED, message)
