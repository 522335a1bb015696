"""vLLM's routes, but for /tokenize, which is among TGI's."""

from typing import Annotated

from typing_extensions import TypedDict

from launcher.router.api.openapi.operation import JSON, USES_A_MODEL, Count, Operation, Reply, Section, about
from launcher.router.api.openapi.protocols.openai import ERROR_FORM
from launcher.router.api.vllm import routes
from launcher.router.api.vllm.bodies import DetokenizeBody


class VllmTokens(TypedDict):
    count: Count
    max_model_len: Count
    tokens: list[Count]
    token_strs: Annotated[list[str] | None, about("With `return_token_strs`.")]


class Detokenized(TypedDict):
    prompt: str


class Version(TypedDict):
    version: str


_OPERATIONS = [
    Operation(
        "POST /detokenize",
        "detokenize",
        "Turn token ids into text",
        {200: Reply("The text, with that of any special tokens.", {JSON: Detokenized})},
        body=DetokenizeBody,
        example={"tokens": [100, 101]},
        refusals=USES_A_MODEL,
    ),
    Operation("GET /version", "getVersion", "Get the server's version", {200: Reply("The version.", {JSON: Version})}),
]
SECTION = Section("vllm", routes.PROTOCOL, ERROR_FORM, _OPERATIONS)
