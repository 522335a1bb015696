"""The HTTP client that huggingface_hub is given, which waits out rate limits in sight of the supervisor.

The library retries only some of its requests, and sleeps unseen when it does, which would look like a stall.
"""

import functools
import logging
from http import HTTPStatus
from typing import Any

import huggingface_hub as hf
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from launcher.errors import StartError
from launcher.preflight.model.hub.progress import DownloadProgress
from shard_proto.child import EXIT_TEMPORARY

log = logging.getLogger(__name__)

# The most seconds that one request waits for rate limits. The hub counts requests in windows of five minutes.
_MAX_RATE_LIMIT_WAIT = 660
_SERVER_ERROR_RETRIES = 2
_SERVER_ERRORS = (500, 502, 503, 504)


class _RetryingClient(httpx.Client):
    def __init__(self, hooks: dict[str, Any], progress: DownloadProgress, retries: bool) -> None:
        super().__init__(event_hooks=hooks, follow_redirects=True, timeout=None)
        self._progress = progress
        self._retries = retries

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        waited = 0
        attempt = 0
        while True:
            response = super().send(request, **options)
            if not self._retries:
                return response
            self._progress.show_life()
            host = response.url.netloc.decode()
            backoff = 2**attempt
            if _is_rate_limit(response):
                seconds = _seconds_asked_for(response) or backoff
                response.close()
                if waited + seconds > _MAX_RATE_LIMIT_WAIT:
                    raise _rate_limit_error(host, waited + seconds)
                log.warning("rate limited by the hub; waiting", extra={"host": host, "seconds": seconds})
            elif response.status_code in _SERVER_ERRORS and attempt < _SERVER_ERROR_RETRIES:
                seconds = backoff
                response.close()
                log.warning("the hub failed; trying again", extra={"host": host, "status": response.status_code})
            else:
                return response
            self._progress.sleep(seconds)
            waited += seconds
            attempt += 1


def install_http_client(progress: DownloadProgress, *, retries: bool = True) -> None:
    """The library keeps one client for the whole process, and creates it on its first request."""
    hooks = _library_hooks()
    hf.set_client_factory(lambda: _RetryingClient(hooks, progress, retries))


@functools.cache
def _library_hooks() -> dict[str, Any]:
    """Those of the library's own client, which enforce HF_HUB_OFFLINE and give each request an id."""
    return hf.get_session().event_hooks


def _is_rate_limit(response: httpx.Response) -> bool:
    if response.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
        return "Retry-After" in response.headers
    return response.status_code == HTTPStatus.TOO_MANY_REQUESTS


def _seconds_asked_for(response: httpx.Response) -> int | None:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 1  # The hub rounds down.
    retry_after = response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else None


def _rate_limit_error(host: str, seconds: int) -> StartError:
    return StartError(
        f"{host} has a rate limit that lasts {seconds} s or more; try again later, or set HF_TOKEN for a higher limit",
        exit_code=EXIT_TEMPORARY,
    )
