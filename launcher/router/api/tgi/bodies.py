"""TGI's request body, and the request that it comes to."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import Parameters, Request, Stops, TokenCount, TokenIds, TopCount
from launcher.router.requests.validation import AcceptWholeFloat, Body
from launcher.text.grammar import Format

# These parameters have the same name and meaning in `Parameters`.
_SAME_MEANING = {"temperature", "top_k", "top_p", "seed", "repetition_penalty", "frequency_penalty", "stop"}
_MARKDOWN_IMAGE = "![]("  # how TGI takes an image inside a prompt


class Style(NamedTuple):
    """What a body and its path say about the form of the answer."""

    stream: bool
    in_a_list: bool
    shows_seed: bool


def read_generate(bench: Workbench, body: bytes, *, stream: bool | None) -> Request:
    """With `stream` None, as on the root path, the body says whether to stream, and a whole answer is a list."""
    parsed = GenerateBody.parse_bytes(body)
    if _MARKDOWN_IMAGE in parsed.inputs and bench.model.takes_images:
        raise invalid("inputs", "cannot hold an image here; send it to /v1/chat/completions")
    streamed = parsed.stream if stream is None else stream
    return parsed.request(Style(streamed, in_a_list=stream is None, shows_seed=parsed.parameters.samples))


def tokenize(bench: Workbench, body: bytes) -> bytes:
    parsed = GenerateBody.parse_bytes(body)
    tokens = bench.model.locate_tokens(parsed.inputs)
    if parsed.parameters.truncate:
        tokens = tokens[-parsed.parameters.truncate :]
    entries = (
        to_json({"id": token_id, "text": parsed.inputs[start:stop], "start": start, "stop": stop})
        for token_id, start, stop in tokens
    )
    return b"[%s]" % b",".join(entries)


class _Grammar(Body):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def format(self) -> Format:
        if self.type == "regex":
            return regex_format("grammar", self.value)
        is_named = self.type == "json_schema" and isinstance(self.value, dict) and "schema" in self.value
        schema = self.value["schema"] if is_named else self.value
        return schema_format("grammar", schema)


class _Parameters(Body):
    max_new_tokens: TokenCount | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: TokenCount | None = None
    top_p: float = 1.0
    seed: Annotated[int, Field(ge=0), AcceptWholeFloat] | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    stop: Stops = []
    truncate: TokenCount | None = None
    grammar: _Grammar | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopCount = 0
    resume_token_ids: TokenIds = []
    # These are not supported, but clients send the values that turn them off.
    best_of: Literal[1] = 1
    watermark: Literal[False] = False
    typical_p: Annotated[float, Field(ge=1, le=1)] = 1.0

    @property
    def samples(self) -> bool:
        """TGI decodes greedily unless one of these asks for sampling."""
        return self.do_sample or self.temperature != 1 or self.top_p != 1 or self.top_k is not None

    def translate(self) -> Parameters:
        values = self.model_dump(include=_SAME_MEANING)
        values["max_tokens"] = self.max_new_tokens
        if not self.samples:
            values["temperature"] = 0
        return Parameters.parse(values)


class GenerateBody(Body):
    inputs: str
    parameters: _Parameters = _Parameters()
    stream: bool = False

    def request(self, style: Style) -> Request:
        given = self.parameters
        if style.stream and given.decoder_input_details:
            raise invalid("decoder_input_details", "is not supported in a stream")
        if given.resume_token_ids and not style.stream:
            raise invalid("resume_token_ids", "is only for a stream")
        wants_logprobs = style.stream or given.details or given.decoder_input_details
        return Request(
            id_prefix="tgi",
            prompts=[self.inputs],
            parameters=given.translate(),
            style=style,
            logprobs=given.top_n_tokens if wants_logprobs else None,
            format=given.grammar.format() if given.grammar else None,
            echo=given.return_full_text,
            score_prompt=given.decoder_input_details,
            keeps_stop=True,
            truncate=given.truncate,
            resumed=[given.resume_token_ids],
        )
