"""Embeddings and reranking."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from launcher.router.api.openapi.operation import JSON, USES_A_MODEL, Count, Operation, Reply, Section, about
from launcher.router.api.openapi.protocols.openai import ERROR_FORM
from launcher.router.api.retrieval import routes
from launcher.router.api.retrieval.bodies import EmbeddingsBody, RerankBody

_Base64 = Annotated[str, Field(json_schema_extra={"contentEncoding": "base64"})]


class InputUsage(TypedDict):
    prompt_tokens: Count
    total_tokens: Count


class _Envelope(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    usage: InputUsage


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: Count
    embedding: Annotated[list[float] | _Base64, about("As `encoding_format` says. Base64 holds little-endian float32.")]


class EmbeddingList(_Envelope):
    data: list[Embedding]


class RankedDocument(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: Annotated[Count, about("Among the request's documents.")]
    relevance_score: Annotated[float, about("From 0 to 1, unless `raw_scores` is set.")]
    document: NotRequired[Annotated[RankedDocument, about("With `return_documents`.")]]


class Ranking(_Envelope):
    results: list[RerankResult]


def _rerank(path: str, operation_id: str) -> Operation:
    return Operation(
        f"POST {path}",
        operation_id,
        "Order documents by their relevance to a query",
        {200: Reply("The documents, best first.", {JSON: Ranking})},
        body=RerankBody,
        example={"query": "What colour is the sky?", "documents": ["Grass is green.", "The sky is blue."]},
        refusals=USES_A_MODEL,
    )


_OPERATIONS = [
    Operation(
        "POST /v1/embeddings",
        "createEmbeddings",
        "Make a vector of each input",
        {200: Reply("The vectors, in the order of the inputs.", {JSON: EmbeddingList})},
        body=EmbeddingsBody,
        example={"input": ["Grass is green.", "The sky is blue."]},
        refusals=USES_A_MODEL,
    ),
    _rerank("/rerank", "rerank"),
    _rerank("/v1/rerank", "rerankV1"),
    _rerank("/v2/rerank", "rerankV2"),
]
SECTION = Section("retrieval", routes.PROTOCOL, ERROR_FORM, _OPERATIONS)
