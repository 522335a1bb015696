"""OpenAI's routes, under /v1."""

import time

from fastapi import APIRouter, Response

from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.answers import ChatSpeller, CompletionSpeller
from launcher.router.api.openai.bodies import read_chat, read_completion
from launcher.router.api.openai.errors import format_error
from launcher.router.api.protocol import HttpProtocol, Json
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import InferenceService


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1")
    exchanges = Exchanges(service, format_error)
    started_at = int(time.time())

    @router.get("/models")
    async def list_models() -> Json:
        model = service.model
        return {"object": "list", "data": [_describe_model(model, name, started_at) for name in model.names]}

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        model = service.model
        model.check_name(name)
        return _describe_model(model, name if name in model.names else model.name, started_at)

    @router.post("/completions")
    async def completions() -> Response:
        return exchanges.answer(read_completion, CompletionSpeller)

    @router.post("/chat/completions")
    async def chat_completions() -> Response:
        return exchanges.answer(read_chat, ChatSpeller)

    return router


PROTOCOL = HttpProtocol(_routes, format_error)


def _describe_model(model: ServedModel, name: str, created: int) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "shardkeeper",
        "root": model.name,
        "parent": None,
        "max_model_len": model.plan.max_context,
    }
