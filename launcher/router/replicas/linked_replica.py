"""What the dispatcher knows about one start of a replica. A restarted replica gets a new one."""

from launcher.router.answers.job import Job
from launcher.router.metrics import ModelMetrics
from launcher.router.replicas.affinity import SeenPrefixes
from launcher.router.replicas.input_job import AnyJob
from launcher.router.replicas.link import Link
from shard_proto.v1.control_pb2 import ReplicaId, Route
from shard_proto.v1.engine_pb2 import Command, RollCall

# In choosing a replica, so many cached tokens of the prompt make up for one more running request.
_TOKENS_WORTH_A_REQUEST = 256


class LinkedReplica:
    link: Link

    def __init__(self, route: Route, metrics: ModelMetrics) -> None:
        self.index = route.replica.index
        self.number = route.id  # in the whole server
        self.metrics = metrics
        self.endpoint = route.endpoint
        self.key = route.key
        self.generations: set[int] = set()  # two, during a reload that keeps it
        self.seen_prefixes = SeenPrefixes(route.prefix_tokens)
        # By number, the jobs whose latest attempt was sent here. It is empty while the link is down.
        self.jobs: dict[int, AnyJob] = {}
        # The fingerprints of jobs withdrawn since the replica's last step. One of them may be what hangs the next step.
        self.just_withdrawn: set[int] = set()
        # The fingerprint of the suspect that runs alone here. While it is set, no other job is placed here.
        self.isolated_suspect: int | None = None
        self.has_finished_a_job = False
        self.is_closed = route.is_closed  # an operator drains or restarts it, so no job is placed here
        self.is_reported_emptied = False

        # While a roll call is unanswered: the attempt of each job that must be in it, and the seconds since.
        self._called: dict[int, int] | None = None
        self.silent_for = 0.0

    @property
    def id(self) -> ReplicaId:
        return ReplicaId(generation=min(self.generations), index=self.index)

    def cost_of(self, job: AnyJob) -> int:
        """The job goes to the replica for which this is lowest."""
        seen_tokens = self.seen_prefixes.match(job.prompt) if isinstance(job, Job) else 0
        return len(self.jobs) * _TOKENS_WORTH_A_REQUEST - seen_tokens

    def submit(self, job: AnyJob) -> None:
        self.jobs[job.number] = job
        self.link.send(Command(submit=job.next_attempt()))

    def cancel(self, job: AnyJob) -> None:
        del self.jobs[job.number]
        self.link.send(Command(cancel=job.number))

    def forget_jobs(self) -> None:
        self.jobs = {}
        self.just_withdrawn = set()
        self.isolated_suspect = None
        self._called = None
        self.silent_for = 0.0

    def call_roll(self, seconds_since_last: float) -> None:
        """Asks which requests it has, unless it has yet to answer the last time."""
        if self._called is not None:
            self.silent_for += seconds_since_last
        elif self.jobs:
            self._called = {number: job.attempt for number, job in self.jobs.items()}
            self.link.send(Command(roll_call=True))

    def lacks_a_job(self, answer: RollCall) -> bool:
        """Takes the answer to a roll call, after the tokens that came with it."""
        called = self._called or {}
        self._called = None
        self.silent_for = 0.0
        missing = [self.jobs[number] for number in called.keys() - set(answer.requests) if number in self.jobs]
        return any(job.attempt == called[job.number] and not job.over for job in missing)
