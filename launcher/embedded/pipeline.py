"""The object that `launcher.pipeline` returns."""

import io
import os
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, overload

from launcher.client import Client, ClientError, Prompt, Result
from launcher.embedded.server import PrivateServer

_PROMPTS_AT_ONCE = 128
_RETRY_SECONDS_WHEN_FULL = 0.2
_RETRIES_WHEN_UNAVAILABLE = 3


def pipeline(model: str | os.PathLike[str], **settings: Any) -> "Pipeline":
    """Starts a supervised server and waits until it is ready. `settings` are config keys, without their sections."""
    return Pipeline(model, **settings)


class Pipeline(AbstractContextManager["Pipeline"]):
    """Safe to share among threads."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._server = PrivateServer(os.fspath(model), settings)
        self._stop = weakref.finalize(self, self._server.stop)  # It also runs when the program exits.
        try:
            self._server.wait_until_ready()
            with self._client() as client:
                self._has_chat_template = client.info()["has_chat_template"]
        except BaseException:
            self.close()
            raise

    @overload
    def __call__(self, prompt: str | tuple[str, Any], **parameters: Any) -> Result: ...
    @overload
    def __call__(self, prompt: list[Any], **parameters: Any) -> list[Result]: ...
    def __call__(self, prompt: Any, **parameters: Any) -> Result | list[Result]:
        """Answers a text, a (text, image) pair, or a list of those. `parameters` are as for `Client.generate`."""
        pool = ThreadPoolExecutor(_PROMPTS_AT_ONCE)
        try:
            with self._client() as client:  # Closing it cancels what an error or an interrupt leaves running.
                answer = partial(self._answer, client, parameters)
                if isinstance(prompt, list):
                    return list(pool.map(answer, prompt))
                return answer(prompt)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def status(self) -> dict[str, Any]:
        """The same as the /status route."""
        with self._client() as client:
            return client.status()

    def close(self) -> None:
        """Returns once every process has ended."""
        self._stop()

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _client(self) -> Iterator[Client]:
        if not self._stop.alive:
            raise ValueError("this pipeline is closed")
        self._server.raise_if_ended()
        with Client(self._server.address, api_key=self._server.api_key) as client:
            yield client

    def _answer(self, client: Client, parameters: Mapping[str, Any], prompt: Any) -> Result:
        client_prompt = self._client_prompt(prompt)
        times_unavailable = 0
        while True:
            try:
                return client.generate(client_prompt, **parameters)
            except ClientError as error:
                if error.code == "UNAVAILABLE":  # The router is being replaced, or the server is giving up.
                    times_unavailable += 1
                    self._server.raise_if_ended(within=2**times_unavailable)
                    if times_unavailable > _RETRIES_WHEN_UNAVAILABLE:
                        raise
                elif str(error).startswith("the server is full"):
                    self._server.raise_if_ended(within=_RETRY_SECONDS_WHEN_FULL)
                else:
                    raise

    def _client_prompt(self, prompt: Any) -> Prompt:
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}] if self._has_chat_template else prompt
        is_text_with_images = isinstance(prompt, tuple) and len(prompt) == 2 and isinstance(prompt[0], str)
        if not is_text_with_images:
            raise TypeError(f"a prompt is a string or a (string, image) tuple, not this {type(prompt).__name__}")
        text, images = prompt
        if not isinstance(images, list | tuple):
            images = [images]
        return [{"role": "user", "content": text, "images": [_image_file(image) for image in images]}]


def _image_file(image: Any) -> bytes:
    """The contents of a file that holds this image."""
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().read_bytes()
    if not hasattr(image, "getexif"):
        raise TypeError(f"an image is a PIL image, a path or a file's bytes, not a {type(image).__name__}")
    from launcher.images.decode import as_shown

    file = io.BytesIO()
    as_shown(image).save(file, "BMP")
    return file.getvalue()
