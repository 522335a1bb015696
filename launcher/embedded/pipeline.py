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

from launcher.client import Client, ClientError, Result
from launcher.embedded.server import PrivateServer

_AT_ONCE = 128
_RETRY_AFTER = 0.2
_ATTEMPTS_AFTER_A_CUT = 3


def pipeline(model: str | os.PathLike[str], **settings: Any) -> "Pipeline":
    """Starts a supervised server and waits until it is ready. `settings` are config keys, without their sections."""
    return Pipeline(model, **settings)


class Pipeline(AbstractContextManager["Pipeline"]):
    """Safe to share among threads."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._server = PrivateServer(os.fspath(model), settings)
        self._stop = weakref.finalize(self, self._server.stop)  # which also runs at exit
        try:
            self._server.wait_until_ready()
            with self._client() as client:
                self._chats = client.info()["has_chat_template"]
        except BaseException:
            self.close()
            raise

    @overload
    def __call__(self, prompt: str | tuple[str, Any], **parameters: Any) -> Result: ...
    @overload
    def __call__(self, prompt: list[Any], **parameters: Any) -> list[Result]: ...
    def __call__(self, prompt: Any, **parameters: Any) -> Result | list[Result]:
        """Answers a text, a (text, image) pair, or a list of those. `parameters` are as for `Client.generate`."""
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            with self._client() as client:  # closing it cancels what an error or an interrupt leaves running
                answer = partial(self._answer, client, parameters)
                return list(pool.map(answer, prompt)) if isinstance(prompt, list) else answer(prompt)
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
        translated, cuts = self._translate(prompt), 0
        while True:
            try:
                return client.generate(translated, **parameters)
            except ClientError as error:
                if error.code == "UNAVAILABLE":  # the router is being replaced, or the server is giving up
                    cuts += 1
                    self._server.raise_if_ended(patience=2**cuts)
                    if cuts > _ATTEMPTS_AFTER_A_CUT:
                        raise
                elif str(error).startswith("the server is full"):
                    self._server.raise_if_ended(patience=_RETRY_AFTER)
                else:
                    raise

    def _translate(self, prompt: Any) -> Any:
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}] if self._chats else prompt
        if not (isinstance(prompt, tuple) and len(prompt) == 2 and isinstance(prompt[0], str)):
            raise TypeError(f"a prompt is a string or a (string, image) tuple, not this {type(prompt).__name__}")
        text, images = prompt
        files = map(_file_of, images if isinstance(images, list | tuple) else [images])
        return [{"role": "user", "content": text, "images": list(files)}]


def _file_of(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().read_bytes()
    if not hasattr(image, "getexif"):
        raise TypeError(f"an image is a PIL image, a path or a file's bytes, not a {type(image).__name__}")
    from launcher.images.decode import as_shown

    as_shown(image).save(file := io.BytesIO(), "BMP")
    return file.getvalue()
