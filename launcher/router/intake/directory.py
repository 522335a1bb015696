"""The models and the routed workers, by the names that requests give."""

import reprlib
from collections.abc import Sequence

from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.key import Key
from launcher.router.requests.served_model import ANY_MODEL
from shard_proto.v1.control_pb2 import Destination

_MOST_NAMES_SHOWN = 20
# By task, what such a model does, and where to ask for that.
_USES = {
    "generate": ("generates text", "POST /v1/chat/completions or /v1/completions, or Generate in gRPC"),
    "embed": ("makes embeddings", "POST /v1/embeddings, or Embed in gRPC"),
    "rerank": ("reranks documents", "POST /v1/rerank, or Rerank in gRPC"),
}


class Directory:
    def __init__(self, destinations: Sequence[Destination] = ()) -> None:
        self.all = destinations
        self._by_name = {name: each for each in destinations for name in (*each.names, *each.adapters)}

    def find(self, name: str | None, key: Key, task: str | None = None) -> Destination:
        """With no name, it is the first with this task that the key may use.

        One whose checkpoint could not be read is taken to generate.
        """
        if name is not None and name in self._by_name:
            self.check_allowed(name, key)
            return self._by_name[name]
        if name not in (None, *ANY_MODEL):
            message = f"model {reprlib.repr(name)} is not served here; these are: {self._names_for(key)}"
            raise RequestError(ErrorKind.NOT_FOUND, message, "model")
        if not self.all:
            raise RequestError(ErrorKind.NOT_FOUND, "this server has no [model]; it only supervises workers")
        models = [each for each in self.all if not each.url]
        fitting = [each for each in models if task in (None, each.info.task or "generate")]
        workers = [each for each in self.all if each.url]
        for destination in [*fitting, *workers] if fitting else self.all:
            if all(map(key.allows, destination.names)):  # a worker would choose among its names itself
                return destination
        message = f"key {key.name} has no default model for this request; it may use: {self._names_for(key)}"
        raise RequestError(ErrorKind.FORBIDDEN, message, "model")

    def check_allowed(self, name: str, key: Key) -> None:
        if not key.allows(name):
            message = f"key {key.name} may not use the model {name!r}; it may use: {self._names_for(key)}"
            raise RequestError(ErrorKind.FORBIDDEN, message, "model")

    def called(self, name: str) -> Destination | None:
        """By its own name, as in /status."""
        return next((each for each in self.all if each.name == name), None)

    def _names_for(self, key: Key) -> str:
        names = [repr(each) for each in self._by_name if key.allows(each)]
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + (", and more" if len(names) > _MOST_NAMES_SHOWN else "")
        return shown or "none"


def _has_task(model: Destination, task: str | None) -> bool:
    """It may have any, as long as its checkpoint has not been read."""
    return not task or model.info.task in ("", task)


def check_is_a_model_for(destination: Destination, task: str | None) -> None:
    if destination.url:
        problem = f"{destination.name!r} is a worker, which can be reached only with its own HTTP requests"
        raise RequestError(ErrorKind.INVALID, f"model: {problem}", "model")
    if not _has_task(destination, task):
        does, where = _USES[destination.info.task]
        raise RequestError(ErrorKind.INVALID, f"model: {destination.name!r} {does}; use {where}", "model")
