"""TGI's routes."""

from functools import partial

from fastapi import APIRouter, Request, Response

from launcher.config.schema import ServerConfig
from launcher.router.answers.answer import Answer
from launcher.router.api.exchange import Exchanges
from launcher.router.api.openai.answers import ChatSpeller, CompletionSpeller
from launcher.router.api.protocol import HttpProtocol, Json, Speller, key_of
from launcher.router.api.tgi import bodies
from launcher.router.api.tgi.answers import TgiSpeller
from launcher.router.api.tgi.errors import format_error
from launcher.router.intake.directory import check_is_a_model_for
from launcher.router.requests.request import MAX_CHOICES
from launcher.router.service import InferenceService
from shard_proto import VERSION
from shard_proto.v1.control_pb2 import Destination

_PIPELINE_TAGS = {"generate": "text-generation", "embed": "feature-extraction", "rerank": "text-ranking"}


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()
    exchanges = Exchanges(service, format_error)

    @router.post("/")
    async def generate_as_the_body_says() -> Response:
        return exchanges.answer(partial(bodies.read_generate, stream=None), TgiSpeller)

    @router.post("/generate")
    async def generate() -> Response:
        return exchanges.answer(partial(bodies.read_generate, stream=False), TgiSpeller)

    @router.post("/generate_stream")
    async def generate_stream() -> Response:
        return exchanges.answer(partial(bodies.read_generate, stream=True), TgiSpeller)

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return exchanges.reply(bodies.tokenize)

    @router.post("/chat_tokenize")
    async def chat_tokenize() -> Response:
        return exchanges.reply(bodies.chat_tokenize)

    @router.post("/invocations")
    async def invocations() -> Response:
        return exchanges.answer(bodies.read_invocation, _speller_for_invocation)

    @router.get("/info")
    async def info(request: Request) -> Json:
        return _info(service.describe(None, key_of(request.scope)), service.config.server)

    return router


PROTOCOL = HttpProtocol(_routes, format_error)


def _speller_for_invocation(answer: Answer) -> Speller:
    style = answer.call.style
    if isinstance(style, bodies.Style):
        return TgiSpeller(answer)
    return ChatSpeller(answer) if style.is_chat else CompletionSpeller(answer)


def _info(model: Destination, limits: ServerConfig) -> Json:
    check_is_a_model_for(model, task=None)
    info = model.info
    max_input_tokens = info.max_context - (info.task == "generate")  # an answer needs room for a token
    if limits.max_input_tokens != "auto":
        max_input_tokens = min(max_input_tokens, limits.max_input_tokens)
    return {
        "model_id": model.name,
        "model_sha": model.commit or None,
        "model_dtype": f"torch.{info.dtype}",
        "model_device_type": info.device,
        "model_pipeline_tag": _PIPELINE_TAGS[info.task],
        "max_concurrent_requests": limits.max_queue,
        "max_best_of": 1,
        "max_stop_sequences": limits.max_stop_sequences,
        "max_input_tokens": max_input_tokens,
        "max_total_tokens": info.max_context,
        "max_batch_size": model.max_batch_size or None,
        "max_client_batch_size": MAX_CHOICES,
        "validation_workers": 1,
        "router": "shardkeeper",
        "version": VERSION,
    }
