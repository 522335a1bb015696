"""The router's side of the helpers. Whatever a task costs, here it is only sent and waited for.

A task begins in the quick lane, which has several forks and a small budget. One that goes over that begins again in the
slow lane, which has one fork and a large budget. So an ordinary request does not wait for a costly one.
"""

import asyncio
import heapq
import logging
import pickle
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from launcher.config.schema import ServerConfig
from launcher.router.helpers.messages import LENGTH, Budget, OverBudget, Reply, Task, encode
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.requests.memory import RequestMemory
from launcher.router.requests.preparation import Work
from launcher.router.requests.served_model import ServedModel

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_QUICK_FORKS = 4
_QUICK_CPU_SECONDS = 1.0
_SLOW_CPU_SECONDS = 30.0
_QUICK_FORK_IDLES_FOR = 5.0  # seconds, after which it ends and gives its memory back
_FORK_IS_REUSED_FOR = 60.0  # seconds; it keeps the tokenizer of every model that was loaded in its time
_TRIES = 5  # if its fork is killed from outside
_PAUSE_AFTER_REFUSAL = 0.1
_READ_AHEAD_BYTES = 1 << 20
_BYTES_WORTH_A_SECOND = 1 << 20  # in the line for a fork, a larger body counts as having come later


class _Fork:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.generations: set[int | None] = set()  # whose plans it has been sent
        self.idle_timer: asyncio.TimerHandle | None = None
        self.began_at = time.monotonic()
        self._reader = reader
        self._writer = writer

    @property
    def has_ended(self) -> bool:
        return self._reader.at_eof()

    async def run(self, task: Task) -> Reply:
        self._writer.writelines(encode(task))
        self.generations.add(task.generation)
        (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
        reply: Reply = pickle.loads(await self._reader.readexactly(length))
        return reply

    def close(self) -> None:
        self._writer.transport.abort()


class _Lane:
    def __init__(self, address: str, forks: int, cpu_seconds: float, idle_seconds: float) -> None:
        self.forks = forks
        self.cpu_seconds = cpu_seconds
        self._address = address
        self._idle_seconds = idle_seconds
        self._free_places = forks  # 0 while anyone waits
        self._line: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._tickets = count()
        self._idle: list[_Fork] = []

    @asynccontextmanager
    async def place(self, size: int) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        heapq.heappush(self._line, (loop.time() + size / _BYTES_WORTH_A_SECOND, next(self._tickets), turn))
        self._let_next_in()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free_places += 1
                self._let_next_in()

    def _let_next_in(self) -> None:
        while self._free_places and self._line:
            *_, turn = heapq.heappop(self._line)
            if not turn.cancelled():
                self._free_places -= 1
                turn.set_result(None)

    async def take_fork(self) -> _Fork:
        while self._idle:
            fork = self._idle.pop()
            assert fork.idle_timer
            fork.idle_timer.cancel()
            if not fork.has_ended:
                return fork
            fork.close()
        while True:
            with suppress(OSError):  # the helper's backlog is full, or this process has no descriptor to spare
                return await self._connect()
            await asyncio.sleep(_PAUSE_AFTER_REFUSAL)

    async def _connect(self) -> _Fork:
        with ExitStack() as close_on_error:
            connection = close_on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(f"\0{self._address}")  # at once or not at all; uvloop cannot take such an address
            fork = _Fork(*await asyncio.open_unix_connection(sock=connection, limit=_READ_AHEAD_BYTES))
            close_on_error.pop_all()
        return fork

    def put_back(self, fork: _Fork) -> None:
        self._idle.append(fork)
        fork.idle_timer = asyncio.get_running_loop().call_later(self._idle_seconds, self._dismiss, fork)

    def _dismiss(self, fork: _Fork) -> None:
        self._idle.remove(fork)
        fork.close()


class Helpers:
    def __init__(self, address: str, memory: RequestMemory) -> None:
        self._memory = memory
        self._quick = _Lane(address, _QUICK_FORKS, _QUICK_CPU_SECONDS, _QUICK_FORK_IDLES_FOR)
        self._slow = _Lane(address, 1, _SLOW_CPU_SECONDS, idle_seconds=0)

    async def run(
        self, work: Work[_Result], body: bytes, model: ServedModel, limits: ServerConfig, fetched: Mapping[int, bytes]
    ) -> _Result:
        """Raises what the work raises. If it is cancelled, the work ends at once."""
        result: _Result = await self._run(work, body, model, limits, fetched)
        return result

    async def run_without_model(self, work: Callable[[bytes], _Result], body: bytes, limits: ServerConfig) -> _Result:
        result: _Result = await self._run(work, body, None, limits, {})
        return result

    async def _run(
        self,
        work: Callable[..., Any],
        body: bytes,
        model: ServedModel | None,
        limits: ServerConfig,
        fetched: Mapping[int, bytes],
    ) -> Any:
        generation = model.generation if model else None
        for lane in (self._quick, self._slow):
            budget = Budget(lane.cpu_seconds, self._memory.share // lane.forks)
            async with lane.place(len(body)):
                reply = await _run_in(lane, Task(work, body, generation, limits, fetched, budget, None), model)
            if not isinstance(reply.error, OverBudget):
                break
        if isinstance(reply.error, OverBudget):
            budget_text = f"{budget.cpu_seconds:g} s and {budget.memory_bytes} bytes"
            message = f"preparing this request {reply.error}; the limits are {budget_text}"
            raise RequestError(ErrorKind.TOO_LARGE, message, limit=Limit.PREPARATION)
        if reply.error:
            raise reply.error
        return reply.result


async def _run_in(lane: _Lane, task: Task, model: ServedModel | None) -> Reply:
    for _ in range(_TRIES):
        fork = await lane.take_fork()
        is_reusable = False
        try:
            plan = model.plan.SerializeToString() if model and task.generation not in fork.generations else None
            reply = await fork.run(task._replace(plan=plan))
            is_young = time.monotonic() - fork.began_at < _FORK_IS_REUSED_FOR
            is_reusable = is_young and not isinstance(reply.error, OverBudget)
            return reply
        except (OSError, EOFError):
            log.info("a helper was lost; its request is prepared again")
        finally:
            if is_reusable:
                lane.put_back(fork)
            else:
                fork.close()
    return Reply(error=OverBudget(f"has ended {_TRIES} processes"))
