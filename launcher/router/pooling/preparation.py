"""From a request's fields to its inputs, ready for shards. This may run in a helper."""

import hashlib
import reprlib
import uuid
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from launcher.router.pooling.fields import EmbedFields, InputFields, RerankFields, TokenInput
from launcher.router.pooling.results import Ranking, VectorForm
from launcher.router.requests.errors import Overflow, RequestError, invalid, too_long
from launcher.router.requests.preparation import NeedsHelper, Workbench
from launcher.router.requests.request import MAX_CALL_TOKENS
from launcher.text.inputs import Cut, EncodedInput, InputEncoder
from launcher.text.template import ChatError
from shard_proto.v1.engine_pb2 import Pooling, Submit

MAX_CALL_NUMBERS = 1 << 23  # in all vectors of a call
_DIRECT_INPUTS = 16  # each repeats the prompt and the query, so more are not sure to be cheap
_MAX_CHARACTERS_PER_TOKEN = 128  # a bound that keeps a hopeless text from the tokenizer
_FINGERPRINT_BYTES = 8
_MOST_IGNORED = 16
_BYTES_OF_AN_INPUT = 128  # beside its tokens

_QUERY = ("query",)
_DOCUMENT = ("document", "passage", "corpus")
# By each input_type of Cohere, Voyage, NVIDIA and Jina, the prompts that may stand for it.
_PROMPTS_OF_TYPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), _QUERY),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), _DOCUMENT),
    "classification": ("Classification",),
    "clustering": ("Clustering",),
    "separation": ("clustering", "Clustering"),
    "text-matching": ("STS",),
}


class PreparedInputs(NamedTuple):
    id: str
    model_name: str
    field: str  # that holds the inputs, for errors
    submits: Sequence[bytes]  # each a `Submit` with only its tokens and its pooling
    fingerprints: "array[int]"
    order: "array[int]"  # their indexes, shortest first, since neighbours of one length share more work
    tokens: int
    ignored: Sequence[str]
    priority: int | None = None  # what the request asks for

    @property
    def size(self) -> int:
        return sum(map(len, self.submits)) + _BYTES_OF_AN_INPUT * len(self.submits)


def prepare_embedding(
    bench: Workbench, fields: EmbedFields, ignored: Sequence[str] = ()
) -> tuple[PreparedInputs, VectorForm]:
    preparation = _Preparation(bench, fields, "input", len(fields.input))
    form = _vector_form(bench, fields, preparation.encoder)
    prompt = preparation.choose_prompt(fields.input_type or fields.task, "input_type" if fields.input_type else "task")
    if not isinstance(fields.input[0], list):
        texts = preparation.check_texts(fields.input)
        encoded = preparation.encoder.encode_texts(prompt, texts, preparation.cut)
        return preparation.finish("embd", encoded, ignored, preparation.encoder.unpooled_tokens(prompt)), form
    if prompt and fields.model_fields_set & {"prompt_name", "instruction", "input_type", "task"}:
        raise invalid("input", "token ids are taken as they are, so no prompt can be put before them")
    return preparation.finish("embd", _read_token_lists(fields.input, preparation.cut), ignored), form


def prepare_ranking(
    bench: Workbench, fields: RerankFields, ignored: Sequence[str] = ()
) -> tuple[PreparedInputs, Ranking]:
    preparation = _Preparation(bench, fields, "documents", len(fields.documents))
    encoder = preparation.encoder
    query = preparation.check_text("query", fields.query)
    documents = preparation.check_texts(fields.documents)
    if fields.max_tokens_per_doc:
        documents = [encoder.beginning(document, fields.max_tokens_per_doc) for document in documents]
    encoded = encoder.encode_pairs(preparation.choose_prompt(), query, documents, preparation.cut)
    applies_sigmoid = not (fields.raw_scores or encoder.rules.is_probability)
    return preparation.finish("rerank", encoded, ignored), Ranking(fields.top_n or len(documents), applies_sigmoid)


