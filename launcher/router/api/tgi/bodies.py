"""TGI's request body, and the request that it comes to."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.api.openai.formats import ResponseFormat
from launcher.router.api.vllm import bodies as vllm
from launcher.router.requests.errors import RequestError, invalid
from launcher.router.requests.preparation import NeedsHelper, Workbench
from launcher.router.requests.request import Encoding, Parameters, Request, Stops, TokenCount, TokenIds, TopCount
from launcher.router.requests.validation import AcceptWholeFloat, Body, parse_body
from launcher.text.codec import LocatedToken
from launcher.text.stream import StopText

SPOKEN_AS_VLLM = "vllm"
# These parameters have the same name and meaning in `Parameters`.
_SAME_MEANING = {"temperature", "top_k", "top_p", "seed", "repetition_penalty", "frequency_penalty", "stop"}
_TURNED_OFF = {"top_k": 0, "min_p": 0.0, "presence_penalty": 0.0}  # so that model.sampling does not reach these routes
_MARKDOWN_IMAGE = "![]("  # how TGI takes an image inside a prompt


class Style(NamedTuple):
    """What a body and its path say about the form of the answer."""

    stream: bool
    in_a_list: bool
    shows_seed: bool
    input_characters: int


def read_generate(bench: Workbench, body: bytes, *, stream: bool | None) -> Request:
    """With `stream` None, as on the root path, the body says whether to stream, and a whole answer is a list."""
    parsed = bench.parse(GenerateBody, body)
    if _MARKDOWN_IMAGE in parsed.inputs and bench.model.takes_images:
        raise invalid("inputs", "cannot hold an image here; send it to /v1/chat/completions")
    streamed = parsed.stream if stream is None else stream
    return parsed.request(Style(streamed, stream is None, parsed.parameters.samples, len(parsed.inputs)))


def read_invocation(bench: Workbench, body: bytes) -> Request:
    """SageMaker has one path for all three kinds of request."""
    data = parse_body(body)
    if isinstance(data, dict) and "inputs" not in data:
        if "messages" in data:
            return ChatBody.parse(data, bench.ignored).request(bench)
        if "prompt" in data:
            return CompletionBody.parse(data, bench.ignored).request(bench)
    return read_generate(bench, body, stream=None)


def tokenize(bench: Workbench, body: bytes) -> bytes:
    data = parse_body(body)
    if vllm.is_tokenize_body(data):
        try:
            return vllm.tokenize(bench, data)
        except RequestError as error:
            error.protocol = SPOKEN_AS_VLLM
            raise
    parsed = GenerateBody.parse(data)
    tokens = bench.model.locate_tokens(parsed.inputs)
    if parsed.parameters.truncate:
        tokens = tokens[-parsed.parameters.truncate :]
    return _describe_tokens(parsed.inputs, tokens)


def chat_tokenize(bench: Workbench, body: bytes) -> bytes:
    if not bench.is_in_helper:
        raise NeedsHelper
    text = bench.model.render(bench.parse(ChatBody, body).chat())
    tokens = _describe_tokens(text, bench.model.locate_tokens(text, add_special_tokens=False))
    return b'{"tokenize_response":%s,"templated_text":%s}' % (tokens, to_json(text))


def _describe_tokens(text: str, tokens: list[LocatedToken]) -> bytes:
    entries = (
        to_json({"id": token_id, "text": text[start:stop], "start": start, "stop": stop})
        for token_id, start, stop in tokens
    )
    return b"[%s]" % b",".join(entries)


class _Grammar(ResponseFormat):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Any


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
    adapter_id: str | None = None
    # These are not supported, but clients send the values that turn them off.
    best_of: Literal[1] = 1
    watermark: Literal[False] = False
    typical_p: Annotated[float, Field(ge=1, le=1)] = 1.0

    @property
    def samples(self) -> bool:
        """TGI decodes greedily unless one of these asks for sampling."""
        return self.do_sample or self.temperature != 1 or self.top_p != 1 or self.top_k is not None

    def translate(self) -> Parameters:
        values = _TURNED_OFF | self.model_dump(include=_SAME_MEANING, exclude_none=True)
        values["max_tokens"] = self.max_new_tokens
        if not self.samples:
            values["temperature"] = 0
        return Parameters.parse(values)


class GenerateBody(Body):
    inputs: str
    parameters: _Parameters = _Parameters(do_sample=True)  # TGI samples only if there are none at all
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
            model=given.adapter_id or None,
            logprobs=given.top_n_tokens if wants_logprobs else None,
            format=given.grammar.format("grammar") if given.grammar else None,
            echo=given.return_full_text,
            score_prompt=given.decoder_input_details,
            stop_text=StopText.KEPT_WITH_ITS_TOKEN,
            encoding=Encoding(truncate=given.truncate),
            resumed=[given.resume_token_ids],
        )
