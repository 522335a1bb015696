"""The bodies of /v1/embeddings and /v1/rerank. This may run in a helper."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from launcher.router.pooling.fields import EmbedFields, RerankFields
from launcher.router.pooling.preparation import PreparedInputs, prepare_embedding, prepare_ranking
from launcher.router.pooling.results import Ranking, VectorForm
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.validation import parse_body


class EmbeddingsBody(EmbedFields):
    encoding_format: Literal["float", "base64"] = "float"

    # Other servers can change these, and the result with them.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    embedding_type: Literal["float"] = "float"
    output_dtype: Literal["float"] = "float"
    output_dimension: None = None
    late_chunking: Literal[False] = False


class RerankBody(RerankFields):
    return_documents: bool = False

    # Likewise.
    rank_fields: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    max_chunks_per_doc: Literal[1] = 1


class EmbeddingsStyle(NamedTuple):
    form: VectorForm
    is_base64: bool


class RerankStyle(NamedTuple):
    ranking: Ranking
    documents: Sequence[bytes]  # the JSON of each text, if the answer repeats them


def read_embeddings(bench: Workbench, body: bytes) -> tuple[PreparedInputs, EmbeddingsStyle]:
    ignored: list[str] = []
    fields = EmbeddingsBody.parse(parse_body(body), ignored)
    inputs, form = prepare_embedding(bench, fields, ignored)
    return inputs, EmbeddingsStyle(form, fields.encoding_format == "base64")


def read_rerank(bench: Workbench, body: bytes) -> tuple[PreparedInputs, RerankStyle]:
    ignored: list[str] = []
    fields = RerankBody.parse(parse_body(body), ignored)
    inputs, ranking = prepare_ranking(bench, fields, ignored)
    return inputs, RerankStyle(ranking, list(map(to_json, fields.documents)) if fields.return_documents else ())
