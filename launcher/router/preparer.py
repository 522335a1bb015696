"""Chooses where a request is prepared: at once in the router if that is sure to be cheap, and otherwise in a helper."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from launcher.config import Config
from launcher.router.helpers.pool import Helpers
from launcher.router.intake.names import FindName
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.memory import Charge
from launcher.router.requests.preparation import NeedsHelper, Work, Workbench
from launcher.router.requests.prepared import NeedsImages
from launcher.router.requests.served_model import ServedModel

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_DIRECT_BODY_BYTES = 4096  # about a millisecond's work
_DIRECT_NAME_BYTES = 64 << 10  # likewise, where the body is only parsed
_SHORTEST_WAIT_FOR_A_HELPER = 120.0  # seconds


class Preparer:
    def __init__(self, config: Callable[[], Config], helpers: Helpers) -> None:
        self._config = config
        self._helpers = helpers

    async def find_name(self, find: FindName, body: bytes, *, directly: bool) -> str | None:
        with _hiding_bugs():
            if directly and len(body) <= _DIRECT_NAME_BYTES:
                return find(body)
            async with self._waiting_for_a_helper():
                return await self._helpers.run_without_model(find, body, self._config().server)

    async def run(
        self, work: Work[_Result], body: bytes, model: ServedModel, charge: Charge, *, directly: bool
    ) -> _Result:
        with _hiding_bugs():
            if directly and len(body) <= _DIRECT_BODY_BYTES:
                with suppress(NeedsHelper):
                    return work(Workbench(model, self._config().server, is_in_helper=False), body)
            return await self._run_in_helper(work, body, model, charge)

    async def _run_in_helper(self, work: Work[_Result], body: bytes, model: ServedModel, charge: Charge) -> _Result:
        try:
            return await self._ask_helper(work, body, model, fetched={})
        except NeedsImages as needs:
            urls = needs.urls
        from launcher.router.requests.image_prompts import fetch_images  # it needs the extra `vision`

        limits = self._config().server
        with charge.for_a_while(len(urls) * limits.max_image_bytes):  # each may be as large as is allowed
            return await self._ask_helper(work, body, model, await fetch_images(urls, limits))

    async def _ask_helper(
        self, work: Work[_Result], body: bytes, model: ServedModel, fetched: Mapping[int, bytes]
    ) -> _Result:
        async with self._waiting_for_a_helper():
            return await self._helpers.run(work, body, model, self._config().server, fetched)

    @asynccontextmanager
    async def _waiting_for_a_helper(self) -> AsyncIterator[None]:
        timeout = max(self._config().supervisor.recovery_timeout, _SHORTEST_WAIT_FOR_A_HELPER)
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise RequestError(ErrorKind.UNAVAILABLE, f"no helper prepared this request within {timeout:g} s") from None


@contextmanager
def _hiding_bugs() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception:
        log.exception("a request could not be prepared")
        raise RequestError(ErrorKind.FAILED, "the server failed to prepare this request; its log says why") from None
