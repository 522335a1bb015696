"""OpenAI's routes, under /v1."""

import time

from fastapi import APIRouter, Response

from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.answers import ChatSpeller, CompletionSpeller
from launcher.router.api.openai.bodies import read_chat, read_completion
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol, Json
from launcher.router.service import InferenceService
from shard_proto.v1.control_pb2 import Destination


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    exchanges = Exchanges(service, format_error)
    started_at = int(time.time())

    @router.get("/models")
    async def list_models() -> Json:
        listed = [each for each in service.gate.directory.all if each.url or each.HasField("info")]
        listed = listed or [service.describe()]  # which says why there is none
        entries = [_describe_model(each, name, started_at) for each in listed for name in (*each.names, *each.adapters)]
        return {"object": "list", "data": entries}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        model = service.describe(name)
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
