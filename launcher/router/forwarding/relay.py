"""One request for a routed worker, from its place in the queue to its line in the log."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from starlette.types import Scope, Send

from launcher.router.forwarding import headers
from launcher.router.forwarding.address import Address, own_target
from launcher.router.forwarding.attempt import Attempt, Broken, Unreachable
from launcher.router.intake.visit import Visit
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.service import Incoming, InferenceService
from shard_proto.v1.control_pb2 import Destination

log = logging.getLogger(__name__)
_FEWEST_TRIES = 2
_MOST_TRIES = 3
_PAUSE_AFTER_REFUSAL = 0.1
_PAUSE_AFTER_BREAK = 0.25  # in which a dying worker's port closes
_MAX_LOGGED_PATH = 200
_END_OF_EVENT = (b"\n\n", b"\r\n\r\n")

_last_tries: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by worker


class Relay:
    def __init__(self, service: InferenceService, incoming: Incoming, scope: Scope) -> None:
        self.has_answered = False  # from then on, a failure can only cut the connection
        self._service = service
        self._incoming = incoming
        self._scope = scope
        self._send: Send = scope["state"]["send"]
        self._id = f"req-{uuid.uuid4().hex}"
        self._arrived_at = time.monotonic()
        self._seconds_to_wait = service.config.supervisor.recovery_timeout  # in all, however often it has to
        self._refusal: Unreachable | None = None  # if that is why it waits
        self._takeovers = incoming.record.takeovers  # the record forgets them once the response is complete
        self._breaks = 0
        self._status: int | None = None
        self._takes_events = False
        self._last_bytes = b""

    def with_event(self, event: bytes) -> bytes:
        """What adds this event to the answer so far. That is nothing unless the answer is a plain stream of events."""
        if not self._takes_events:
            return b""
        return event if self._last_bytes.endswith(_END_OF_EVENT) else b"\n\n" + event

    async def run(self) -> None:
        """Cancelling it closes the connection to the worker."""
        target = own_target(self._scope)
        with self._service.visit(self._incoming) as visit:
            visit.has_begun = True
            if self._takeovers:
                visit.metrics.taken_over.add()
            error = None
            try:
                await self._relay(visit, target)
            except RequestError as failure:
                error = failure
                raise
            finally:
                self._note_end(visit, error)

    async def _relay(self, visit: Visit, target: str) -> None:
        tries = max(_FEWEST_TRIES, min(_MOST_TRIES, self._service.config.supervisor.max_restarts))
        while True:
            try:
                await self._try(visit, target, is_last=self._breaks == tries - 1)
                return
            except Unreachable as refusal:
                self._refusal = refusal
                self._seconds_to_wait -= _PAUSE_AFTER_REFUSAL
                if self._seconds_to_wait <= 0:
                    raise self._waited_too_long(visit) from None
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
            except Broken as reason:
                self._refusal = None
                self._check_may_retry(visit, reason, tries)
                self._breaks += 1
                visit.metrics.migrated.add()
                log.info("request will be retried", extra={**self._names(visit), "reason": str(reason)})
                await asyncio.sleep(_PAUSE_AFTER_BREAK)

    def _check_may_retry(self, visit: Visit, reason: Broken, tries: int) -> None:
        if abort_reason := self._service.view.abort_reason:
            raise RequestError(ErrorKind.UNAVAILABLE, abort_reason)
        if self.has_answered:
            problem = f"worker {visit.name!r} broke off its answer, which cannot be resumed: {reason}"
            raise RequestError(ErrorKind.FAILED, problem)
        if self._breaks + 1 >= tries:
            problem = f"worker {visit.name!r} got this request {tries} times and never answered: {reason}"
            raise RequestError(ErrorKind.FAILED, problem)

    async def _try(self, visit: Visit, target: str, *, is_last: bool) -> None:
        async with AsyncExitStack() as closing:
            async with AsyncExitStack() as turn:
                async with self._waiting(visit):
                    if is_last:  # these go one at a time, so that a request which kills the worker fails alone
                        visit.is_inside = False
                        await turn.enter_async_context(_last_tries.setdefault(visit.name, asyncio.Lock()))
                    worker = await self._let_in(visit)
                attempt = Attempt(Address(worker.url))
                closing.push_async_callback(attempt.close)
                visit.on_view = partial(self._watch, attempt, worker.pid)
                body = self._incoming.body
                passed = headers.for_worker(self._scope["headers"], attempt.address, len(body))
                await attempt.send(self._scope["method"], attempt.address.target(target), passed, body)
                part = await attempt.read()  # the head waits for it, since until then the request can be retried
            await self._send_head(attempt)
            while not attempt.is_complete:
                self._last_bytes = self._last_bytes[-3:] + part[-4:]
                await self._send({"type": "http.response.body", "body": part, "more_body": True})
                part = await attempt.read()
        visit.is_inside = False
        self._service.note_answer_of(worker)
        await self._send({"type": "http.response.body", "body": part})
        visit.is_finished = True

    @asynccontextmanager
    async def _waiting(self, visit: Visit) -> AsyncIterator[None]:
        since = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds_to_wait):
                yield
        except TimeoutError:
            raise self._waited_too_long(visit) from None
        self._seconds_to_wait -= time.monotonic() - since

    async def _let_in(self, visit: Visit) -> Destination:
        worker = await self._service.let_in(visit)
        if self._service.view.abort_reason:
            raise self._service.unavailable(worker)
        if not worker.url:
            raise RequestError(ErrorKind.UNAVAILABLE, f"a reload has given this name to {worker.name!r}; ask again")
        return worker

    def _waited_too_long(self, visit: Visit) -> RequestError:
        problem = f"worker {visit.name!r} did not take this request within supervisor.recovery_timeout"
        return RequestError(ErrorKind.UNAVAILABLE, f"{problem}: {self._refusal}" if self._refusal else problem)

    def _watch(self, attempt: Attempt, pid: int) -> None:
        """The status still has a worker that a reload has taken out of the intake, and that finishes its requests."""
        view = self._service.view
        if view.abort_reason or all(worker.pid != pid for worker in view.status.workers):
            attempt.lose_patience(at_once=bool(view.abort_reason))

    async def _send_head(self, attempt: Attempt) -> None:
        passed = headers.for_client(attempt.headers, attempt.address, self._scope["root_path"])
        fields = dict(passed)
        if b"x-request-id" not in fields:
            passed.append((b"x-request-id", (self._incoming.caller.request_id or self._id).encode()))
        is_plain = b"content-encoding" not in fields and b"content-length" not in fields
        self._takes_events = is_plain and fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        if not attempt.is_complete:  # one that leaves in one piece is journaled as it is
            self._scope["state"]["mark_unrepeatable"]()
        self.has_answered = True
        self._status = attempt.status
        await self._send({"type": "http.response.start", "status": attempt.status, "headers": passed})

    def _names(self, visit: Visit) -> dict[str, object]:
        fields: dict[str, object] = {"request_id": self._id, "model": visit.asked or visit.name, "worker": visit.name}
        return fields | self._incoming.caller.log_fields

    def _note_end(self, visit: Visit, error: RequestError | None) -> None:
        fields = self._names(visit)
        fields["route"] = self._incoming.route[:_MAX_LOGGED_PATH]
        fields["status"] = self._status
        fields["attempts"] = 1 + self._breaks + self._takeovers
        visit.note_end(error, time.monotonic() - self._arrived_at, fields)
