"""The JSON of /v1/embeddings and /v1/rerank. A vector is spelt when it comes, while shards work on the next."""

from base64 import b64encode
from collections.abc import Sequence

from pydantic_core import to_json

from launcher.router.api.retrieval.bodies import read_embeddings, read_rerank
from launcher.router.pooling.preparation import PreparedInputs
from launcher.router.pooling.service import pooling
from launcher.router.service import Incoming, InferenceService

_FLOAT = b"%.9g"  # the fewest digits that give every float32 back
_BYTES_OF_A_FLOAT = 16  # at most, with its comma
_BYTES_IN_BASE64 = 6
_BYTES_OF_AN_ENTRY = 96  # beside its vector or its document
_COPIES = 2  # the entries, and the whole


async def embeddings(service: InferenceService, incoming: Incoming) -> bytes:
    async with pooling(service, "embed", read_embeddings, incoming) as (call, (form, is_base64)):
        entries = [b""] * len(call.inputs.submits)
        entry_size = _BYTES_OF_AN_ENTRY + form.dimensions * (_BYTES_IN_BASE64 if is_base64 else _BYTES_OF_A_FLOAT)
        floats = b"[%b]" % b",".join([_FLOAT] * form.dimensions)
        with incoming.charge.for_a_while(_COPIES * entry_size * len(entries)):
            async for index, pooled in call.vectors():
                vector = form.apply(pooled)
                text = b'"%b"' % b64encode(vector) if is_base64 else floats % tuple(vector)
                entries[index] = b'{"object":"embedding","index":%d,"embedding":%b},' % (index, text)
        return _whole(call.inputs, b"data", entries)


async def rerank(service: InferenceService, incoming: Incoming) -> bytes:
    async with pooling(service, "rerank", read_rerank, incoming) as (call, (ranking, documents)):
        size = sum(map(len, documents)) + _BYTES_OF_AN_ENTRY * len(call.inputs.submits)
        with incoming.charge.for_a_while(_COPIES * size):
            scores = await call.scores()
        entries = []
        for index, relevance in ranking.best_first(scores):
            document = b',"document":{"text":%b}' % documents[index] if documents else b""
            entries.append(b'{"index":%d,"relevance_score":%r%b},' % (index, relevance, document))
        return _whole(call.inputs, b"results", entries)


def _whole(inputs: PreparedInputs, key: bytes, entries: Sequence[bytes]) -> bytes:
    """Each entry ends with a comma. They may be a hundred megabytes, and are copied only once."""
    usage = {"prompt_tokens": inputs.tokens, "total_tokens": inputs.tokens}
    head = to_json({"id": inputs.id, "object": "list", "model": inputs.model_name, "usage": usage})
    return b"".join([head[:-1], b',"%b":[' % key, *entries[:-1], entries[-1][:-1], b"]}"])
