"""OpenAI's routes, under /v1."""

import time

from fastapi import APIRouter, Request, Response

from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.answers import ChatSpeller, CompletionSpeller
from launcher.router.api.openai.bodies import read_chat, read_completion
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol, Json, key_of
from launcher.router.requests.key import ANYONE
from launcher.router.service import InferenceService
from shard_proto.v1.control_pb2 import Destination


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    exchanges = Exchanges(service, format_error)
    started_at = int(time.time())

    @router.get("/models")
    async def list_models(request: Request) -> Json:
        key = key_of(request.scope)
        listed = [each for each in service.gate.directory.all if each.url or each.HasField("info")]
        listed = listed or [service.describe(None, ANYONE)]  # which says why there is none
        names = [(each, name) for each in listed for name in (*each.names, *each.adapters) if key.allows(name)]
        entries = [_describe_model(each, name, started_at) for each, name in names]
        return {"object": "list", "data": entries}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str, request: Request) -> Json:
        model = service.describe(name, key_of(request.scope))
        return _describe_model(model, name if name in (*model.names, *model.adapters) else model.names[0], started_at)

    @router.post("/completions")
    async def completions() -> Response:
        return exchanges.answer(read_completion, CompletionSpeller)

    @router.post("/chat/completions")
    async def chat_completions() -> Response:
        return exchanges.answer(read_chat, ChatSpeller)

    return router


PROTOCOL = HttpProtocol(_routes, format_error)


def _describe_model(model: Destination, name: str, created: int) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "shardkeeper",
        "root": name if model.url else model.name,
        "parent": model.name if name in model.adapters else None,
        "max_model_len": model.info.max_context or None,
    }
