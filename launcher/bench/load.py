"""Sends one round of streamed completions and times their tokens.

It uses blocking sockets from the standard library because they cost the least per token, and on a small machine
the client shares its cores with the server that it measures.
"""

import http.client
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from ssl import SSLContext
from typing import Any

from launcher.bench.figures import Figures, Timing
from launcher.proxies import open_url, why_unreachable

# Every vocabulary has these ids, and in the usual ones they are whole words, so any server can decode them.
_TOKEN_IDS = range(300, 1000)
_WORDS = (
    "time year people way day man thing woman life child world school state family group country hand part place case"
)
_TIMEOUT_SECONDS = 600
_ERROR_BYTES_SHOWN = 500
_EVENT_PREFIX = b"data:"
_JSON_STARTS_WITHIN = len(_EVENT_PREFIX) + 3  # Spaces may follow the prefix.


class BenchError(Exception):
    """A server cannot be measured."""


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int
    text_prompts: bool = False

    def prompts(self, rng: random.Random) -> list[str | list[int]]:
        """Makes distinct random prompts, so that no prefix cache helps."""
        return [self._prompt(rng) for _ in range(self.requests)]

    def _prompt(self, rng: random.Random) -> str | list[int]:
        if self.text_prompts:
            words = rng.choices(_WORDS.split(), k=self.input_tokens)
            return " ".join(words)
        return rng.choices(_TOKEN_IDS, k=self.input_tokens)


class Target:
    """A server to measure."""

    def __init__(self, url: str, model: str | None, api_key: str | None, tls_context: SSLContext | None = None) -> None:
        self.url = url.removesuffix("/v1")
        self._api_key = api_key
        self._tls_context = tls_context
        self._model = model or self._first_listed_model()

    def run(self, workload: Workload, prompts: list[str | list[int]]) -> Figures:
        complete = partial(self._complete, output_tokens=workload.output_tokens)
        # After an error or an interrupt, an executor's threads would hold up the exit until their streams had ended.
        with ThreadPool(workload.concurrency) as pool:
            return Figures.of(list(pool.imap_unordered(complete, prompts)))

    def _first_listed_model(self) -> Any:
        try:
            listing = json.load(self._open("models"))
            return listing["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{self.url}/v1/models lists no model; pass --model") from None

    def _complete(self, prompt: str | list[int], output_tokens: int) -> Timing:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        try:
            with self._open("completions", body) as response:
                arrivals, usage = self._read_stream(response)
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            raise BenchError(f"{self.url} broke off a stream: {error!r}") from None
        generated = usage.get("completion_tokens", len(arrivals))
        if not arrivals or generated != output_tokens:
            raise BenchError(f"{self.url} returned {generated} tokens, not {output_tokens}; does it honour ignore_eos?")
        words_or_ids = prompt.split() if isinstance(prompt, str) else prompt
        prompt_tokens = usage.get("prompt_tokens", len(words_or_ids))
        return Timing(sent, arrivals, time.perf_counter(), prompt_tokens, generated)

    def _read_stream(self, lines: Iterable[bytes]) -> tuple[list[float], dict[str, int]]:
        """Gives the times at which tokens arrived, and the server's own counts if it sent any."""
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        for line in lines:
            is_json_event = line.startswith(_EVENT_PREFIX) and b"{" in line[:_JSON_STARTS_WITHIN]
            if not is_json_event:
                continue
            chunk = json.loads(line.removeprefix(_EVENT_PREFIX))
            if "error" in chunk:
                raise BenchError(f"{self.url} failed a request: {chunk['error']}")
            if any(_has_token(choice, is_first=not arrivals) for choice in chunk["choices"]):
                arrivals.append(time.perf_counter())
            usage = chunk.get("usage") or usage
        return arrivals, usage

    def _open(self, route: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        data = json.dumps(body).encode() if body else None
        try:
            request = urllib.request.Request(f"{self.url}/v1/{route}", data, headers)
            return open_url(request, _TIMEOUT_SECONDS, self._tls_context)
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.UNAUTHORIZED:
                raise BenchError(f"{self.url} needs another API key; set LAUNCHER_API_KEY") from None
            raise BenchError(f"{self.url} answered {error.code}: {_message(error.read(_ERROR_BYTES_SHOWN))}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BenchError(why_unreachable(self.url, error)) from None


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")


def _has_token(choice: dict[str, Any], *, is_first: bool) -> bool:
    """A token may have no text, but some servers also end with an empty chunk that is no token."""
    is_empty_ending = not choice.get("text") and choice.get("finish_reason")
    return is_first or not is_empty_ending
