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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from launcher.bench.figures import Figures, Timing
from launcher.proxies import open_url

# In every vocabulary, and in the usual ones whole words, so that any server can decode them.
_TOKEN_IDS = range(300, 1000)
_WORDS = (
    "time year people way day man thing woman life child world school state family group country hand part place case"
)
_TIMEOUT = 600


class BenchError(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int
    text_prompts: bool = False

    def prompts(self, rng: random.Random) -> list[str | list[int]]:
        """Distinct random prompts, so that no prefix cache helps."""
        if self.text_prompts:
            return [" ".join(rng.choices(_WORDS.split(), k=self.input_tokens)) for _ in range(self.requests)]
        return [rng.choices(_TOKEN_IDS, k=self.input_tokens) for _ in range(self.requests)]


class Target:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self.url, self._api_key = url.removesuffix("/v1"), api_key
        try:
            self._model = model or json.load(self._open("models"))["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{self.url}/v1/models lists no model; pass --model") from None

    def run(self, workload: Workload, prompts: list[str | list[int]]) -> Figures:
        pool = ThreadPoolExecutor(workload.concurrency)
        try:
            return Figures.of(list(pool.map(lambda prompt: self._complete(prompt, workload.output_tokens), prompts)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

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
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        sent = time.perf_counter()
        try:
            with self._open("completions", body) as response:
                for line in response:
                    if not line.startswith(b"data:") or b"{" not in line[:8]:
                        continue
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise BenchError(f"{self.url} failed a request: {chunk['error']}")
                    # Some servers end with an empty chunk that is no token.
                    if any(
                        each.get("text") or not (arrivals and each.get("finish_reason")) for each in chunk["choices"]
                    ):
                        arrivals.append(time.perf_counter())
                    usage = chunk.get("usage") or usage
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            raise BenchError(f"{self.url} broke off a stream: {error!r}") from None
        generated = usage.get("completion_tokens", len(arrivals))
        if not arrivals or generated != output_tokens:
            raise BenchError(f"{self.url} returned {generated} tokens, not {output_tokens}; does it honour ignore_eos?")
        prompt_tokens = usage.get("prompt_tokens", len(prompt.split() if isinstance(prompt, str) else prompt))
        return Timing(sent, arrivals, time.perf_counter(), prompt_tokens, generated)

    def _open(self, route: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        try:
            request = urllib.request.Request(
                f"{self.url}/v1/{route}", json.dumps(body).encode() if body else None, headers
            )
            return open_url(request, _TIMEOUT)
        except urllib.error.HTTPError as error:
            raise BenchError(f"{self.url} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BenchError(f"cannot reach {self.url}: {getattr(error, 'reason', error)}") from None