class _Preparation:
    def __init__(self, bench: Workbench, fields: InputFields, field: str, count: int) -> None:
        model = bench.model
        model.check_name(fields.model)
        if not count:
            raise invalid(field, "is empty")
        if count > _DIRECT_INPUTS and not bench.is_in_helper:
            raise NeedsHelper
        assert model.codec.inputs
        self.encoder = model.codec.inputs
        self._model = model
        self._fields = fields
        self._field = field
        self._limit = model.plan.max_context
        self._limit_name = "this model takes"
        if bench.limits.max_input_tokens != "auto" and bench.limits.max_input_tokens < self._limit:
            self._limit = bench.limits.max_input_tokens
            self._limit_name = "server.max_input_tokens allows"
        self.cut = self._choose_cut()

    def choose_prompt(self, input_type: str | None = None, type_field: str = "") -> str:
        fields = self._fields
        rules = self.encoder.rules
        if fields.instruction is not None:
            if fields.prompt_name is not None:
                raise invalid("prompt_name", "cannot be given together with instruction")
            self._check_characters("instruction", fields.instruction)
            return fields.instruction
        if fields.prompt_name is not None:
            if fields.prompt_name not in rules.prompts:
                raise _no_such_prompt("prompt_name", fields.prompt_name, rules.prompts)
            return rules.prompts[fields.prompt_name]
        if input_type is None:
            return rules.default_prompt
        return _prompt_for_type(input_type, type_field, rules.prompts, rules.default_prompt)

    def check_texts(self, texts: Sequence[Any]) -> list[str]:
        return [self.check_text(f"{self._field}.{index}", text) for index, text in enumerate(texts)]

    def check_text(self, field: str, text: Any) -> str:
        """Returns as much of it as could matter."""
        if not isinstance(text, str):
            raise invalid(field, f"should be a string, got {reprlib.repr(text)}")
        if not text:
            raise invalid(field, "is empty")
        if self.cut:
            most = self._limit * _MAX_CHARACTERS_PER_TOKEN
            return text[-most:] if self.cut.keeps_end else text[:most]
        self._check_characters(field, text)
        return text

    def finish(
        self, id_prefix: str, inputs: Iterable[EncodedInput], ignored: Sequence[str], skipped: int = 0
    ) -> PreparedInputs:
        submits: list[bytes] = []
        lengths = []
        fingerprints = array("Q")
        all_tokens = 0
        salt = str(self._model.generation).encode()
        try:
            for index, encoded in enumerate(inputs):
                self._check_tokens(f"{self._field}.{index}", encoded, skipped)
                lengths.append(len(encoded.tokens))
                all_tokens += len(encoded.tokens)
                if all_tokens > MAX_CALL_TOKENS:
                    raise invalid(self._field, f"has more than {MAX_CALL_TOKENS} tokens in all; send fewer at once")
                pooling = Pooling(second_segment=encoded.second_segment, skipped=skipped)
                submits.append(Submit(prompt=encoded.tokens, pooling=pooling).SerializeToString())
                fingerprints.frombytes(hashlib.blake2b(submits[-1], digest_size=_FINGERPRINT_BYTES, salt=salt).digest())
        except ChatError as error:
            raise invalid(f"{self._field}.{len(submits)}", f"the model's template fails on it: {error}") from None
        return PreparedInputs(
            id=f"{id_prefix}-{uuid.uuid4().hex}",
            model_name=self._model.name,
            field=self._field,
            submits=submits,
            fingerprints=fingerprints,
            order=array("I", sorted(range(len(lengths)), key=lengths.__getitem__)),
            tokens=all_tokens,
            ignored=list(dict.fromkeys(ignored))[:_MOST_IGNORED],
            priority=self._fields.priority,
        )

    def _choose_cut(self) -> Cut | None:
        fields = self._fields
        if not fields.truncates:
            return None
        most = self._limit if fields.truncate_prompt_tokens in (None, -1) else fields.truncate_prompt_tokens
        if not most or most > self._limit:
            raise invalid("truncate_prompt_tokens", f"should be -1, or from 1 to {self._limit}, got {most}")
        return Cut(most, fields.side_to_cut == "left" if fields.side_to_cut else self.encoder.rules.keeps_end)

    def _check_characters(self, field: str, text: str) -> None:
        most = self._limit * _MAX_CHARACTERS_PER_TOKEN
        if len(text) > most:
            problem = f"has {len(text)} characters, and {self._limit_name} at most {self._limit} tokens"
            advice = "" if field == "instruction" else "; shorten it, or set truncate"
            raise too_long(field, problem + advice, Overflow(len(text) // _MAX_CHARACTERS_PER_TOKEN + 1, self._limit))

    def _check_tokens(self, field: str, encoded: EncodedInput, skipped: int) -> None:
        length = len(encoded.tokens)
        if self.cut and length >= self.cut.most_tokens and (encoded.own_tokens <= 0 or length <= skipped):
            problem = f"cannot be cut to {self.cut.most_tokens} tokens, which leaves no room for its text"
            raise invalid(field, problem)
        if length > self._limit:
            counted = " with the query" if self._field == "documents" else ""
            problem = f"has {length} tokens{counted}, and {self._limit_name} at most {self._limit}"
            raise too_long(field, f"{problem}; shorten it, or set truncate", Overflow(length, self._limit))
        if length <= skipped:
            raise invalid(field, "is empty")
        if max(encoded.tokens) >= self._model.plan.model.vocab_size:
            self._model.check_token_ids(field, encoded.tokens)


def _read_token_lists(lists: Sequence[Any], cut: Cut | None) -> Iterator[EncodedInput]:
    for index, given in enumerate(lists):
        try:
            tokens = TokenInput.parse({"input": given}).input
        except RequestError:
            raise invalid(f"input.{index}", f"should be a list of token ids, got {reprlib.repr(given)}") from None
        kept = cut.keep(tokens, cut.most_tokens) if cut else tokens
        yield EncodedInput(kept, len(kept))


def _vector_form(bench: Workbench, fields: EmbedFields, encoder: InputEncoder) -> VectorForm:
    plan = bench.model.plan.model.pooling
    if fields.dimensions and fields.dimensions > plan.dimensions:
        raise invalid("dimensions", f"should be at most {plan.dimensions} for this model, got {fields.dimensions}")
    dimensions = fields.dimensions or min(encoder.rules.default_dimensions or plan.dimensions, plan.dimensions)
    if len(fields.input) * dimensions > MAX_CALL_NUMBERS:
        most = MAX_CALL_NUMBERS // dimensions
        raise invalid("input", f"should have at most {most} entries for vectors of {dimensions} dimensions")
    asked = fields.normalized if fields.normalize is None else fields.normalize
    if asked is False and plan.normalises:
        field = "normalized" if fields.normalize is None else "normalize"
        raise invalid(field, "cannot be false, since this model normalises its vectors itself")
    has_length_1 = plan.normalises and dimensions == plan.dimensions
    wants_length_1 = bool(asked or (plan.normalises and fields.dimensions))
    return VectorForm(dimensions, normalises=wants_length_1 and not has_length_1)


def _prompt_for_type(input_type: str, field: str, prompts: Mapping[str, str], default: str) -> str:
    """A client may send its usual type to a model that has no prompt for it."""
    if input_type not in prompts and input_type not in _PROMPTS_OF_TYPES:
        raise _no_such_prompt(field, input_type, {**prompts, **_PROMPTS_OF_TYPES})
    found = [prompts[name] for name in (input_type, *_PROMPTS_OF_TYPES.get(input_type, ())) if name in prompts]
    return next(filter(None, found), "") if found else default


def _no_such_prompt(field: str, name: str, names: Iterable[str]) -> RequestError:
    return invalid(field, f"{reprlib.repr(name)} is not known for this model; these are: {', '.join(names) or 'none'}")
